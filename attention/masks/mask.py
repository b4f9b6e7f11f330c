"""Describes which keys a query sees, in global indices, without a queries x keys matrix.

Every structured mask leaves a query at most two runs of keys: its window, and the sink tokens left of it. Only a key
padding mask with holes needs more than that, one flag per key.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache, wraps
from itertools import chain
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from meshwright.comm.fingerprint import digest
from meshwright.placement.region import Span
from meshwright.tensor.spans import index_array

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class FrozenArray:
    """Rows of integers or flags as a value that can be hashed. One row stands for every row of the batch."""

    data: bytes
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(array: np.ndarray) -> "FrozenArray":
        return FrozenArray(array.tobytes(), array.shape, array.dtype.str)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class _DocumentOffsets(NamedTuple):
    """Where each document lies. Every array is (rows, documents + 1).

    The extra document at the end is empty, and takes the queries after the last boundary.
    """

    starts: np.ndarray
    """It holds the index of each document's first query."""
    origins: np.ndarray
    """It holds the index of the key at position 0."""
    firsts: np.ndarray
    """It holds the index of the first key that is no padding, and `stops` the index after the last."""
    stops: np.ndarray
    shifts: np.ndarray
    """Adding it to a query's index gives the index of the key at the query's own position."""
    holes: bool


@dataclass(frozen=True)
class Mask:
    """The query at position p sees the keys p - left to p + right of its document.

    None is unbounded. A negative side moves that end of the window past p.
    """

    queries: int
    keys: int
    left: int | None = None
    right: int | None = None
    sinks: int = 0
    chunk: int = 0
    top_left: bool = False
    query_edges: FrozenArray | None = None
    key_edges: FrozenArray | None = None
    kept_queries: FrozenArray | None = None
    kept_keys: FrozenArray | None = None
    leftpad: FrozenArray | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)

    def bounds(self, batch: Span, queries: Span) -> np.ndarray:
        """Return the start and stop of each query's runs of keys, as (runs, rows, queries, 2). Empty is (0, 0)."""
        origin, start, stop, diagonal = self._lookup(batch, queries)
        if self.chunk:
            edge = origin + (diagonal - origin) // self.chunk * self.chunk
            start, stop = np.maximum(start, edge), np.minimum(stop, edge + self.chunk)
        if self.right is not None:
            stop = np.minimum(stop, diagonal + self.right + 1)
        if self.kept_queries is not None:
            stop = stop * _rows(self.kept_queries.array, batch)[:, index_array(queries)]
        window = start if self.left is None else np.maximum(start, diagonal - self.left)
        runs = [(window, stop)]
        if self.sinks and self.left is not None:
            runs.append((start, np.minimum(np.minimum(origin + self.sinks, window), stop)))
        return np.stack([np.stack(run, -1) * (run[0] < run[1])[..., None] for run in runs])

    def diagonals(self, batch: Span, queries: Span) -> np.ndarray:
        """Return the index of the key at each query's own position, as (rows, queries). ALiBi measures from there."""
        return self._lookup(batch, queries)[3]

    def holes(self, batch: Span, keys: Span) -> np.ndarray | None:
        """Return the padded keys as (rows, keys) if some lie between kept ones, where `bounds` cannot omit them."""
        return self.padded_keys(batch, keys) if self._documents.holes else None

    def padded_queries(self, batch: Span, queries: Span) -> np.ndarray | None:
        return _padding(_array(self.kept_queries), self.query_edges, batch, queries)

    def padded_keys(self, batch: Span, keys: Span) -> np.ndarray | None:
        return _padding(self._kept_keys, self.key_edges, batch, keys)

    @cached_property
    def fingerprint(self) -> str:
        values = (getattr(self, part.name) for part in fields(self) if part.compare)
        parts = ((x.data, x.shape) if isinstance(x, FrozenArray) else (str(x),) for x in values)
        return f"mask {digest(chain.from_iterable(parts))}"

    def _lookup(self, batch: Span, queries: Span) -> tuple[np.ndarray, ...]:
        *tables, _ = self._documents
        starts, origins, firsts, stops, shifts = (_rows(table, batch) for table in tables)
        index = index_array(queries)
        found = _search(starts, np.broadcast_to(index, (len(starts), len(index))), self.queries, "right") - 1
        origin, first, stop, shift = (np.take_along_axis(x, found, 1) for x in (origins, firsts, stops, shifts))
        return origin, first, stop, index + shift

    @cached_property
    def _kept_keys(self) -> np.ndarray | None:
        kept = _array(self.kept_keys)
        if self.leftpad is None:
            return kept
        return (np.arange(self.keys) >= self.leftpad.array) & (True if kept is None else kept)

    @cached_property
    def _documents(self) -> _DocumentOffsets:
        tables = (self.query_edges, self.key_edges, self.kept_queries, self.kept_keys, self.leftpad)
        [rows] = np.broadcast_shapes((1,), *(table.shape[:1] for table in tables if table))

        def edges(given: FrozenArray | None, size: int) -> np.ndarray:
            found = given.array if given else np.array([[0, size]])
            return np.broadcast_to(np.hstack([found, found[:, -1:]]), (rows, found.shape[1] + 1))

        q_edges, k_edges = edges(self.query_edges, self.queries), edges(self.key_edges, self.keys)
        q_counts, _, _ = _kept_in(q_edges, _array(self.kept_queries))
        k_counts, firsts, stops = _kept_in(k_edges, self._kept_keys)
        origins = np.maximum(k_edges[:, :-1], self.leftpad.array if self.leftpad else 0)
        shifts = origins - q_edges[:, :-1] + (0 if self.top_left else k_counts - q_counts)
        return _DocumentOffsets(
            q_edges[:, :-1], origins, firsts, stops, shifts, bool((stops - firsts > k_counts).any())
        )


@lru_cache(maxsize=16)
def interned(mask: Mask) -> Mask:
    """Return an equal mask from a recent call, so that a model's layers share what `per_mask` has cached."""
    return mask


def per_mask(function: Callable[Concatenate[Mask, P], T]) -> Callable[Concatenate[Mask, P], T]:
    """Keep a function's results for as long as their mask lives. They are too large to outlast it."""

    @wraps(function)
    def remembered(mask: Mask, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, *kwargs.items())
        if key not in mask.memo:
            mask.memo[key] = function(mask, *args, **kwargs)
        return mask.memo[key]

    return remembered


def _array(table: FrozenArray | None) -> np.ndarray | None:
    return None if table is None else table.array


def _rows(table: np.ndarray, batch: Span) -> np.ndarray:
    return table if len(table) == 1 else table[index_array(batch)]


def _padding(kept: np.ndarray | None, edges: FrozenArray | None, batch: Span, span: Span) -> np.ndarray | None:
    if kept is None and edges is None:
        return None
    index = index_array(span)
    masked = False if kept is None else ~_rows(kept, batch)[:, index]
    padded = masked | (False if edges is None else index >= _rows(edges.array, batch)[:, -1:])
    return np.asarray(padded) if np.any(padded) else None


def _kept_in(edges: np.ndarray, kept: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each document how many tokens it keeps, the first of them, and the index after the last."""
    if kept is None:
        return np.diff(edges), edges[:, :-1], edges[:, 1:]
    size = kept.shape[1]
    before = np.broadcast_to(np.pad(kept.cumsum(1), ((0, 0), (1, 0))), (len(edges), size + 1))
    counts = np.take_along_axis(before, edges, 1)
    firsts, stops = _search(before, counts[:, :-1], size, "right") - 1, _search(before, counts[:, 1:], size, "left")
    return np.diff(counts), firsts, stops


def _search(table: np.ndarray, values: np.ndarray, most: int, side: Any) -> np.ndarray:
    """Run `searchsorted` on all rows in one call. No entry exceeds `most`, so the rows can be laid end to end."""
    row = np.arange(len(table))[:, None]
    return np.searchsorted((table + row * (most + 1)).ravel(), values + row * (most + 1), side) - row * table.shape[1]
