"""Stores Lightning's checkpoints: as a folder of `mw.save`, or as Lightning's own single file.

A folder has the weights and the optimizers as shards. The rest of Lightning's dict is pickled into the same save, so
that all of it is replaced at once.
"""

import copy
import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.full_state import gathered
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.load import load
from meshwright.checkpoint.model_state import WithState
from meshwright.checkpoint.save import save
from meshwright.comm.agreement import broadcast_value
from meshwright.comm.world import communicator
from meshwright.integrations.lightning import compat
from meshwright.parallel.containers import replaced, tensor_paths
from meshwright.parallel.first_rank import first_rank_layout
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.tensor.convert import from_local
from meshwright.tensor.dist_tensor import DistTensor

Checkpoint = dict[str, Any]

_REST = "lightning"
"""This is the name, in the save's `extra`, of the pickled rest."""


def state_of(module: nn.Module) -> dict[str, Any]:
    """Return a module's state dict, in which tied weights are one object, so that they are stored once."""
    state, first = module.state_dict(), dict[int, Tensor]()
    for name, x in module.named_parameters(remove_duplicate=False):
        value = state.get(name)
        if isinstance(value, DistTensor) and isinstance(x, DistTensor) and value._aliases is x._aliases:
            state[name] = first.setdefault(id(x), value) if value.shape == x.shape else value
    return state


def gather(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    """Return the checkpoint with whole tensors in the first rank's host memory, and empty ones on the other ranks."""
    group = CheckpointGroup.of("Trainer.save_checkpoint", module)
    sharded = {id(x): x for _, x in tensor_paths(checkpoint) if isinstance(x, DistTensor)}
    wholes = {key: gathered(x, x.dtype, group, [0], copy=True) for key, x in sharded.items()}
    return replaced(checkpoint, lambda x: wholes.get(id(x), x)) if wholes else checkpoint


def save_folder(path: Path | str, checkpoint: Checkpoint, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Save the dict that Lightning has made. Its hooks may have changed the weights in it, so those are what counts."""
    state = checkpoint["state_dict"]
    names = copy.copy(state)  # It carries the modules' versions.
    names.update(dict.fromkeys(state))
    rest, file = gather(checkpoint | {"state_dict": names}, module), io.BytesIO()
    group = CheckpointGroup.of("Trainer.save_checkpoint", module)
    with group.stage("pickling the state of the trainer"):
        torch.save(rest, file)
    # Paths and timers differ by rank, and Lightning keeps rank 0's.
    first = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)[: 0 if communicator().rank else None]
    everyone = Layout.of(Mesh({"all": len(group.ranks)}, group.ranks))
    size = broadcast_value(len(first), sorted(group.ranks), group.tag("sharing the state of the trainer"))
    pickled = from_local(first, first_rank_layout([0]), [size]).reshard(everyone).to_local()
    optimizers = optimizers if "optimizer_states" in checkpoint else []
    save(path, WithState(module, state), optimizers, extra={_REST: pickled})


def load_folder(path: Path | str, module: nn.Module, weights_only: bool | None) -> Checkpoint:
    """Return the dict that was saved, with weights in the layouts of the module's, which stays as it is."""
    extra = _load_without_weights(path, module, [])
    if _REST not in extra:
        raise CheckpointError(f"{path} was not saved by Lightning. To take its weights, call mw.load(path, module).")
    checkpoint: Checkpoint = compat.unpickle(io.BytesIO(extra[_REST].numpy().data), "cpu", weights_only=weights_only)
    own = module.state_dict()
    reader = WithState(module, {name: own.get(name) for name in checkpoint["state_dict"]})
    load(path, reader)
    checkpoint["state_dict"].update(reader.state)
    return checkpoint


def load_optimizers(path: Path | str, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    _load_without_weights(path, module, optimizers)


def _load_without_weights(path: Path | str, module: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """As in one process, resuming leaves the random state alone."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*which the model lacks")
        return load(path, WithState(module, {}), optimizers, strict=False, random_state=False)
