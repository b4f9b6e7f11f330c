"""Holds every use of a private name of Lightning, each with the reason why no public name serves."""

from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.cloud_io import _load
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from torch import Tensor, nn
from torch.utils.data import DataLoader

# It unpickles a checkpoint by Lightning's rules for `weights_only`, and also takes an open file.
unpickle: Callable[..., Any] = _load

# It serves `seed_everything(workers=True)`. Lightning calls it too late, on what the strategy has made of a loader.
seed_workers: Callable[[object, int], None] = _auto_add_worker_init_fn


class LaunchingStrategy(ParallelStrategy):
    """A strategy that starts its processes as "ddp" does. Neither the hook nor the launcher has a public name."""

    num_nodes = 1

    def needs_launcher(self) -> bool:
        raise NotImplementedError

    def _configure_launcher(self) -> None:
        if self.needs_launcher() and self.cluster_environment and self.parallel_devices:
            count = len(self.parallel_devices)
            self._launcher = _SubprocessScriptLauncher(self.cluster_environment, count, self.num_nodes)


def split_recording_indices(
    loader: DataLoader[Any], split: Callable[[DataLoader[Any]], DataLoader[Any]]
) -> DataLoader[Any]:
    """Return `split(loader)`. If `predict` records the indices of `loader`'s batches, it records the result's instead.

    A prediction writer gets them only from a batch sampler of this private class. Such a loader is Lightning's own
    copy, and a DataLoader refuses a new batch sampler through `setattr`.
    """
    if not isinstance(recording := loader.batch_sampler, _IndexBatchSamplerWrapper):
        return split(loader)
    vars(loader)["batch_sampler"] = recording._batch_sampler
    result: Any = split(loader)
    vars(result)["batch_sampler"] = _IndexBatchSamplerWrapper(result.batch_sampler)
    return result


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Do what `module.to` does with any function. Only this reaches the states of torchmetrics too."""
    module._apply(convert)
