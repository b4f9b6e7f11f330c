"""Which keys a query sees, in global positions, without a queries x keys matrix."""

from dataclasses import dataclass

import numpy as np

from meshwright.placement.region import Span, length


@dataclass(frozen=True, slots=True)
class Block:
    """Runs of local queries and keys for one kernel call. Every query in it sees at least one key.

    In a causal block the i-th query sees the first i + 1 keys; in any other, all of them.
    """

    queries: slice
    keys: slice
    causal: bool = False


@dataclass(frozen=True, slots=True)
class Mask:
    """If causal, the query at position p sees the keys up to p + offset; otherwise all."""

    causal: bool = False
    offset: int = 0

    def reach(self, queries: Span, keys: Span) -> int:
        """How many of `keys`, from the first on, some query sees."""
        return int(self._seen(queries, keys)[-1]) if queries else 0

    def blocks(self, queries: Span, keys: Span) -> list[Block]:
        """Blocks that cover each visible (query, key) pair once, and nothing else.

        Positions ascend, so each query sees a prefix of the keys, and the prefixes form a staircase:

            seen  0 0 | 3 4 5 | 5 5        a flat run is a full block; a rising run is a causal
            rows  0 1 | 2 3 4 | 5 6        block, after a full one for the keys that it all sees
        """
        seen = self._seen(queries, keys)
        rises = np.diff(seen)
        # The rows at which a run of equal rises ends.
        changes = np.append(np.flatnonzero(np.diff(rises)) + 1, len(rises))
        blocks = []
        row = int(np.searchsorted(seen, 1))
        while row < len(seen):
            rise = rises[row] if row < len(rises) else None
            stop = int(changes[np.searchsorted(changes, row, side="right")]) + 1 if rise in (0, 1) else row + 1
            rows, first = slice(row, stop), int(seen[row])
            if rise == 1:
                blocks += [Block(rows, slice(0, first - 1))] if first > 1 else []
                blocks.append(Block(rows, slice(first - 1, int(seen[stop - 1])), causal=True))
            else:
                blocks.append(Block(rows, slice(0, first)))
            row = stop
        return blocks

    def _seen(self, queries: Span, keys: Span) -> np.ndarray:
        """For each query, the number of keys that it sees."""
        if not self.causal:
            return np.full(length(queries), length(keys))
        return np.searchsorted(_positions(keys), _positions(queries) + self.offset, side="right")


def _positions(span: Span) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(part.start, part.stop) for part in span)])
