"""The public way to look at a plan: the planner, told how this process would send the steps."""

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
    """The plan that sends the fewest bytes to the busiest rank, then the fewest in all, then takes the fewest rounds.

    With a `topology`, it is the fastest of the plans that send the fewest bytes between hosts. With a
    `memory_limit`, in bytes per rank, it moves the tensor in as many parts as its scratch memory needs. The costs are
    those of native collectives if MESHWRIGHT_COLLECTIVES chooses them for tensors on torch's default device.

    >>> from meshwright import Mesh
    >>> mesh = Mesh({"tp": 4})
    >>> plan = plan_reshard((8, 8), Layout(mesh, "_, _ | sum(tp)"), Layout(mesh, "_, _"))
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
