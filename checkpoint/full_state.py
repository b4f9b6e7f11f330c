"""Implements `full_state_dict`, which gathers a model's state into host memory one tensor at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.base import torch_compat
from meshwright.base.integers import integer
from meshwright.checkpoint.errors import CheckpointError
from meshwright.checkpoint.group import CheckpointGroup
from meshwright.checkpoint.model_state import uncompiled
from meshwright.comm.world import communicator
from meshwright.parallel.containers import replaced, tensor_paths
from meshwright.parallel.first_rank import first_rank_layout
from meshwright.parallel.meta_init import is_uninitialized
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.reshard.executor import execute
from meshwright.reshard.planner.search import plan_for
from meshwright.tensor.dist_tensor import DistTensor, local_of


def full_state_dict(model: nn.Module, rank: int | None = None) -> dict[str, Any]:
    """Return a model's state dict as whole, plain tensors on the CPU. All ranks of the model's mesh call it.

    The tensors are copies, and a device holds only one of them at a time. Tied weights stay one tensor. Buffers that
    differ by rank, as batch-norm statistics do under `fully_shard`, are the first rank's.

    Args:
        model: The model, sharded or plain.
        rank: The only rank that is to get the state. The others then get an empty dict. By default all get it.

    >>> def finish():
    ...     model = mw.fully_shard(nn.Linear(4, 6), mw.Mesh({"fsdp": 2}))
    ...     state = mw.full_state_dict(model, rank=0)
    ...     if mw.rank() == 0:
    ...         torch.save(state, "model.pt")
    ...     return list(state)
    >>> mw.simulate(finish, 2)
    [['weight', 'bias'], []]
    >>> nn.Linear(4, 6).load_state_dict(torch.load("model.pt"))
    <All keys matched successfully>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"mw.full_state_dict takes a Module, not {type(model).__name__}.")
    group, here = CheckpointGroup.of("mw.full_state_dict", model := uncompiled(model)), communicator()
    with group.stage("collecting the state"):
        known = group.ranks if len(group.ranks) > 1 else range(here.world_size)
        if rank is not None and (rank := integer(rank, "rank", 0)) not in known:
            raise CheckpointError(f"rank must be None or one of the model's ranks, {list(known)}, not {rank}.")
        state = model.state_dict(keep_vars=True)
        tensors: dict[int, Tensor] = {}
        description: dict[str, Any] = {"rank": rank}
        for name, value in state.items():
            for number, (_, x) in enumerate(tensor_paths([value])):
                if x.is_meta or is_uninitialized(x):
                    raise CheckpointError(f'"{name}" came from meta and got no values, so there is nothing to gather.')
                tensors[id(x)] = x
                where = f" in {x.layout!r}" if isinstance(x, DistTensor) else ""
                description[f"{name}, {number}" if number else name] = f"{x.dtype} {tuple(x.shape)}{where}"
    group.require_same(description, "what to gather")
    receivers = group.ranks if rank is None else [rank]
    if len(group.ranks) == 1 and here.rank not in receivers:
        return {}
    wholes = {key: gathered(x, x.dtype, group, receivers, copy=True) for key, x in tensors.items()}
    if here.rank not in receivers:
        return {}
    result = copy.copy(state)  # It carries the modules' versions, which `load_state_dict` reads.
    for name, value in state.items():
        result[name] = replaced([value], lambda x: wholes[id(x)])[0]
    return result


def gathered(
    tensor: Tensor, dtype: torch.dtype, group: CheckpointGroup, receivers: Sequence[int], *, copy: bool = False
) -> Tensor:
    """Gather a whole tensor into the host memory of the `receivers`. Any other rank gets an empty tensor.

    A plain tensor is taken from the group's first rank. Without `copy`, the result may share the tensor's memory.
    """
    own = whole = local_of(tensor).detach()
    if isinstance(tensor, DistTensor) or (len(group.ranks) > 1 and tensor.layout == torch.strided):
        source = tensor.layout if isinstance(tensor, DistTensor) else first_rank_layout(group.ranks)
        plan = plan_for(tuple(tensor.shape), source, Layout.of(Mesh({"all": len(receivers)}, receivers)), dtype)
        [whole] = execute([plan], [own.to(dtype)], tag=group.function)
    if communicator().rank not in receivers:
        return torch.empty(0, dtype=dtype, device="cpu")
    return whole.to("cpu", dtype, copy=copy and torch_compat.memory_id(whole) == torch_compat.memory_id(own))
