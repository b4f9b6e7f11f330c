"""Makes logged values and metrics those of one process. Each is about the whole batch already, on every rank."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric

from meshwright.parallel.data import plain
from meshwright.parallel.forward_wrapper import Args, Kwargs, Method, wrap_method, wrappers_of


def log_whole_values(model: nn.Module) -> None:
    """Give `self.log` plain tensors, which one rank may store and print, and keep metrics from adding up the ranks."""
    for module in model.modules():
        if isinstance(module, LightningModule) and _log_plain not in wrappers_of(module, "log"):
            wrap_method(module, "log", _log_plain)
        if isinstance(module, Metric):
            module.distributed_available_fn = _never  # It may be computed after the run too.


def _log_plain(log: Method, args: Args, kwargs: Kwargs) -> Any:
    return log(*plain(args), **plain(kwargs))


def _never() -> bool:
    return False


@contextmanager
def metrics_of_whole_batches() -> Iterator[None]:
    """Inside the block, a metric that is about to be computed gathers its states, and does not add up the ranks'.

    The class is changed, since metrics are also made in hooks and kept in callbacks, where no search would find them.
    """

    def gather_states(metric: Metric, *args: Any, **kwargs: Any) -> None:
        for name, state in metric.metric_state.items():
            setattr(metric, name, plain(state))

    sync = Metric.sync
    Metric.sync = gather_states  # type: ignore[method-assign, assignment]
    warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
    try:
        yield
    finally:
        Metric.sync = sync  # type: ignore[method-assign]
