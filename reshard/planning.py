"""Holds `plan_reshard`, which checks its arguments and tells the planner whether collectives are native here."""

from collections.abc import Sequence

import torch

from meshwright.base.errors import LayoutError
from meshwright.comm.settings import collectives, is_native
from meshwright.placement.layout import Layout, check_layout, check_shape
from meshwright.placement.topology import Topology
from meshwright.reshard.planner.plan import Plan
from meshwright.reshard.planner.search import check_options, plan_for


def plan_reshard(
    shape: Sequence[int],
    src: Layout,
    dst: Layout,
    dtype: torch.dtype = torch.float32,
    topology: Topology | None = None,
    memory_limit: int | None = None,
) -> Plan:
    """Return the plan of a reshard without running it. No ranks need to exist.

    The plan sends the fewest bytes to the busiest rank, then the fewest in all, and then takes the fewest rounds. The
    costs are those of native collectives if MESHWRIGHT_COLLECTIVES chooses them for tensors on torch's default device.

    Args:
        shape: The global shape of the tensor.
        src: The layout that the tensor has.
        dst: The layout that it should get, on the same mesh or on another.
        dtype: The tensor's dtype.
        topology: The hosts and their links. With it, the plan is the fastest of those that send the fewest bytes
            between hosts.
        memory_limit: The scratch memory that a rank may take, in bytes. The tensor moves in as many parts as that
            needs.

    >>> mesh = mw.Mesh({"tp": 4})
    >>> plan = mw.plan_reshard((8, 8), mw.Layout(mesh, "_, _ | sum(tp)"), mw.Layout(mesh, "_, _"))
    >>> [step.kind for step in plan.steps], plan.bytes_received[0]
    (['reduce-scatter', 'all-gather'], 384)
    """
    check_layout(src, "src")
    check_layout(dst, "dst")
    if not isinstance(dtype, torch.dtype):
        raise LayoutError(f"dtype must be a torch.dtype, not {dtype!r}.")
    check_options(topology, memory_limit)
    native = is_native(collectives(), torch.get_default_device())
    return plan_for(check_shape(shape), src, dst, dtype, topology, memory_limit, native)
