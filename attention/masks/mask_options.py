"""Turns the mask options of `ring_attention` into a `Mask`. Every rank is given the same, so all raise alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from meshwright.attention.masks.host_values import host_values
from meshwright.attention.masks.mask import FrozenArray, Mask, interned
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.comm.world import communicator
from meshwright.placement.layout import Layout
from meshwright.tensor.dist_tensor import DistTensor
from meshwright.tensor.redistribute import reshard_for

WindowSize = Tensor | Sequence[int | None] | None
CuSeqlens = Tensor | Sequence[int] | Sequence[Sequence[int]] | None


def mask_for(
    batch: int,
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    sink_token_length: int | None = 0,
    attention_chunk: int | None = 0,
    cu_seqlens: CuSeqlens = None,
    cu_seqlens_q: CuSeqlens = None,
    cu_seqlens_k: CuSeqlens = None,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    alignment: str | None = None,
    **unknown: object,
) -> Mask:
    """Check the mask options of `ring_attention`, and return the mask that they describe."""
    if unknown:
        raise TypeError(f"This function takes no {' and no '.join(unknown)}. See help(mw.ring_attention).")
    if alignment not in (None, "bottom-right", "top-left"):
        raise LayoutError(f'alignment must be "bottom-right" or "top-left", not {alignment!r}.')
    reach = 2 * (queries + keys) + 1
    left, right = (side and max(-reach, min(side, reach)) for side in window_sides(window_size))
    sinks = min(integer(sink_token_length or 0, "sink_token_length", 0), reach)
    chunk = min(integer(attention_chunk or 0, "attention_chunk", 0), reach)
    q_edges, k_edges = (
        _edges(*(("cu_seqlens", cu_seqlens) if own is None else (name, own)), batch, size, side)
        for name, own, size, side in [
            ("cu_seqlens_q", cu_seqlens_q, queries, "queries"),
            ("cu_seqlens_k", cu_seqlens_k, keys, "keys"),
        ]
    )
    check_document_counts(*(edges.shape[1] - 1 if edges else 1 for edges in (q_edges, k_edges)))
    kept = _kept("query_padding_mask", query_padding_mask, batch, queries)
    kept_keys, leftpad = _kept("key_padding_mask", key_padding_mask, batch, keys), _leftpad(key_leftpad, batch, keys)
    rules = left, 0 if causal else right, sinks, chunk, alignment == "top-left"
    return interned(Mask(queries, keys, *rules, q_edges, k_edges, kept, kept_keys, leftpad))


def whole_tensor(name: str, value: Tensor) -> Tensor | None:
    """Return an integer argument as a plain tensor, or None on a rank outside its mesh, which has no work to do."""
    if isinstance(value, DistTensor):
        if communicator().rank not in value.layout.mesh:
            return None
        value = reshard_for("attention", value, Layout.of(value.layout.mesh)).to_local()
    if value.is_floating_point() or value.is_complex():
        raise LayoutError(f"{name} must hold integers or bools, not {value.dtype}.")
    return value


def integer_array(name: str, value: Any) -> np.ndarray | None:
    """Return what `whole_tensor` does as a numpy array. The argument may also be a list."""
    if isinstance(value, Tensor):
        whole = whole_tensor(name, value)
        return None if whole is None else host_values(name, value, whole)
    try:
        found = np.asarray(value)
    except ValueError:
        found = np.asarray(None)
    if found.dtype.kind not in "biu":
        raise LayoutError(f"{name} must be a tensor or list of integers, not {value!r:.80}.")
    return found


def check_edges_shape(name: str, shape: Sequence[int], batch: int) -> None:
    if len(shape) not in (1, 2) or not shape[-1] or (len(shape) == 2 and shape[0] not in (1, batch)):
        raise LayoutError(
            f"{name} must be (documents + 1,), or ({batch}, documents + 1) with a row for each of the batch, "
            f"not {tuple(shape)}."
        )


def check_document_counts(of_queries: int, of_keys: int) -> None:
    if of_queries != of_keys:
        raise LayoutError(f"cu_seqlens gives the queries {of_queries} documents, but the keys {of_keys}.")


def check_padding_shape(name: str, shape: Sequence[int], batch: int, size: int) -> None:
    if tuple(shape) not in ((batch, size), (1, size)):
        raise LayoutError(f"{name} must be (batch, seq), here {(batch, size)}, not {tuple(shape)}.")


def not_boolean_message(name: str) -> str:
    return f"{name} must hold only True or 1, which keep, and False or 0. For documents use cu_seqlens."


def window_sides(window: WindowSize) -> tuple[int | None, int | None]:
    """Return how far a window reaches to the left and to the right, with None for no limit."""

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor | np.ndarray):
            return x
        found = integer_array("window_size", x)
        return None if found is None else found.tolist()

    if (sides := plain(window)) is None:
        return None, None
    if not isinstance(sides, Sequence) or len(sides) != 2:
        raise LayoutError(f"window_size must be a pair (left, right), with -1 for no limit, not {window!r}.")
    left, right = (-1 if side is None else integer(side, "Each side of window_size") for side in map(plain, sides))
    return None if left == -1 else left, None if right == -1 else right


def _edges(name: str, value: CuSeqlens, batch: int, size: int, side: str) -> FrozenArray | None:
    if value is None or (found := integer_array(name, value)) is None:
        return None
    check_edges_shape(name, found.shape, batch)
    edges = np.atleast_2d(found).astype(np.int64)
    if edges[:, 0].any():
        raise LayoutError(f"{name} must start at 0, not at {edges[:, 0][edges[:, 0] != 0][0]}.")
    for row, column in np.argwhere(np.diff(edges) < 0)[:1]:
        raise LayoutError(f"{name} must not decrease, but {edges[row, column + 1]} follows {edges[row, column]}.")
    if edges.max(initial=0) > size:
        raise LayoutError(f"{name} ends at {edges.max()}, but a row of the batch has {size} {side}.")
    return FrozenArray.of(edges)


def _kept(name: str, value: Tensor | None, batch: int, size: int) -> FrozenArray | None:
    if value is None or (found := integer_array(name, value)) is None:
        return None
    check_padding_shape(name, found.shape, batch, size)
    if found.dtype != bool and ((found < 0) | (found > 1)).any():
        raise LayoutError(not_boolean_message(name))
    return None if found.all() else FrozenArray.of(found.astype(bool))


def _leftpad(value: Tensor | None, batch: int, size: int) -> FrozenArray | None:
    if value is None or (found := integer_array("key_leftpad", value)) is None:
        return None
    if found.shape != (batch,) or ((found < 0) | (found > size)).any():
        raise LayoutError(f"key_leftpad must hold a count from 0 to {size} for each of {batch} rows, not {found}.")
    return FrozenArray.of(found.astype(np.int64)[:, None]) if found.any() else None
