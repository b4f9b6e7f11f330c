"""Gives `nn.TransformerEncoder` the zeros that it has at padded positions on one device, in inference.

There torch takes the padding out, runs its layers on a nested tensor, and pads with zeros before the last norm. It
does not do so for a tensor subclass. No operator shows that choice, so the module's call itself is wrapped.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.tensor.dist_tensor import DistTensor


def _call(encoder: nn.TransformerEncoder, /, *args: Any, **kwargs: Any) -> Any:
    call = super(nn.TransformerEncoder, encoder).__call__
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    if torch.compiler.is_compiling() or not _would_drop_padding(encoder, given):
        return call(*args, **kwargs)
    padding = given["src_key_padding_mask"].bool()
    dropped = torch.arange(padding.shape[1], device=padding.device) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        dropped = dropped & (dropped == padding).all()  # torch keeps all padding unless it is at the rows' ends.
    elif len(args) > 2:
        args = (*args[:2], dropped, *args[3:])
    else:
        kwargs["src_key_padding_mask"] = dropped
    if encoder.norm is None:
        return call(*args, **kwargs).masked_fill(dropped[..., None], 0)
    thread = threading.get_ident()  # Simulated ranks may share the module.

    def before_norm(norm: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        return inputs[0].masked_fill(dropped[..., None], 0) if threading.get_ident() == thread else None

    with encoder.norm.register_forward_pre_hook(before_norm, prepend=True):
        return call(*args, **kwargs)


def _would_drop_padding(encoder: nn.TransformerEncoder, given: dict[str, Any]) -> bool:
    """Return whether only a DistTensor keeps this call from torch's way with nested tensors."""
    src, padding = given.get("src"), given.get("src_key_padding_mask")
    if type(encoder).forward is not nn.TransformerEncoder.forward or not getattr(encoder, "use_nested_tensor", False):
        return False
    if not (isinstance(src, Tensor) and isinstance(padding, Tensor)) or given.get("mask") is not None:
        return False
    first = encoder.layers[0]
    tensors = [src, *first.parameters()]
    return (
        any(isinstance(x, DistTensor) for x in tensors)
        and src.ndim == 3
        and padding.shape == src.shape[:2]
        and torch.backends.mha.get_fastpath_enabled()
        and not (first.training or torch.is_autocast_enabled())
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


_call.__name__ = "__call__"  # pickle finds a bound method again by its name.
nn.TransformerEncoder.__call__ = _call  # type: ignore[method-assign]
