"""An oracle for layouts. It reads their notation, and cuts a whole tensor with numpy and torch's own splits."""

import json
import re

import numpy as np
import torch

import meshwright as mw
from meshwright import strategies
from meshwright.comm.world import communicator


class Drawn:
    def __init__(self, layout):
        self.layout, self.ranks = layout, list(layout.mesh.ranks)
        self.sizes = dict(zip(layout.mesh.axes, layout.mesh.shape, strict=True))
        dims, _, partials = str(layout).partition("|")
        self.partials = {axis: op for op, axis in re.findall(r"(\w+)\((\w+)\)", partials)}
        split = r"(?:(\w+)\()?([a-z]+)(?:, (\d+))?\)?(\[.*?\])?"
        self.splits = [re.findall(split, entry) for entry in re.split(r", (?=[a-z_])", dims)]

    def __repr__(self):
        return repr(self.layout)

    def coordinate(self, rank):
        return dict(zip(self.sizes, np.unravel_index(self.ranks.index(rank), list(self.sizes.values())), strict=True))

    def shard(self, whole, rank):
        """Return what `rank` holds of `whole`, ignoring Partial axes."""
        if rank not in self.ranks:
            return whole.flatten()[:0]
        for dim, splits in enumerate(self.splits):
            for kind, axis, block, sizes in splits:
                n, i, every = self.sizes[axis], self.coordinate(rank)[axis], np.arange(whole.shape[dim])
                if kind == "zigzag":
                    parts = np.array_split(every, 2 * n)
                    chosen = [*parts[i], *parts[2 * n - 1 - i]]
                elif kind == "striped":
                    chosen = every[every // int(block or 1) % n == i]
                else:
                    parts = torch.from_numpy(every).split(json.loads(sizes) if sizes else [len(every)])
                    chunks = [chunk for part in parts for chunk in part.chunk(n)[i : i + 1]]
                    chosen = parts[i].tolist() if sizes and not kind else [j for c in chunks for j in c.tolist()]
                whole = whole.index_select(dim, torch.tensor(list(chosen), dtype=torch.long))
        return whole

    def partial_value(self, whole, rank):
        """Return a local tensor that differs along each Partial axis, and reduces exactly to the shard of `whole`."""
        local = self.shard(whole, rank)
        for axis, op in self.partials.items() if rank in self.ranks else ():
            n, i = self.sizes[axis], int(self.coordinate(rank)[axis])
            noise = 1 - n if i == 0 else 1
            local = {"sum": local * (i == 0) + noise, "avg": local + noise, "max": local - i, "min": local + i}[op]
        return local

    def tensor(self, whole):
        return mw.from_local(self.partial_value(whole, mw.rank()).clone(), self.layout, whole.shape)

    def elements(self, shape, rank):
        return frozenset(self.shard(numbered(shape), rank).flatten().tolist())

    def check(self, tensor, whole, tolerance=0):
        """Assert that `tensor` has this layout and the value `whole`. Only a staged average needs a tolerance."""
        assert tensor.layout == self.layout
        found = tensor.reshard(self.layout.with_partials()).to_local()
        if mw.rank() not in self.ranks:
            assert found.numel() == 0
        else:
            torch.testing.assert_close(found, self.shard(whole, mw.rank()), rtol=0, atol=tolerance)


def layouts(mesh, shape, reductions=()):
    return strategies.layouts(mesh, shape, reductions).map(Drawn)


def rounding(layout):
    """Return the tolerance for a layout. Partial values are whole numbers here, but averages of some are not."""
    return 1e-12 if "avg" in str(layout) else 0


def numbered(shape, dtype=torch.float64):
    return torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)


def on(sizes, notation, ranks=None):
    return mw.Layout(mw.Mesh(sizes, ranks), notation)


def messages_to(fn):
    """Return the result of `fn`, and the (peer, bytes) of each message that this rank received meanwhile."""
    here, seen = communicator(), []

    def start(sends, receives, *rest):
        seen.extend((peer, data.numel()) for peer, data in receives)
        return type(here).start(here, sends, receives, *rest)

    here.start = start
    try:
        return fn(), seen
    finally:
        del here.start


def bytes_moved(fn):
    """Return the result of `fn`, and the bytes that this rank received meanwhile."""
    before = mw.counters()
    result = fn()
    return result, (mw.counters() - before).bytes_received
