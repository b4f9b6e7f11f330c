"""Checks attention over a split sequence, with every back end, against dense attention in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import meshwright as mw
from meshwright.attention.backends import registry
from meshwright.selftest.check import Check, CheckSetup, Comparison, Findings, SkipCheck, group, line

_HEADS, _KV_HEADS = 4, 2

_CASES: dict[str, tuple[str, Callable[[int], dict[str, Any]]]] = {
    "no mask": ("_, cp", lambda _: {}),
    "causal": ("_, zigzag(cp)", lambda _: {"causal": True}),
    "window": ("_, cp", lambda tokens: {"window_size": (tokens // 5, 3)}),
    "documents": ("_, striped(cp)", lambda tokens: {"causal": True, "cu_seqlens": [0, 7, tokens // 2, tokens]}),
    "softcap": ("_, zigzag(cp)", lambda _: {"causal": True, "softcap": 2.0}),
}
"""Each case has a layout, and a function that gives its options for a number of tokens."""


def checks() -> dict[str, Check]:
    found: dict[str, Check] = {}
    for backend in ("auto", *registry._backends):
        found[f"attention, {backend}, float32"] = partial(_backend, backend=backend, dtype=torch.float32)
        found[f"attention, {backend}, bfloat16"] = partial(_backend, backend=backend, dtype=torch.bfloat16)
    for strategy in ("ulysses", "hybrid", "all-gather"):
        found[f"attention, {strategy} strategy"] = partial(_strategy, strategy=strategy)
    return found | {"attention, a ring of all ranks": _all_ranks}


def _backend(setup: CheckSetup, backend: str, dtype: torch.dtype) -> Findings:
    refused = {}
    for case in _CASES:
        try:
            yield from _attend(setup, group("cp"), case, dtype, strategy="ring", backend=backend)
        except mw.UnsupportedError as error:
            _, is_refusal, reason = str(error).partition("cannot serve this call: ")
            if not is_refusal:
                raise
            refused[case] = reason.partition(". Use ")[0]
    reasons = "; ".join(dict.fromkeys(refused.values()))
    if len(refused) == len(_CASES):
        raise SkipCheck(reasons)
    if refused:
        yield f"skipped {', '.join(refused)}: {reasons}"


def _strategy(setup: CheckSetup, strategy: str) -> Findings:
    return _attend(setup, group("cp"), "causal", torch.bfloat16 if setup.on_gpu else torch.float32, strategy=strategy)


def _all_ranks(setup: CheckSetup) -> Findings:
    return _attend(setup, line("cp"), "causal", torch.float32, strategy="ring")


def _attend(setup: CheckSetup, mesh: mw.Mesh, case: str, dtype: torch.dtype, **how: Any) -> Findings:
    """Compare one case. The length is odd, and on a GPU gives each of 8 ranks several of a kernel's tiles."""
    tokens, dim = (2053, 64) if setup.on_gpu else (101, 16)
    notation, options_for = _CASES[case]
    layout, options = mw.Layout(mesh, notation), options_for(tokens)
    *inputs, grad = (
        setup.randn(2, tokens, heads, dim, seed=4 * mesh.ranks[0] + i, dtype=dtype)
        for i, heads in enumerate((_HEADS, _KV_HEADS, _KV_HEADS, _HEADS))
    )
    q, k, v = (mw.distribute(x, layout).requires_grad_() for x in inputs)
    out = mw.ring_attention(q, k, v, **options, **how)
    found: list[Any] = [out.detach(), *torch.autograd.grad(out, (q, k, v), mw.distribute(grad, layout))]
    wide = [x.double().requires_grad_() for x in inputs]
    dense = _dense(*wide, **options)
    expected = [dense.detach(), *torch.autograd.grad(dense, wide, grad.double())]
    for name, ours, right in zip(("output", "q.grad", "k.grad", "v.grad"), found, expected, strict=True):
        yield Comparison(f"{name} ({case})", ours.full(), right, setup.tolerance(dtype))


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
    cu_seqlens: list[int] | None = None,
    softcap: float = 0.0,
) -> Tensor:
    k, v = (x.repeat_interleave(_HEADS // _KV_HEADS, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    positions = torch.arange(q.shape[1], device=q.device)
    ahead = positions - positions[:, None]
    left, right = window_size or (len(positions), len(positions))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    if cu_seqlens:
        documents = torch.bucketize(positions, positions.new_tensor(cu_seqlens), right=True)
        seen &= documents == documents[:, None]
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -torch.inf).softmax(3), v)
