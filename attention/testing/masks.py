"""Dense masks, made by giving every token a document and a position and comparing all pairs.

A key's position counts from its document's first key, or from `key_leftpad` if that is later. A query's counts from
its document's first query; bottom-right alignment adds the document's kept keys less its kept queries. Padding masks
change those two counts and renumber nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from meshwright.attention.testing.shapes import check_shape
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer, integers

Boundaries = torch.Tensor | Sequence[int] | Sequence[Sequence[int]]
Device = torch.device | str | None
WindowLimits = torch.Tensor | Sequence[int | None]

PADDING = -1
"""This is the document number of a token that is not kept."""


@dataclass(frozen=True, slots=True)
class TokenPositions:
    """The queries' fields are (batch, 1, seq_q, 1) and the keys' (batch, 1, 1, seq_k), so they broadcast to pairs."""

    query_document: torch.Tensor
    query_position: torch.Tensor
    key_document: torch.Tensor
    key_position: torch.Tensor

    def in_document(self) -> torch.Tensor:
        return (self.query_document == self.key_document) & (self.query_document != PADDING)

    def offset(self) -> torch.Tensor:
        """Return how far each key lies after each query."""
        return self.key_position - self.query_position

    def in_window(self, window_size: WindowLimits, sink_token_length: int, causal: bool = False) -> torch.Tensor:
        sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
        if not isinstance(sides, Sequence) or len(sides) != 2:
            raise LayoutError(f"window_size is {window_size!r}; pass (left, right), with -1 or None for no limit.")
        left, right = (-1 if side is None else integer(side, "Each of window_size") for side in sides)
        right = 0 if causal else right
        is_sink = self.key_position < integer(sink_token_length, "sink_token_length", 0)
        within_left = (self.offset() >= -left) | (left == -1)
        within_right = (self.offset() <= right) | (right == -1)
        return (within_left | is_sink) & within_right

    def in_chunk(self, attention_chunk: int) -> torch.Tensor:
        if integer(attention_chunk, "attention_chunk", 0) == 0:
            return torch.ones_like(self.offset(), dtype=torch.bool)
        return self.key_position // attention_chunk == self.query_position // attention_chunk


def construct_local_mask(
    seqlen_q: int,
    seqlen_k: int,
    window_size: WindowLimits = (-1, -1),
    sink_token_length: int = 0,
    query_padding_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    key_leftpad: torch.Tensor | None = None,
    device: Device = None,
) -> torch.Tensor:
    """Return True where a key is outside a query's window, aligned bottom-right, or before `key_leftpad`.

    The shape is (seqlen_q, seqlen_k), or (batch, 1, seqlen_q, seqlen_k) if any padding is given.

    Args:
        seqlen_q, seqlen_k: The numbers of queries and of keys.
        window_size: How many keys a query sees to its (left, right). -1 or None is unbounded, and any other
            negative side moves that end of the window past the query.
        sink_token_length: How many of the first keys escape the window's left limit.
        query_padding_mask, key_padding_mask: (batch, seq), with True for the tokens to keep. They only place the
            diagonal. Masking the tokens that they drop is left to the caller.
        key_leftpad: (batch,): so many keys at the start are padding, and positions count from the next.
        device: The result's device. The default is that of the padding, or else torch's default.

    Example:
        >>> from meshwright.attention.testing import construct_local_mask
        >>> construct_local_mask(2, 4, window_size=(1, 0)).int().tolist()
        [[1, 0, 0, 1], [1, 1, 0, 0]]
    """
    pairs, batched = _one_document(seqlen_q, seqlen_k, query_padding_mask, key_padding_mask, key_leftpad, device)
    masked = ~pairs.in_window(window_size, sink_token_length) | (pairs.key_position < 0)
    return masked if batched else masked[0, 0]


def construct_chunk_mask(
    seqlen_q: int,
    seqlen_k: int,
    attention_chunk: int,
    query_padding_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    key_leftpad: torch.Tensor | None = None,
    device: Device = None,
) -> torch.Tensor:
    """Return True where a key is outside a query's chunk. The shape is that of `construct_local_mask`.

    Args:
        seqlen_q, seqlen_k: The numbers of queries and of keys.
        attention_chunk: The size of a chunk, or 0 for no limit.
        query_padding_mask, key_padding_mask, key_leftpad, device: As in `construct_local_mask`.

    Example:
        >>> from meshwright.attention.testing import construct_chunk_mask
        >>> construct_chunk_mask(3, 4, attention_chunk=2).int().tolist()
        [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]]
    """
    pairs, batched = _one_document(seqlen_q, seqlen_k, query_padding_mask, key_padding_mask, key_leftpad, device)
    masked = ~pairs.in_chunk(attention_chunk) | (pairs.key_position < 0)
    return masked if batched else masked[0, 0]


def locate(
    query_documents: list[list[range]],
    key_documents: list[list[range]],
    seq_q: int,
    seq_k: int,
    query_padding_mask: torch.Tensor | None,
    key_padding_mask: torch.Tensor | None,
    key_leftpad: torch.Tensor | None,
    alignment: str,
    device: Device,
) -> TokenPositions:
    """Return every token's document and position, given the documents of each row of the batch."""
    batch = len(query_documents)
    if alignment not in ("bottom-right", "top-left"):
        raise LayoutError(f'alignment is {alignment!r}; pass "bottom-right" or "top-left".')
    query_kept = _kept("query_padding_mask", query_padding_mask, batch, seq_q)
    key_kept = _kept("key_padding_mask", key_padding_mask, batch, seq_k)
    check_shape("key_leftpad", key_leftpad, batch=batch)
    leftpads = (0,) * batch if key_leftpad is None else integers(key_leftpad.tolist(), "key_leftpad", 0)

    query_document, query_position = torch.full((2, batch, 1, seq_q, 1), PADDING, device="cpu")
    key_document, key_position = torch.full((2, batch, 1, 1, seq_k), PADDING, device="cpu")
    for row, leftpad in enumerate(leftpads):
        if len(query_documents[row]) != len(key_documents[row]):
            raise LayoutError(
                f"cu_seqlens_q gives {len(query_documents[row])} documents and cu_seqlens_k "
                f"{len(key_documents[row])}; pass both, with as many boundaries each."
            )
        for document, (queries, keys) in enumerate(zip(query_documents[row], key_documents[row], strict=True)):
            first_key = max(keys.start, leftpad)
            kept_queries = [i for i in queries if query_kept[row][i]]
            kept_keys = [j for j in range(first_key, keys.stop) if key_kept[row][j]]
            shift = len(kept_keys) - len(kept_queries) if alignment == "bottom-right" else 0
            query_document[row, 0, kept_queries, 0] = document
            key_document[row, 0, 0, kept_keys] = document
            query_position[row, 0, queries.start : queries.stop, 0] = torch.arange(len(queries)) + shift
            key_position[row, 0, 0, keys.start : keys.stop] = torch.arange(keys.start, keys.stop) - first_key
    return TokenPositions(*(x.to(device) for x in (query_document, query_position, key_document, key_position)))


def documents(name: str, cu_seqlens: Boundaries | None, batch: int, seq: int) -> list[list[range]]:
    """Return the range of indices of each document in each row of the batch."""
    if cu_seqlens is None:
        return [[range(seq)]] * batch
    try:
        table = torch.as_tensor(cu_seqlens, device="cpu")
    except (TypeError, ValueError) as error:
        raise LayoutError(f"{name} is {cu_seqlens!r}; pass integers, as many for each batch row.") from error
    if table.ndim == 0 or table.shape[:-1] not in ((), (batch,)):
        raise LayoutError(f"{name} has shape {tuple(table.shape)}; pass (documents + 1,) or ({batch}, documents + 1).")
    rows = [integers(row, name) for row in table.expand(batch, table.shape[-1]).tolist()]
    for row in rows:
        if row[:1] != (0,) or list(row) != sorted(row) or row[-1] > seq:
            raise LayoutError(f"{name} holds {list(row)}; start at 0, never fall, and stop at or before {seq} tokens.")
    return [[range(start, stop) for start, stop in pairwise(row)] for row in rows]


def _kept(name: str, mask: torch.Tensor | None, batch: int, seq: int) -> list[list[bool]]:
    check_shape(name, mask, batch=batch, seq=seq)
    return [[True] * seq] * batch if mask is None else mask.bool().tolist()


def _one_document(
    seq_q: int,
    seq_k: int,
    query_padding_mask: torch.Tensor | None,
    key_padding_mask: torch.Tensor | None,
    key_leftpad: torch.Tensor | None,
    device: Device,
) -> tuple[TokenPositions, bool]:
    """Return the positions for rows that are one document each, and whether any argument has a batch dim."""
    seq_q, seq_k = integer(seq_q, "seqlen_q", 0), integer(seq_k, "seqlen_k", 0)
    padding = (query_padding_mask, key_padding_mask, key_leftpad)
    given = [x for x in padding if x is not None]
    batch = len(torch.atleast_1d(given[0])) if given else 1
    if device is None:
        device = given[0].device if given else torch.get_default_device()
    queries, keys = [[range(seq_q)]] * batch, [[range(seq_k)]] * batch
    return locate(queries, keys, seq_q, seq_k, *padding, "bottom-right", device), bool(given)
