"""Checks the four collectives, and reshards that are none of them, against slices of a full tensor."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import meshwright as mw
from meshwright.selftest.check import Check, CheckSetup, Comparison, Findings, SkipCheck, grid, line

Placements = Sequence[mw.Replicate | mw.Shard | mw.Partial]

_WHOLE, _ROWS, _COLUMNS, _SUM = mw.Replicate(), mw.Shard(0), mw.Shard(1), mw.Partial()
_KINDS: dict[str, Placements] = {
    "all-gather": (_ROWS, _WHOLE),
    "reduce-scatter": (_SUM, _ROWS),
    "all-reduce": (_SUM, _WHOLE),
    "all-to-all": (_ROWS, _COLUMNS),
}
# gloo or NCCL has no type for the last three, or adds them wrongly.
_DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.int16, torch.bool, torch.float8_e4m3fn)


def checks() -> dict[str, Check]:
    found: dict[str, Check] = {}
    for kind in _KINDS:
        found[f"{kind}, even"] = partial(_on_a_line, kind=kind, extra=0)
        found[f"{kind}, uneven"] = partial(_on_a_line, kind=kind, extra=1)
    return found | {
        "all-reduce by avg, max and min": _other_reductions,
        "collectives of large tensors": _large,
        "collectives on each axis of a 2-D mesh": _on_a_grid,
        "collectives on a permuted mesh": partial(_each_kind, mesh=_permuted),
        "reshards between two meshes": _between_meshes,
    }


def _on_a_line(setup: CheckSetup, kind: str, extra: int) -> Findings:
    """With one row and column too many, the last shards are short, and on several ranks empty."""
    mesh, (src, dst) = line("x"), _KINDS[kind]
    shape = (2 * mesh.size + extra, mesh.size + extra if dst == _COLUMNS else 5)
    for dtype in _DTYPES:
        yield _reshard(setup, shape, dtype, mesh, [src], mesh, [dst])


def _other_reductions(setup: CheckSetup) -> Findings:
    mesh = line("x")
    for op, dtypes in [("avg", [torch.float32]), ("max", _DTYPES), ("min", _DTYPES)]:
        for dtype in dtypes:
            yield _reshard(setup, (2 * mesh.size, 5), dtype, mesh, [mw.Partial(op)], mesh, [_WHOLE])


def _large(setup: CheckSetup) -> Findings:
    """NCCL chooses other algorithms and protocols as messages grow."""
    side = 2048 if setup.on_gpu else 256
    yield from _each_kind(setup, partial(line, "x"), max(side // mw.world_size(), 1))


def _permuted() -> mw.Mesh:
    """Put the odd ranks first. An order that is its own inverse would hide a mix-up of the two."""
    ranks = range(mw.world_size())
    return mw.Mesh({"x": len(ranks)}, [*ranks[1::2], *ranks[::2]] if len(ranks) != 3 else [1, 2, 0])


def _each_kind(setup: CheckSetup, mesh: Callable[[], mw.Mesh], share: int = 1) -> Findings:
    on = mesh()
    for src, dst in _KINDS.values():
        yield _reshard(setup, (share * on.size, share * on.size), torch.float32, on, [src], on, [dst])


def _on_a_grid(setup: CheckSetup) -> Findings:
    """The other axis splits a third dim, so that each group has values of its own."""
    mesh, other = grid("x", "y"), mw.Shard(2)
    outer, inner = mesh.shape
    for src, dst in _KINDS.values():
        yield _reshard(setup, (outer, outer, 2 * inner), torch.float32, mesh, [src, other], mesh, [dst, other])
        yield _reshard(setup, (inner, inner, 2 * outer), torch.float32, mesh, [other, src], mesh, [other, dst])
    yield _reshard(setup, (2 * outer + 1, 2 * inner + 1), torch.float32, mesh, [_ROWS, _SUM], mesh, [_COLUMNS, _ROWS])


def _between_meshes(setup: CheckSetup) -> Findings:
    size = mw.world_size()
    if size == 1:
        raise SkipCheck("it needs 2 ranks")
    first, second = (mw.Mesh({"x": len(ranks)}, ranks) for ranks in (range(size // 2), range(size // 2, size)))
    for target in (second, _permuted()):
        for src, dst in _KINDS.values():
            yield _reshard(setup, (2 * size + 1, 5), torch.float32, first, [src], target, [dst])


def _reshard(
    setup: CheckSetup,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    mesh: mw.Mesh,
    src: Placements,
    target: mw.Mesh,
    dst: Placements,
) -> Comparison:
    whole, own = _whole_and_own(setup, shape, dtype, mesh, src)
    old, new = mw.Layout(mesh, src), mw.Layout(target, dst)
    found = mw.from_local(_shard(own, mesh, src), old, shape).reshard(new).to_local()
    # A back end may divide each rank's value before it adds them.
    tolerance = 1e-6 if mw.Partial("avg") in src else 0.0
    found = found if mw.rank() in target.ranks else found.flatten()
    return Comparison(f'{dtype} values from "{old}" to "{new}"', found, _shard(whole, target, dst), tolerance)


def _whole_and_own(
    setup: CheckSetup, shape: tuple[int, ...], dtype: torch.dtype, mesh: mw.Mesh, src: Placements
) -> tuple[Tensor, Tensor]:
    """Return a tensor and this rank's partial value of it.

    In a reduction, three ranks contribute a small integer to each element, and they take turns from one element to the
    next. So the sum is exact in any dtype and order, and the work does not grow with the number of ranks.
    """
    partials = [(axis, x.op) for axis, x in zip(mesh.axes, src, strict=True) if isinstance(x, mw.Partial)]
    if not partials:
        values = setup.randn(*shape, seed=0)
        values = values > 0 if dtype == torch.bool else values if dtype.is_floating_point else values * 5000
        return values.to(dtype), values.to(dtype)
    [(axis, op)] = partials
    count, place = mesh.shape[mesh.axes.index(axis)], _place(mesh, axis)
    top = 2 if dtype == torch.bool else 6
    addends = setup.randint(0, top, 3, *shape, seed=0)
    turns = torch.arange(addends[0].numel(), device=setup.device).view(shape)
    own = addends.where(torch.stack([(turns + i) % count == place for i in range(3)]), top - 1 if op == "min" else 0)
    reduce = {"max": torch.amax, "min": torch.amin}.get(op, torch.sum)
    whole = reduce(addends, 0) / (count if op == "avg" else 1)
    return whole.to(dtype), reduce(own, 0).to(dtype)


def _place(mesh: mw.Mesh, axis: str) -> int:
    return mesh.coordinate(mw.rank())[axis] if mw.rank() in mesh.ranks else -1


def _shard(whole: Tensor, mesh: mw.Mesh, placements: Placements) -> Tensor:
    if mw.rank() not in mesh.ranks:
        return whole.new_empty(0)
    for axis, count, placement in zip(mesh.axes, mesh.shape, placements, strict=True):
        if isinstance(placement, mw.Shard):
            chunks = (*whole.chunk(count, placement.dim), whole.narrow(placement.dim, 0, 0))
            whole = chunks[min(_place(mesh, axis), len(chunks) - 1)]
    return whole.contiguous()
