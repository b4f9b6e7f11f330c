"""Inputs for a kernel's tests: random padding, and the same q, k and v both padded and unpadded."""

from dataclasses import dataclass
from typing import Any

import torch

from meshwright.attention.flash.padding import index_first_axis, pad_input, unpad_input
from meshwright.attention.testing.shapes import check_qkv, check_shape
from meshwright.base.errors import LayoutError
from meshwright.base.integers import integer


def generate_random_padding_mask(
    max_seqlen: int,
    batch_size: int,
    device: torch.device | str | None,
    mode: str = "random",
    zero_lengths: bool = False,
    min_seqlen: int | None = None,
) -> torch.Tensor:
    """Return a mask of shape (batch_size, max_seqlen) whose rows are True up to a random length.

    Args:
        max_seqlen: The padded length of a row.
        batch_size: The number of rows.
        device: The mask's device.
        mode: "full" keeps every token, "random" drops up to 20, and "third" keeps at least `max_seqlen // 3`.
        zero_lengths: Whether to empty every fifth row, from the first, and the last.
        min_seqlen: The shortest length to draw. The default is 1, or 0 with `zero_lengths`.

    Example:
        >>> from meshwright.attention.testing import generate_random_padding_mask
        >>> generate_random_padding_mask(4, 3, "cpu", mode="full", zero_lengths=True).sum(1).tolist()
        [0, 4, 0]
    """
    max_seqlen, batch_size = integer(max_seqlen, "max_seqlen", 0), integer(batch_size, "batch_size", 0)
    shortest = {"full": max_seqlen, "random": max_seqlen - 20, "third": max_seqlen // 3}
    if mode not in shortest:
        raise LayoutError(f'mode is {mode!r}; pass "full", "random" or "third".')
    least = min(int(not zero_lengths), max_seqlen) if min_seqlen is None else integer(min_seqlen, "min_seqlen", 0)
    if least > max_seqlen and mode != "full":
        raise LayoutError(f"min_seqlen is {least}; pass at most max_seqlen, which is {max_seqlen}.")
    if mode == "full" or max_seqlen == 0:
        lengths = torch.full((batch_size, 1), max_seqlen, device=device)
    else:
        lengths = torch.randint(max(shortest[mode], least), max_seqlen + 1, (batch_size, 1), device=device)
    if zero_lengths:
        lengths[::5] = lengths[-1:] = 0
    return torch.arange(max_seqlen, device=device) < lengths


def generate_qkv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_padding_mask: torch.Tensor | None = None,
    key_padding_mask: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    kvpacked: bool = False,
    qkvpacked: bool = False,
    query_unused_mask: torch.Tensor | None = None,
    key_unused_mask: torch.Tensor | None = None,
) -> tuple[Any, ...]:
    """Return the inputs of a varlen kernel, those of a padded one, and functions that pad the former's results.

        default:   q_unpad, k_unpad, v_unpad, qv_unpad, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k,
                   max_seqlen_q, max_seqlen_k, q, k, v, qv, output_pad_fn, dq_pad_fn, dk_pad_fn
        kvpacked:  q_unpad, kv_unpad, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, q, kv,
                   output_pad_fn, dq_pad_fn, dkv_pad_fn
        qkvpacked: qkv_unpad, cu_seqlens, max_seqlen, qkv, output_pad_fn, dqkv_pad_fn

    Every form of q, k and v is a new leaf that requires a gradient, while qv is only detached. A side with no padding
    mask has None for its seqused.

    Args:
        q, k, v: The padded inputs, (batch, seq, heads, dim).
        query_padding_mask, key_padding_mask: (batch, seq), with True for the tokens to keep.
        qv: A second query, (batch, seq, heads, value dim).
        kvpacked: Whether to stack k and v in one tensor.
        qkvpacked: Whether to stack q, k and v in one tensor.
        query_unused_mask, key_unused_mask: The `unused_mask` of `unpad_input` for each side.

    Example:
        >>> from meshwright.attention.testing import generate_qkv
        >>> q, k, v = torch.randn(3, 2, 3, 4, 8)
        >>> mask = torch.tensor([[True, False, False], [True, True, True]])
        >>> qkv, cu_seqlens, max_seqlen, _, pad, _ = generate_qkv(q, k, v, mask, mask, qkvpacked=True)
        >>> out = mw.attention.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen)
        >>> cu_seqlens.tolist(), out.shape, pad(out).shape
        ([0, 1, 4], torch.Size([4, 4, 8]), torch.Size([2, 3, 4, 8]))
    """
    check_qkv(q, k, v, qv)
    if kvpacked and qkvpacked:
        raise LayoutError("kvpacked and qkvpacked are both set; choose one.")
    if kvpacked or qkvpacked:
        for name, x in {"qv": qv, "query_unused_mask": query_unused_mask, "key_unused_mask": key_unused_mask}.items():
            if x is not None:
                raise LayoutError(f"The packed forms have no place for {name}; leave out kvpacked and qkvpacked.")
        if k.shape != v.shape or (qkvpacked and q.shape != k.shape):
            raise LayoutError(
                f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; "
                f"{'qkvpacked' if qkvpacked else 'kvpacked'} stacks only equal shapes, so leave it out."
            )
    queries = _side("query", q, query_padding_mask, query_unused_mask)
    keys = _side("key", k, key_padding_mask, key_unused_mask)

    if qkvpacked:
        if not torch.equal(queries.indices, keys.indices):
            raise LayoutError(
                f"query_padding_mask and key_padding_mask keep different tokens ({len(queries.indices)} and "
                f"{len(keys.indices)} of them); qkvpacked needs the same mask for both."
            )
        qkv = torch.stack([q, k, v], dim=2)
        return _leaf(queries.unpad(qkv)), queries.cu_seqlens, queries.max_seqlen, _leaf(qkv), queries.pad, queries.pad
    if kvpacked:
        kv = torch.stack([k, v], dim=2)
        return (
            *(_leaf(queries.unpad(q)), _leaf(keys.unpad(kv))),
            *(queries.cu_seqlens, keys.cu_seqlens, queries.max_seqlen, keys.max_seqlen),
            *(_leaf(q), _leaf(kv)),
            *(queries.pad, queries.pad, keys.pad),
        )
    qv = None if qv is None else qv.detach()
    return (
        *(_leaf(queries.unpad(q)), _leaf(keys.unpad(k)), _leaf(keys.unpad(v))),
        None if qv is None else queries.unpad(qv),
        *(queries.cu_seqlens, keys.cu_seqlens, queries.seqused, keys.seqused, queries.max_seqlen, keys.max_seqlen),
        *(_leaf(q), _leaf(k), _leaf(v), qv),
        *(queries.pad, queries.pad, keys.pad),
    )


@dataclass(frozen=True, slots=True)
class _Unpadding:
    """Where the kept queries, or keys, lie in a padded batch."""

    batch: int
    seqlen: int
    indices: torch.Tensor
    cu_seqlens: torch.Tensor
    max_seqlen: int
    seqused: torch.Tensor | None

    def unpad(self, padded: torch.Tensor) -> torch.Tensor:
        return index_first_axis(padded.flatten(0, 1), self.indices)

    def pad(self, tokens: torch.Tensor) -> torch.Tensor:
        return pad_input(tokens, self.indices, self.batch, self.seqlen)


def _side(name: str, x: torch.Tensor, mask: torch.Tensor | None, unused: torch.Tensor | None) -> _Unpadding:
    batch, seqlen = x.shape[:2]
    check_shape(f"{name}_padding_mask", mask, batch=batch, seq=seqlen)
    check_shape(f"{name}_unused_mask", unused, batch=batch, seq=seqlen)
    if mask is None and unused is not None:
        raise LayoutError(f"{name}_unused_mask selects among the padding; pass {name}_padding_mask too.")
    kept = x.new_ones(batch, seqlen, dtype=torch.bool) if mask is None else mask
    _, indices, cu_seqlens, max_seqlen, seqused = unpad_input(x, kept, unused)
    return _Unpadding(batch, seqlen, indices, cu_seqlens, max_seqlen, None if mask is None else seqused)


def _leaf(x: torch.Tensor) -> torch.Tensor:
    return x.detach().requires_grad_()
