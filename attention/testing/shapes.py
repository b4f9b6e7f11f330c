"""Checks on the shapes of arguments, since a reference that broadcast a wrong one would give a wrong verdict."""

import torch

from meshwright.base.errors import LayoutError


def check_shape(name: str, x: torch.Tensor | None, **dims: int) -> None:
    if x is not None and x.shape != tuple(dims.values()):
        raise LayoutError(f"{name} has shape {tuple(x.shape)}; pass ({', '.join(dims)}) = {tuple(dims.values())}.")


def check_broadcasts(name: str, x: torch.Tensor | None, scores: tuple[int, ...]) -> None:
    if x is None:
        return
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(x.shape[::-1], scores[::-1], strict=False)):
        raise LayoutError(
            f"{name} has shape {tuple(x.shape)}; pass one that broadcasts to (batch, heads, seq_q, seq_k) = {scores}."
        )


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, qv: torch.Tensor | None) -> None:
    for name, x in {"q": q, "k": k, "v": v}.items():
        if x.ndim != 4 or 0 in x.shape[2:] or not x.is_floating_point():
            raise LayoutError(
                f"{name} has shape {tuple(x.shape)} and dtype {x.dtype}; "
                "pass floats of shape (batch, seq, heads, dim), with heads and dim above 0."
            )
    (batch, seq_q, heads, dim), (_, seq_k, kv_heads, _) = q.shape, k.shape
    check_shape("k", k, batch=batch, seq_k=seq_k, kv_heads=kv_heads, dim=dim)
    check_shape("v", v, batch=batch, seq_k=seq_k, kv_heads=kv_heads, dim_v=v.shape[3])
    check_shape("qv", qv, batch=batch, seq_q=seq_q, heads=heads, dim_v=v.shape[3])
    if heads % kv_heads:
        raise LayoutError(f"q has {heads} heads and k has {kv_heads}; give q a multiple of k's.")
