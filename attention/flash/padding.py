"""Converts between a padded batch, (batch, seqlen, ...), and its kept tokens end to end, (tokens, ...).

The names, arguments and results are flash-attn's. Every function is differentiable.
"""

import torch
import torch.nn.functional as F

from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer
from meshwright.comm.host_copy import to_device


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """Drop a batch's padding, and return (tokens, indices, cu_seqlens, max_seqlen, seqused).

    `indices` gives each token's place in the flattened batch, for `pad_input`.

    Args:
        hidden_states: The padded batch, (batch, seqlen, ...).
        attention_mask: (batch, seqlen), non-zero for the tokens to keep.
        unused_mask: (batch, seqlen), non-zero for slots that hold no token but keep their room, as in a cache. They
            count in every result but `seqused`.

    Example:
        >>> batch, mask = torch.tensor([[5, 0], [6, 7]]), torch.tensor([[1, 0], [1, 1]])
        >>> tokens, indices, cu_seqlens, *_ = mw.attention.unpad_input(batch, mask)
        >>> tokens.tolist(), indices.tolist(), cu_seqlens.tolist()
        ([5, 6, 7], [0, 2, 3], [0, 1, 3])
    """
    used = _selected(attention_mask, "attention_mask", hidden_states)
    held = used
    if unused_mask is not None:
        held = used | to_device(_selected(unused_mask, "unused_mask", hidden_states), used.device)
    lengths = held.sum(1, dtype=torch.int32)
    # How many tokens there are is a size, so a mask on the device must be waited for. One on the CPU need not.
    found = held.flatten().nonzero().flatten(), F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    indices, cu_seqlens, seqused = (
        to_device(x, hidden_states.device) for x in (*found, used.sum(1, dtype=torch.int32))
    )
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest, seqused


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """Do `unpad_input` on rows that each hold several sequences, and return (tokens, indices, cu_seqlens, max_seqlen).

    Args:
        hidden_states: The padded batch, (batch, seqlen, ...).
        attention_mask_in_length: (batch, seqlen): the lengths of each row's sequences, and zeros to fill it up.

    Example:
        >>> batch, lengths = torch.tensor([[5, 6, 7], [8, 0, 0]]), torch.tensor([[2, 1, 0], [1, 0, 0]])
        >>> tokens, _, cu_seqlens, longest = mw.attention.unpad_input_for_concatenated_sequences(batch, lengths)
        >>> tokens.tolist(), cu_seqlens.tolist(), longest
        ([5, 6, 7, 8], [0, 2, 3, 4], 2)
    """
    given = _selected(attention_mask_in_length, "attention_mask_in_length", hidden_states)
    lengths, totals, seqlen = attention_mask_in_length[given], attention_mask_in_length.sum(1), given.shape[1]
    if lengths.is_floating_point() or (lengths < 0).any() or (totals > seqlen).any():
        raise LayoutError(
            f"attention_mask_in_length has dtype {lengths.dtype}, and its rows add up to {totals.tolist()}; "
            f"pass integers from 0 on that add up to at most {seqlen} in each row."
        )
    tokens, indices, *_ = unpad_input(hidden_states, torch.arange(seqlen, device=totals.device) < totals[:, None])
    cu_seqlens = to_device(F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), hidden_states.device)
    return tokens, indices, cu_seqlens, int(lengths.max()) if len(lengths) else 0


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undo `unpad_input`: return a batch of shape (batch, seqlen, ...), with zeros for padding.

    Args:
        hidden_states: The tokens, (tokens, ...).
        indices: Each token's place in the flattened batch, as `unpad_input` returns it.
        batch: The number of rows of the result.
        seqlen: The padded length of a row.

    Example:
        >>> mw.attention.pad_input(torch.tensor([5, 6, 7]), torch.tensor([0, 2, 3]), batch=2, seqlen=2).tolist()
        [[5, 0], [6, 7]]
    """
    batch, seqlen = integer(batch, "batch", 0), integer(seqlen, "seqlen", 0)
    return _put(hidden_states, "hidden_states", indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return the rows of a tensor at the given indices. The gradients of a repeated row add up.

    Args:
        input: The tensor, (rows, ...).
        indices: The rows to take, as one dim of int32 or int64.

    Example:
        >>> mw.attention.index_first_axis(torch.tensor([5, 6, 7]), torch.tensor([2, 0])).tolist()
        [7, 5]
    """
    if input.ndim == 0:
        raise LayoutError("input has shape (), so it has no rows to pick; pass a tensor of shape (rows, ...).")
    indices = _row_indices(indices, len(input), input.device)
    return _indexable(input).index_select(0, indices).to(input.dtype)


def index_first_axis_residual(input: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `index_first_axis` of a tensor, and the tensor itself for a residual connection.

    Args:
        input, indices: As in `index_first_axis`.

    Example:
        >>> mw.attention.index_first_axis_residual(torch.tensor([5, 6, 7]), torch.tensor([2]))
        (tensor([7]), tensor([5, 6, 7]))
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """Return a tensor of zeros with the given rows put in.

    Args:
        values: The rows, (len(indices), ...).
        indices: Where each row goes, as one dim of int32 or int64. They must be distinct.
        first_axis_dim: The number of rows of the result.

    Example:
        >>> mw.attention.index_put_first_axis(torch.tensor([7, 5]), torch.tensor([2, 0]), 4).tolist()
        [5, 0, 7, 0]
    """
    return _put(values, "values", indices, integer(first_axis_dim, "first_axis_dim", 0))


def _put(values: torch.Tensor, name: str, indices: torch.Tensor, rows: int) -> torch.Tensor:
    indices = _row_indices(indices, rows, values.device)
    if values.shape[:1] != indices.shape:
        raise LayoutError(
            f"{name} has shape {tuple(values.shape)}, but there are {len(indices)} indices; pass one row for each."
        )
    source = _indexable(values)
    return source.new_zeros(rows, *values.shape[1:]).index_copy_(0, indices, source).to(values.dtype)


def _selected(mask: torch.Tensor, name: str, hidden_states: torch.Tensor) -> torch.Tensor:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise LayoutError(
            f"{name} has shape {tuple(mask.shape)} and hidden_states {tuple(hidden_states.shape)}; "
            "pass (batch, seqlen) and (batch, seqlen, ...)."
        )
    return mask.bool()


def _row_indices(indices: torch.Tensor, rows: int, device: torch.device) -> torch.Tensor:
    if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
        raise LayoutError(
            f"indices has shape {tuple(indices.shape)} and dtype {indices.dtype}; "
            "pass one dim of int32 or int64, as unpad_input returns."
        )
    # Reading an accelerator's indices would stall its stream; there torch's kernels check the range.
    if indices.is_cpu and len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < rows:
        raise LayoutError(
            f"indices run from {int(indices.min())} to {int(indices.max())}, but there are {rows} rows; "
            f"pass indices in range({rows})."
        )
    return to_device(indices.long(), device)


def _indexable(x: torch.Tensor) -> torch.Tensor:
    # torch cannot scatter or accumulate fp8, and bfloat16 holds every fp8 value exactly.
    return x.bfloat16() if x.is_floating_point() and x.element_size() == 1 else x
