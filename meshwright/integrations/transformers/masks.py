"""Turns transformers' attention masks into options of `ring_attention`, so that no queries x keys tensor is built."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.base import torch_compat
from meshwright.tensor.compile.opaque import OpaqueTensor, is_recording, run_opaque
from meshwright.tensor.dist_tensor import DistTensor

aten = torch.ops.aten


@dataclass(eq=False)
class _Contents:
    """What a `CompactMask` shares with its aliases."""

    options: dict[str, Any] | None
    make: Callable[[], Tensor]
    dense: Tensor | None = None


class CompactMask(OpaqueTensor):
    """A tensor with the shape of the dense mask, which is built only if the model computes with it."""

    _contents: _Contents

    @property
    def options(self) -> dict[str, Any] | None:
        """This is the mask as options of `ring_attention`, or None if the model may have written to it.

        Reading the mask must not change this, or a layer would take another path when backward repeats it.
        """
        uncounted = self._contents.dense is not None and self.is_inference()
        return None if uncounted or torch_compat.version(self) else self._contents.options

    def identity(self) -> object:
        return self._contents

    def signature(self) -> Hashable:
        """Return the options if they are only numbers and words, as those of a causal mask are, and otherwise None."""
        options = self.options
        is_simple = options and all(isinstance(x, int | str | tuple | None) for x in options.values())
        return tuple(options.items()) if options and is_simple else None

    def dense(self) -> Tensor:
        if is_recording():
            return run_opaque(lambda mask: mask.dense().clone(), self)
        if self._contents.dense is None:
            self._contents.dense = self._contents.make()
        return self._contents.dense

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({self.options or self._contents.dense})"

    __torch_function__ = torch_compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def dense(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(dense, value))
            return value.dense() if isinstance(value, CompactMask) else value

        if args and isinstance(mask := args[0], CompactMask):
            if _is_alias(op, *args):
                return _compact(mask.shape, mask.dtype, mask.device, mask._contents)
            if torch_compat.arguments(op)[0].written:
                mask._contents.options = None
        return op(*dense(args), **{name: dense(value) for name, value in (kwargs or {}).items()})


def _is_alias(op: Any, mask: Tensor, *args: Any) -> bool:
    """Return whether an operator gives a view of the whole mask, as `mask[:, :, 0:]` does."""
    if op is aten.slice.Tensor:
        size = mask.shape[args[0] if args else 0]
        start, stop, step = (*args[1:], None, None, None)[:3]
        return len(range(size)[start:stop:step]) == size
    return op in (aten.detach.default, aten.alias.default)


def compact_mask(dense: Callable[..., Any], additive: bool, **given: Any) -> Any:
    """Build a `CompactMask` if possible. transformers calls this in place of its own mask function, `dense`."""
    if isinstance(padding := given.get("attention_mask"), DistTensor):
        given["attention_mask"] = padding.full()
    if (options := _options(**given)) is None:
        return dense(**given)
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    dtype = given.get("dtype", torch.float32) if additive else torch.bool
    return _compact(shape, dtype, given.get("device", "cpu"), _Contents(options, lambda: dense(**given)))


def compact_flex_mask(**given: Any) -> Any:
    """Do the same in place of a `BlockMask`. Flex attention adds a dense mask to its scores, and gives 0 under -inf."""
    from transformers.masking_utils import sdpa_mask

    def dense(**given: Any) -> Tensor:
        kept = sdpa_mask(**given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        return torch.where(kept, 0, -torch.inf).to(given.get("dtype", torch.float32))

    return compact_mask(dense, True, **given)


def _compact(shape: Any, dtype: torch.dtype, device: Any, contents: _Contents) -> CompactMask:
    mask: CompactMask = torch_compat.make_wrapper(CompactMask, shape, dtype=dtype, device=device)
    mask._contents = contents
    return mask


def _options(
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> dict[str, Any] | None:
    """Translate a mask function into options of `ring_attention`. Return None if any part of it is not known here."""
    # A static cache keeps its length on the device. One query's dense mask is small, and needs no reading of that.
    if q_length == 1 and isinstance(q_offset, Tensor) and not q_offset.is_cpu:
        return None
    shift, start = int(q_offset) - int(kv_offset), int(kv_offset)
    if mask_function is None or shift not in (0, kv_length - q_length):
        return None
    parts, square = list(_parts(mask_function)), q_length == kv_length and not start
    labels: list[Tensor] = []
    options: dict[str, Any] = {"alignment": "bottom-right" if shift else "top-left"}
    for name, closed in parts:
        match name:
            case "causal_mask_function":
                options["causal"] = True
            case "sliding_window_overlay" if "window_size" not in options and closed["sliding_window"] > 0:
                options["window_size"] = closed["sliding_window"] - 1, -1
            case "sliding_window_bidirectional_overlay" if "window_size" not in options:
                options["window_size"] = closed["sliding_window"], closed["sliding_window"]
            case "chunked_overlay" if square:
                # Chunks count from a row's first token, or by position. As documents they can start anywhere.
                remap = dict(parts).get("remap_positions_for_packed_sequence")
                padding = _whole(closed["left_padding"])
                places = _whole(remap["position_ids"]) if remap else torch.arange(kv_length, device=padding.device)
                labels.append((places - padding[:, None]) // closed["chunk_size"])
            case "packed_sequence_mask_function" if square:
                labels.append(_whole(closed["packed_sequence_mask"]))
            case "bidirectional_mask_function" | "remap_positions_for_packed_sequence":
                pass
            case _:
                return None
    # Within a packed document, positions differ as indices do.
    if "remap_positions_for_packed_sequence" in dict(parts) and "packed_sequence_mask_function" not in dict(parts):
        return None
    if labels:
        options["cu_seqlens"] = _boundaries(labels)
    if attention_mask is not None:
        kept = attention_mask[:, start : start + kv_length]
        kept = torch.nn.functional.pad(kept, (0, kv_length - kept.shape[1]))
        if not kept.is_cpu or not kept.all():
            # A padding mask would move a diagonal that is aligned bottom-right.
            options |= {"attn_mask": kept[:, None, None]} if shift else {"key_padding_mask": kept}
    return options


def _parts(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the parts that a mask function joins by "and", each as the name of its factory and its closure."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield "", {}
        return
    name, cells = function.__qualname__.partition(".")[0], function.__closure__ or ()
    closed = {key: cell.cell_contents for key, cell in zip(function.__code__.co_freevars, cells, strict=True)}
    if name != "and_masks":
        yield name, closed
    for inner in closed["mask_functions"] if name == "and_masks" else filter(None, [closed.get("mask_function")]):
        yield from _parts(inner)


def _whole(x: Tensor) -> Tensor:
    return x.full() if isinstance(x, DistTensor) else x


def _boundaries(labels: list[Tensor]) -> Tensor:
    """Return `cu_seqlens` with a row for each of the batch. A document ends where any of the labels changes."""
    ends = (torch.stack(torch.broadcast_tensors(*labels)).diff() != 0).any(0)
    numbers = torch.nn.functional.pad(ends.cumsum(1), (1, 0))
    # A device is not asked how many documents there are. There is room for one per token, and the rest are empty.
    count = int(numbers.max()) + 1 if numbers.is_cpu else numbers.shape[1]
    return torch.searchsorted(numbers, torch.arange(count + 1, device=numbers.device).repeat(len(numbers), 1))
