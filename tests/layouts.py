"""Random layouts, each with an oracle for its regions that uses only torch.chunk and torch.tensor_split."""

from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

import meshwright as mw


@dataclass(frozen=True)
class Drawn:
    sizes: dict
    ranks: list
    splits: list  # for each dim, a list of (axis, "chunk" | "zigzag" | sizes)
    pending: dict

    @property
    def layout(self):
        def word(axis, how):
            return axis if how == "chunk" else f"zigzag({axis})" if how == "zigzag" else f"{axis}{how}"

        text = ", ".join("*".join(word(*split) for split in dim) or "_" for dim in self.splits)
        if self.pending:
            text += " | " + ", ".join(f"{op}({axis})" for axis, op in self.pending.items())
        return mw.Layout(mw.Mesh(self.sizes, self.ranks), text)

    def coordinate(self, rank):
        return dict(zip(self.sizes, np.unravel_index(self.ranks.index(rank), list(self.sizes.values())), strict=True))

    def piece(self, whole, rank):
        """What `rank` holds of `whole`, leaving pending reductions aside."""
        if rank not in self.ranks:
            return whole.flatten()[:0]
        for dim, splits in enumerate(self.splits):
            for axis, how in splits:
                n, i = self.sizes[axis], self.coordinate(rank)[axis]
                if how == "zigzag":
                    parts = whole.tensor_split(2 * n, dim)
                    whole = torch.cat([parts[i], parts[2 * n - 1 - i]], dim)
                else:
                    parts = whole.chunk(n, dim) if how == "chunk" else whole.split(how, dim)
                    whole = parts[i] if i < len(parts) else whole.narrow(dim, 0, 0)
        return whole

    def term(self, whole, rank):
        """A piece that differs along each pending axis, and reduces exactly to that of `whole`."""
        piece = self.piece(whole, rank)
        for axis, op in self.pending.items() if rank in self.ranks else ():
            n, i = self.sizes[axis], int(self.coordinate(rank)[axis])
            noise = 1 - n if i == 0 else 1
            piece = {"sum": piece * (i == 0) + noise, "avg": piece + noise, "max": piece - i, "min": piece + i}[op]
        return piece

    def tensor(self, whole):
        return mw.from_local(self.term(whole, mw.rank()).clone(), self.layout, whole.shape)


shapes = st.lists(st.integers(0, 7) | st.integers(1, 12), max_size=3).map(tuple)


@st.composite
def meshes(draw, world=None):
    """Axis sizes and ranks. Given a `world`, the ranks are any of its, in any order."""
    limit = world or 12
    sizes = {}
    for axis in "abc"[: draw(st.integers(1, 3))]:
        sizes[axis] = draw(st.sampled_from([n for n in (2, 3, 4, 1) if n <= limit]))
        limit //= sizes[axis]
    count = int(np.prod(list(sizes.values())))
    return sizes, list(range(count)) if world is None else draw(st.permutations(range(world)))[:count]


@st.composite
def layouts(draw, mesh, shape, reductions=()):
    sizes, ranks = mesh
    splits, pending = [[] for _ in shape], {}
    family = draw(st.sampled_from(reductions)) if reductions else None
    for axis in draw(st.permutations(list(sizes))):
        role = draw(st.sampled_from([*range(len(shape)), "replicate", *(["pending"] if family else [])]))
        if role == "pending":
            pending[axis] = draw(st.sampled_from(family.split()))
        elif role != "replicate":
            how = draw(st.sampled_from(["chunk", "zigzag"] if splits[role] else ["chunk", "zigzag", "sizes"]))
            if how == "sizes":
                cuts = sorted(draw(st.integers(0, shape[role])) for _ in range(sizes[axis] - 1))
                how = np.diff([0, *cuts, shape[role]]).tolist()
            splits[role].append((axis, how))
    return Drawn(sizes, ranks, splits, pending)


def numbered(shape, dtype=torch.float64):
    return torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)


def on(sizes, notation, ranks=None):
    return mw.Layout(mw.Mesh(sizes, ranks), notation)


def bytes_moved(fn):
    """What `fn` returns, and the bytes that this rank received meanwhile."""
    before = mw.counters()
    result = fn()
    return result, (mw.counters() - before).bytes_received
