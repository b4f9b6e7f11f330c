"""Rough costs of every mesh, which only decide which of them are rehearsed. No candidate's figure comes from here."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from meshwright.advise.dry_run import Job
from meshwright.comm.hardware import Profile
from meshwright.example_step import called, loss_of
from meshwright.parallel.containers import tensor_paths
from meshwright.parallel.expert_parallel.experts import is_fused_experts
from meshwright.parallel.fsdp.unit import repeated_blocks
from meshwright.placement.cost_model import Work, kernel_seconds, transfer_seconds
from meshwright.placement.mesh import Mesh
from meshwright.placement.topology import Topology


@dataclass(frozen=True)
class Totals:
    """Of one step on one rank. Those that grow with the batch are for one row of it."""

    elements: int
    experts: int
    """The elements that are experts'."""
    largest_block: int
    outside_blocks: int
    blocks: int
    most_experts: int
    stored: int
    """Bytes of an element at rest."""
    used: int
    seconds: float
    host_seconds: float
    activations: float
    boundaries: float
    """Bytes of the blocks' results."""
    tokens: int


class Guess(NamedTuple):
    seconds: float
    peak_bytes: float
    axes: tuple[tuple[str, int], ...]
    recompute: bool


def totals_of(job: Job, rows: int, tokens: int) -> Totals:
    boundaries = [0]

    def note(module: nn.Module, args: Any, output: Any) -> None:
        boundaries[0] += next((x.nbytes for _, x in tensor_paths(output)), 0)

    def elements(*modules: nn.Module) -> int:
        return sum(map(Tensor.numel, {x: None for module in modules for x in module.parameters()}))

    source, blocks = job.model, list(repeated_blocks(job.model))
    experts: list[Any] = [module for module in source.modules() if is_fused_experts(module)]
    count = max(elements(source), 1)
    with job.wrapped(Mesh({"dp": 1}), False) as (model, rehearsal):
        stored = max((x.itemsize for x in model.parameters()), default=4)
        used = job.compute_dtype.itemsize if job.compute_dtype else stored
        for block in repeated_blocks(model):
            block.register_forward_hook(note)
        rehearsal.restart()
        before, loss = rehearsal.mode.bytes, loss_of(called(model, job.batch))
        saved = max(rehearsal.mode.peak - before - count * used * (used != stored), 0)
        if loss.requires_grad:
            loss.backward()
    return Totals(
        count,
        elements(*experts),
        max(map(elements, blocks), default=0),
        count - elements(*blocks),
        max(len(blocks), 1),
        max((module.num_experts for module in experts), default=1),
        stored,
        used,
        rehearsal.computing / rows,
        rehearsal.host - (0 if job.profile.accelerator else rehearsal.computing),
        saved / rows,
        boundaries[0] / rows,
        tokens,
    )


def guesses(totals: Totals, size: int, rows: int, profile: Profile, links: Topology) -> list[Guess]:
    """For each set of degrees, its best order, without checkpointing and with. The fastest come first."""
    found = []
    for degrees in _degrees(size, ["ep", "cp", "tp", "fsdp", "dp"]):
        if degrees["ep"] <= totals.most_experts and degrees["cp"] <= totals.tokens:
            # On a tie the usual order stays, with tp innermost.
            active = [(axis, degrees[axis]) for axis in ("dp", "fsdp", "ep", "cp", "tp") if degrees[axis] > 1]
            active = active or [("dp", 1)]
            orders = list(permutations(active)) if size > links.ranks_per_host else [tuple(active)]
            for recompute in (False, True):
                options = (_guess(totals, axes, recompute, rows, profile, links) for axes in orders)
                found.append(min(options, key=lambda guess: guess.seconds))
    return sorted(found)


def _degrees(size: int, axes: list[str]) -> Iterator[dict[str, int]]:
    if len(axes) == 1:
        yield {axes[0]: size}
        return
    small = [n for n in range(1, int(size**0.5) + 1) if size % n == 0]
    for degree in sorted({*small, *(size // n for n in small)}):
        yield from ({axes[0]: degree} | rest for rest in _degrees(size // degree, axes[1:]))


def _guess(
    totals: Totals, axes: tuple[tuple[str, int], ...], recompute: bool, batch: int, profile: Profile, links: Topology
) -> Guess:
    degrees = dict(axes)
    dp, fsdp, ep, cp, tp = (degrees.get(axis, 1) for axis in ("dp", "fsdp", "ep", "cp", "tp"))
    near, room = {}, links.ranks_per_host
    for axis, degree in reversed(axes):
        near[axis], room = min(degree, room), max(room // degree, 1)

    def moved(nbytes: float, names: tuple[str, ...], rounds: float, *, pooled: bool = True) -> float:
        """A collective along these axes. What the ranks of a host all need crosses to it once."""
        count, local = (prod(sizes.get(name, 1) for name in names) for sizes in (degrees, near))
        inter_node = nbytes * (1 - local / count) / (local if pooled else 1)
        # The exchange between hosts and the one inside each follow one another.
        intra_node = nbytes * (1 - 1 / local)
        return transfer_seconds(links, intra_node, 0, rounds) + transfer_seconds(links, 0, inter_node, rounds)

    rows, again, blocks = -(-batch // (dp * fsdp * ep)), 4 / 3 if recompute else 1, totals.blocks
    own, dense = totals.elements / (tp * fsdp * cp * ep), (totals.elements - totals.experts) / tp
    stream, wire = rows * totals.boundaries / cp, 2 * totals.used + totals.stored
    compute = rows * totals.seconds * again / (tp * cp)
    exposed = moved(8 * stream * (1.5 if recompute else 1), ("tp",), 8 * blocks)
    exposed += moved(8 * stream * again / tp, ("ep",), 4 * blocks, pooled=False)
    hidden = moved(wire * dense, ("fsdp", "cp", "ep"), 3 * blocks)
    hidden += moved(wire * totals.experts / (ep * tp), ("fsdp", "cp"), 0)
    hidden += moved(2 * totals.stored * own, ("dp",), 2 * blocks)
    hidden += moved(min(2 * cp, 6) * stream / tp, ("cp",), 3 * blocks * min(cp - 1, 4), pooled=False)
    step, host = kernel_seconds(Work(20 * totals.stored * own), profile.rates), totals.host_seconds * again
    if profile.accelerator:
        seconds = max(max(compute + exposed, hidden) + 0.1 * min(compute, hidden), host) + step + 1e-3 * hidden
    else:
        seconds = compute + exposed + hidden + step + host
    kept = totals.boundaries + 2 * totals.activations / blocks if recompute else totals.activations
    in_use = (totals.outside_blocks + 2 * totals.largest_block) / tp * wire
    transient = max(
        rows * min(kept, totals.activations) / (tp * cp) + in_use * (fsdp * cp * ep > 1), 2 * totals.stored * own
    )
    return Guess(seconds, 3 * totals.stored * own + transient, axes, recompute)
