"""How a batch reaches a model under `parallelize`."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from meshwright.base.errors import LayoutError
from meshwright.comm.agreement import (
    all_values,
    digest,
    raise_if_different,
    require_same,
    require_same_on_device,
)
from meshwright.comm.order_check import recorded_order
from meshwright.comm.world import check_mesh, communicator
from meshwright.parallel.containers import replaced, substituted, tensor_paths
from meshwright.parallel.first_rank import take_first_ranks_seed
from meshwright.parallel.forward_wrapper import ForwardWrapper
from meshwright.placement.layout import Layout
from meshwright.placement.mesh import Mesh
from meshwright.placement.partition import Partition, Split
from meshwright.reshard.planner.shard_table import grouped
from meshwright.tensor.convert import distribute, from_local, joined_shape
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard

Batch = TypeVar("Batch")


def batch_share(mesh: Mesh) -> tuple[int, int]:
    """Which share of the batch this rank should load, and of how many. Ranks along tp and cp load the same."""
    axes = _batch_axes(mesh)
    return mesh.index(axes, communicator().rank), mesh.count(axes)


def join_shares(share: Batch, mesh: Mesh) -> Batch:
    """The whole batch, of which this rank has loaded its `batch_share`. No data moves, and shares may differ in size.

    Each tensor with a dim, also inside dicts, lists, tuples and dataclasses, becomes a DistTensor.
    """
    axes = _batch_axes(mesh)
    if communicator().rank not in mesh:
        raise LayoutError(f"join_shares was called on rank {communicator().rank}, which is not in {mesh}.")
    paths = {str(path): x for path, x in tensor_paths(share) if x.ndim}
    others = [axis for axis in mesh.axes if axis not in axes and mesh.count([axis]) > 1]
    # Reading an accelerator's tensors would make the host wait, which is harmless only before the first step.
    reads = not recorded_order(frozenset(mesh.ranks)).passes
    read, unread = ([x for x in paths.values() if others and (reads or x.is_cpu) == wanted] for wanted in (True, False))
    own = [list(paths), [[x.shape, str(x.dtype)] for x in paths.values()], digest(read)]
    found = all_values(own, mesh.ranks, "joining the shares of the batch")
    remedy = "All shares need the same keys."
    raise_if_different({rank: " ".join(keys) for rank, (keys, _, _) in found.items()}, "what the batch holds", remedy)
    subject, remedy = (
        "their share of the batch",
        "Ranks along tp and cp must load the same one; mw.batch_share(mesh) says which.",
    )
    for ranks in grouped(mesh, others).tolist() if others else ():
        raise_if_different({rank: digest(found[rank][1:]) for rank in ranks}, subject, remedy)
    if unread:
        require_same_on_device(unread, mesh.group(others, communicator().rank), subject, remedy)
    pieces = zip(*(((tuple(shape), dtype) for shape, dtype in facts) for _, facts, _ in found.values()), strict=True)

    def joined(x: Tensor) -> Tensor:
        shape, layout = joined_shape(next(pieces), Layout.of(mesh, [Partition.chunks(axes)]))
        return from_local(x, layout, shape)

    return replaced(share, lambda x: joined(x) if x.ndim else x)


def _batch_axes(mesh: Mesh) -> list[str]:
    if not isinstance(mesh, Mesh):
        raise LayoutError(f"The batch is shared out over a Mesh, not over {mesh!r}.")
    check_mesh(mesh)
    return [axis for axis in mesh.axes if axis not in ("tp", "cp") and mesh.count([axis]) > 1]


@dataclass(eq=False)
class SplitInput(ForwardWrapper):
    """Stands in for a model's forward, to lay out its main input; operators carry that layout through the rest.

    The other inputs stay plain, so shifting labels or building positions needs no messages.
    """

    mesh: Mesh
    names: list[str]
    """Keyword arguments, in the order in which they are searched for the main input."""
    compared: set[bool] = field(default_factory=set)
    """The ranks compare their first batch with gradients on, and their first without."""
    decoding: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = (args, {name: kwargs[name] for name in (*self.names, *kwargs) if name in kwargs})
        if torch.is_grad_enabled() not in self.compared:
            self.compare(inputs)
            self.compared.add(torch.is_grad_enabled())
        path, main = next(((path, x) for path, x in tensor_paths(inputs) if x.ndim), ((), None))
        if main is None:
            raise LayoutError(
                "parallelize finds no tensor to split among the model's arguments. "
                "Pass the batch as a tensor, or inside a dict, list, tuple or dataclass."
            )
        split = self._split(main)
        writes = split._aliases.writes
        with substituted(inputs, path, split) as (args, kwargs):
            output = self.inner(*args, **kwargs)
        if split._aliases.writes != writes and split._aliases is not getattr(main, "_aliases", None):
            main.copy_(split)
        if self.decoding and isinstance(getattr(output, "logits", None), DistTensor):
            output.logits = output.logits.full()
        return output

    def compare(self, inputs: Any) -> None:
        remedy = (
            "Under parallelize every rank passes the same, whole batch. "
            "If each has loaded its own share, pass mw.join_shares(batch, mesh)."
        )
        batch = digest(x for _, x in tensor_paths(inputs) if not isinstance(x, DistTensor))
        require_same(batch, self.mesh.ranks, "the batch", remedy)

    def _split(self, main: Tensor) -> DistTensor:
        """A DistTensor keeps its layout, except that its sequence is split if cp splits nothing yet."""
        mesh, given = self.mesh, isinstance(main, DistTensor)
        layout = main.layout if isinstance(main, DistTensor) else Layout.of(mesh, [Partition.chunks(_batch_axes(mesh))])
        if layout.mesh == mesh and "cp" in layout.replicated_axes and mesh.count(["cp"]) > 1:
            if main.ndim < 2:
                raise LayoutError(f"cp splits dim 1 of the main input, but that has shape {tuple(main.shape)}.")
            zigzag = Partition.of(Split("zigzag", ("cp",)))
            layout = layout.with_partition(1, layout.partitions(main.ndim)[1].refined(zigzag))
        return reshard(main, layout) if given else distribute(main, layout)


@dataclass(eq=False)
class PlainGenerate(ForwardWrapper):
    """Stands in for `generate`. With plain logits and the first rank's random state, all ranks pick the same tokens."""

    forward: SplitInput
    model: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = replaced((args, kwargs), lambda x: x.full() if isinstance(x, DistTensor) else x)
        self.forward.compare((args, kwargs))
        own_seeds = take_first_ranks_seed(self.forward.mesh, {x.device for x in self.model.parameters()})
        before, self.forward.decoding = self.forward.decoding, True
        try:
            return self.inner(*args, **kwargs)
        finally:
            self.forward.decoding = before
            for generator, state in own_seeds:
                generator.set_rng_state(state)
