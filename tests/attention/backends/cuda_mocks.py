"""The CPU posing as an NVIDIA GPU, with mocks for torch's CUDA operators and for its choice among them."""

from collections import Counter
from functools import cache

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from meshwright.attention.backends import fastest, registry
from meshwright.attention.backends.backend import refuse_options
from meshwright.attention.backends.cuda import FusedOnCuda
from meshwright.attention.backends.portable import Portable
from meshwright.attention.backends.tiled import UNSUPPORTED
from meshwright.attention.backends.triton.backend import Triton
from meshwright.base import torch_compat


class MockOperators:
    """Computes what a kernel's two operators specify, and holds each call to their schemas and meta kernels."""

    def __init__(self, patch, kernel, calls):
        self.kernel, self.calls = kernel, calls
        for name, compute in [(f"{kernel}_attention", self.forward), (f"{kernel}_attention_backward", self.backward)]:
            patch.setattr(torch_compat, name, self.checked(getattr(torch_compat, name).default, compute))

    def checked(self, operator, compute):
        def call(*args, scale):
            named = dict(zip((x.name for x in torch_compat.arguments(operator)), args, strict=False))
            meta = operator(*(x.to("meta") if torch.is_tensor(x) else x for x in args), scale=scale)
            wide = {name: named[name] for name in ("query", "key", "value", "out", "grad_out") if name in named}
            q, tensors = named["query"], list(wide.values())
            assert len({(x.shape[3], x.dtype) for x in tensors}) == 1 and q.shape[3] % 8 == 0 and not named["dropout_p"]
            assert all(
                x.stride(3) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:3])) for x in tensors
            )
            assert self.kernel == "flash" or all(x.stride() == q.stride() for x in tensors[3:])
            self.calls[self.kernel, compute.__name__] += 1
            inner = torch.promote_types(q.dtype, torch.float32)
            found = compute(scale, **named | {name: x.to(inner) for name, x in wide.items()})
            assert [x.shape for x in found] == [x.shape for x in meta[: len(found)]]
            return [found[0].to(q.dtype), found[1]] if len(found) == 2 else [x.to(q.dtype) for x in found]

        return call

    def scores(self, scale, q, k, causal):
        scores = scale * q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
        diagonal = k.shape[2] - q.shape[2] if self.kernel == "flash" else 0
        return scores.masked_fill(torch.ones_like(scores).triu(diagonal + 1).bool() & causal, -torch.inf)

    def forward(self, scale, query, key, value, is_causal, compute_log_sumexp=True, **_):
        assert compute_log_sumexp
        scores = self.scores(scale, query, key, is_causal)
        out = scores.softmax(3) @ value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return out, scores.logsumexp(3, keepdim=self.kernel == "cudnn")

    def backward(self, scale, grad_out, query, key, value, out, logsumexp, max_q, max_k, is_causal, **more):
        assert logsumexp.is_contiguous() and logsumexp.shape == query.shape[:3] + (1,) * (self.kernel == "cudnn")
        assert (max_q, max_k) == (query.shape[2], key.shape[2])
        assert more["cum_seq_q"] is more["cum_seq_k"] is more.get("attn_bias") is None
        group = query.shape[1] // key.shape[1]
        weights = (self.scores(scale, query, key, is_causal) - logsumexp.view(*query.shape[:3], 1)).exp()
        dweights = grad_out @ value.repeat_interleave(group, 1).mT
        dscores = scale * weights * (dweights - (grad_out * out).sum(3, keepdim=True))
        dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dscores.mT @ query, weights.mT @ grad_out))
        return dscores @ key.repeat_interleave(group, 1), dk, dv


class MockGpu:
    """`calls` counts by (kernel, direction). The portable kernel stands in for Triton."""

    def __init__(self, patch, prefers="cudnn", triton=True, trials=False):
        self.calls, self.prefers = Counter(), prefers
        for kernel in ("flash", "cudnn"):
            MockOperators(patch, kernel, self.calls)
        patch.setattr(cuda, "can_use_flash_attention", self.can_use_flash)
        patch.setattr(cuda, "can_use_cudnn_attention", self.can_use_cudnn)
        patch.setattr(torch_compat, "attention_choice", self.choice)
        patch.setattr(FusedOnCuda, "refusal", lambda _, request: refuse_options(request, UNSUPPORTED))
        patch.setitem(registry._backends, "fused", FusedOnCuda())
        patch.setattr(Triton, "refusal", lambda *_: None if triton else "triton is not installed")
        patch.setattr(Triton, "preferred", lambda *_: triton)
        for direction in ("forward", "backward"):
            patch.setattr(Triton, direction, self.counted(direction))
        patch.setattr(fastest, "passes_trial", cache(fastest.passes_trial.__wrapped__) if trials else lambda *_: True)

    def counted(self, direction):
        def launch(_, *arguments):
            self.calls["triton", direction] += 1
            getattr(Portable(), direction)(*arguments)

        return launch

    def can_use_flash(self, call):
        square = call.query.shape[2] == call.key.shape[2]
        return cuda.flash_sdp_enabled() and self.fits(call, 256) and (square or not call.is_causal)

    def can_use_cudnn(self, call):
        strict = (
            torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        return cuda.cudnn_sdp_enabled() and self.fits(call, 128) and call.key.shape[2] > 1 and not strict

    def fits(self, call, widest):
        q, k = call.query, call.key
        return (
            q.shape[3] <= widest and q.stride(3) == k.stride(3) == 1 and (call.enable_gqa or q.shape[1] == k.shape[1])
        )

    def choice(self, q, k, v):
        first = self.prefers == "cudnn" and self.can_use_cudnn(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
        return (SDPBackend.CUDNN_ATTENTION if first else SDPBackend.FLASH_ATTENTION).value

    def used(self, direction):
        return {kernel for kernel, way in self.calls if way == direction}
