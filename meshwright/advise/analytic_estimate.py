"""Estimates the time and memory of every mesh by formulas, to decide which meshes are worth a dry run.

No figure of a candidate comes from here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product, starmap, takewhile
from math import isqrt, prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from meshwright.advise.dry_run import Workload
from meshwright.comm.hardware import Profile
from meshwright.example_step import call_model, loss_of
from meshwright.integrations.transformers.adapter import TransformersAdapter
from meshwright.parallel.blocks import repeated_blocks
from meshwright.parallel.containers import tensor_paths
from meshwright.parallel.expert_parallel.forms import experts_in
from meshwright.placement.cost_model import KernelWork, kernel_seconds, transfer_seconds
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology

Axes = tuple[tuple[str, int], ...]

_MOST_TP_OR_CP = 256
"""Larger tp and cp axes are not searched. Few models have more heads, and a dry run takes every step of a ring."""

_MOST_WITH_DP, _MOST_REORDERED = 100, 150
"""This many estimates go on to the second stage of the search, and to the third."""


@dataclass(frozen=True)
class ModelTotals:
    """What a dry run on one rank shows of a model. Figures that grow with the batch are for one row of it."""

    elements: int
    experts: int
    """The number of parameter elements that belong to experts."""
    largest_block: int
    outside_blocks: int
    blocks: int
    most_experts: int
    sharded_itemsize: int
    unsharded_itemsize: int
    seconds: float
    host_seconds: float
    activations: float
    boundaries: float
    """The bytes of the blocks' outputs, which activation checkpointing keeps."""
    tokens: int


class Estimate(NamedTuple):
    seconds: float
    peak_bytes: float
    axes: Axes
    recompute: bool


def totals_of(workload: Workload, rows: int, tokens: int) -> ModelTotals:
    boundaries = [0]

    def count_output(module: nn.Module, args: Any, output: Any) -> None:
        boundaries[0] += next((x.nbytes for _, x in tensor_paths(output)), 0)

    def elements(*modules: nn.Module) -> int:
        return sum(map(Tensor.numel, {x: None for module in modules for x in module.parameters()}))

    source, blocks = workload.model, list(repeated_blocks(workload.model))
    fused: list[Any] = [module for module in source.modules() if TransformersAdapter().is_fused_experts(module)]
    others = list(experts_in(source, TransformersAdapter()))
    count = max(elements(source), 1)
    with workload.wrapped(Mesh({"dp": 1}), False) as (model, backend):
        stored = max((x.itemsize for x in model.parameters()), default=4)
        used = workload.compute_dtype.itemsize if workload.compute_dtype else stored
        for block in repeated_blocks(model):
            block.register_forward_hook(count_output)
        backend.restart()
        before, loss = backend.mode.bytes, loss_of(call_model(model, workload.batch))
        saved = max(backend.mode.peak - before - count * used * (used != stored), 0)
        if loss.requires_grad:
            loss.backward()
    return ModelTotals(
        count,
        elements(*fused) + sum(x.numel() for experts in others for x, _ in experts.parameters()),
        max(map(elements, blocks), default=0),
        count - elements(*blocks),
        max(len(blocks), 1),
        max([1, *(module.num_experts for module in fused), *(experts.count for experts in others)]),
        stored,
        used,
        backend.computing / rows,
        backend.host - (0 if workload.profile.accelerator else backend.computing),
        saved / rows,
        boundaries[0] / rows,
        tokens,
    )


def estimates(
    totals: ModelTotals, size: int, rows: int, profile: Profile, links: Topology, limit: float
) -> list[Estimate]:
    """Estimate the meshes of this size, without checkpointing and with. The fastest come first.

    A size with many divisors has millions of meshes. So the sizes of ep, cp and tp are compared first, with all other
    ranks on fsdp. Only the most promising are then tried with dp, and of those the best in every order of their axes.
    """

    def estimate(axes: Axes, recompute: bool) -> Estimate:
        return _estimate(totals, axes, recompute, rows, profile, links)

    def promise(x: Estimate) -> tuple[float, float]:
        return max(x.peak_bytes, limit), x.seconds

    def reordered(x: Estimate) -> Estimate:
        # On a tie the usual order stays, with tp innermost.
        return min((estimate(axes, x.recompute) for axes in permutations(x.axes)), key=lambda other: other.seconds)

    found = sorted(starmap(estimate, product(_meshes(totals, size), (False, True))), key=promise)
    found += [estimate(axes, x.recompute) for x in found[:_MOST_WITH_DP] for axes in _with_dp(x.axes)]
    if size > links.ranks_per_host:
        found.sort(key=promise)
        found[:_MOST_REORDERED] = map(reordered, found[:_MOST_REORDERED])
    return sorted(found)


def least_peak(totals: ModelTotals, size: int, rows: int, profile: Profile, links: Topology) -> float:
    """Return the least memory that a mesh of this size is estimated to need. It has checkpointing, and no dp."""
    return min(_estimate(totals, axes, True, rows, profile, links).peak_bytes for axes in _meshes(totals, size))


def _meshes(totals: ModelTotals, size: int) -> Iterator[Axes]:
    """Yield the axes of each mesh of this size that has no dp, in the usual order."""

    def degrees(left: int, most: int) -> Iterator[int]:
        return takewhile(lambda degree: degree <= most, _divisors(left))

    for tp in degrees(size, _MOST_TP_OR_CP):
        for cp in degrees(size // tp, min(totals.tokens, _MOST_TP_OR_CP)):
            for ep in degrees(size // (tp * cp), totals.most_experts):
                yield _active(fsdp=size // (tp * cp * ep), ep=ep, cp=cp, tp=tp)


def _with_dp(axes: Axes) -> Iterator[Axes]:
    """Yield each mesh in which dp has taken over a factor of fsdp."""
    degrees = dict(axes)
    fsdp = degrees.pop("fsdp", 1)
    return (_active(dp=dp, fsdp=fsdp // dp, **degrees) for dp in _divisors(fsdp)[1:])


def _active(**degrees: int) -> Axes:
    return tuple((axis, degree) for axis, degree in degrees.items() if degree > 1) or (("dp", 1),)


def can_split_layers(size: int) -> bool:
    """Return whether any mesh of this size that is searched has a tp or cp axis."""
    return any(1 < degree <= _MOST_TP_OR_CP for degree in _divisors(size))


@lru_cache(maxsize=1024)
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _estimate(
    totals: ModelTotals,
    axes: Axes,
    recompute: bool,
    batch: int,
    profile: Profile,
    links: Topology,
) -> Estimate:
    degrees = dict(axes)
    dp, fsdp, ep, cp, tp = (degrees.get(axis, 1) for axis in ("dp", "fsdp", "ep", "cp", "tp"))
    near, room = {}, links.ranks_per_host
    for axis, degree in reversed(axes):
        near[axis], room = min(degree, room), max(room // degree, 1)

    def collective(nbytes: float, names: tuple[str, ...], rounds: float, *, shared: bool = True) -> float:
        """Time a collective along these axes. What all ranks of a host need is sent to that host once if `shared`."""
        count, local = (prod(sizes.get(name, 1) for name in names) for sizes in (degrees, near))
        inter_node = nbytes * (1 - local / count) / (local if shared else 1)
        # The exchange between hosts and the one inside each follow one another.
        intra_node = nbytes * (1 - 1 / local)
        return transfer_seconds(links, intra_node, 0, rounds) + transfer_seconds(links, 0, inter_node, rounds)

    rows, again, blocks = -(-batch // (dp * fsdp * ep)), 4 / 3 if recompute else 1, totals.blocks
    shard_bytes = totals.sharded_itemsize * totals.elements / (tp * fsdp * cp * ep)
    dense = (totals.elements - totals.experts) / tp
    stream, wire = rows * totals.boundaries / cp, 2 * totals.unsharded_itemsize + totals.sharded_itemsize
    compute = rows * totals.seconds * again / (tp * cp)
    exposed = collective(8 * stream * (1.5 if recompute else 1), ("tp",), 8 * blocks)
    exposed += collective(8 * stream * again / tp, ("ep",), 4 * blocks, shared=False)
    hidden = collective(wire * dense, ("fsdp", "cp", "ep"), 3 * blocks)
    hidden += collective(wire * totals.experts / (ep * tp), ("fsdp", "cp"), 0)
    hidden += collective(2 * shard_bytes, ("dp",), 2 * blocks)
    hidden += collective(min(2 * cp, 6) * stream / tp, ("cp",), 3 * blocks * min(cp - 1, 4), shared=False)
    step, host = kernel_seconds(KernelWork(20 * shard_bytes), profile.rates), totals.host_seconds * again
    if profile.accelerator:
        seconds = max(max(compute + exposed, hidden) + 0.1 * min(compute, hidden), host) + step + 1e-3 * hidden
    else:
        seconds = compute + exposed + hidden + step + host
    kept = totals.boundaries + 2 * totals.activations / blocks if recompute else totals.activations
    unsharded = (totals.outside_blocks + 2 * totals.largest_block) / tp * wire
    activations = rows * min(kept, totals.activations) / (tp * cp)
    transient = max(activations + unsharded * (fsdp * cp * ep > 1), 2 * shard_bytes)
    return Estimate(seconds, 3 * shard_bytes + transient, axes, recompute)
