"""The choice of a back end, and torch's CUDA kernels through stand-ins."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from meshwright.attention import flash_attn_func, flash_attn_varlen_func, register_backend
from meshwright.attention.backends import registry
from meshwright.attention.backends.backend import Request
from meshwright.attention.backends.cuda import FusedOnCuda
from meshwright.attention.backends.portable import Portable
from meshwright.attention.backends.triton import backend as triton_backend
from meshwright.base import torch_compat
from tests.attention.problems import masks, on_ring, sized

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def request(device=GPU, dtype=torch.bfloat16, dim=64, options=()):
    return Request(device, dtype, dim, dim, frozenset(options))


def chosen(asked):
    found = registry.backend_for("auto", asked)
    return next(name for name, backend in registry._backends.items() if backend is found)


@pytest.fixture
def gpu(monkeypatch):
    """An sm_90 GPU, as far as the choice of a back end can tell."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton_backend, "architecture", lambda _: "sm_90")
    monkeypatch.setattr(triton_backend, "_installed", lambda: True)
    monkeypatch.setattr(triton_backend, "passes_trial", lambda *_: True)


def test_what_auto_takes(gpu, monkeypatch):
    assert [chosen(request(CPU, options=x)) for x in ([], ["softcap"])] == ["fused", "portable"]
    assert chosen(request()) == chosen(request(dtype=torch.float32, options=["softcap", "dropout_p"])) == "triton"
    assert chosen(request(dim=257)) == chosen(request(dtype=torch.float64)) == "portable"
    assert chosen(request(torch.device("mps"))) == "portable"
    monkeypatch.setattr(triton_backend, "passes_trial", lambda *_: False)
    assert chosen(request()) == "portable"


def test_a_forced_back_end_says_why_it_cannot(gpu, monkeypatch):
    def refuses(name, asked, message):
        with pytest.raises(mw.UnsupportedError, match=message):
            registry.backend_for(name, asked)

    refuses("triton", request(CPU), "TRITON_INTERPRET=1, not on cpu")
    refuses("triton", request(dtype=torch.float64), "not torch.float64")
    refuses("triton", request(dim=320), "to 256, not 320")
    refuses("fused", request(dtype=torch.float32), "not torch.float32")
    refuses("fused", request(dim=320), "to 256, not 320")
    refuses("fused", request(options=["alibi_slopes", "causal"]), "it has no alibi_slopes")
    refuses("fused", request(torch.device("mps")), "not on mps")
    refuses("ascend", request(), "not on cuda")
    monkeypatch.setattr(triton_backend, "architecture", lambda _: "sm_75")
    refuses("triton", request(), "sm_80 or later, not sm_75")
    monkeypatch.setattr(triton_backend, "_installed", lambda: False)
    refuses("triton", request(), "not installed")


def test_a_registered_back_end_serves_every_function_and_auto_asks_it_first(monkeypatch):
    calls = []

    class Own(Portable):
        def refusal(self, request):
            return "it is only causal" if "causal" not in request.options else None

        def forward(self, *arguments):
            calls.append(1)
            super().forward(*arguments)

    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    register_backend("own", Own())
    x, edges = torch.randn(1, 4, 1, 4), torch.tensor([0, 4])
    mw.ring_attention(x, x, x, causal=True)
    flash_attn_func(x, x, x, causal=True, backend="own")
    flash_attn_varlen_func(x[0], x[0], x[0], edges, edges, 4, 4, causal=True, backend="own")
    flash_attn_func(x, x, x)
    assert len(calls) == 3
    with pytest.raises(mw.UnsupportedError, match="only causal"):
        flash_attn_func(x, x, x, backend="own")
    with pytest.raises(mw.LayoutError, match="taken"):
        register_backend("triton", Own())


@pytest.mark.parametrize(("fault", "message"), [(None, None), ("tile", "its dk differ"), ("error", "no compiler")])
def test_the_trial_catches_a_kernel_that_is_wrong_or_does_not_run(fault, message, monkeypatch):
    class Tried(Portable):
        def backward(self, block, upstream, gradients):
            if fault == "error":
                raise RuntimeError("no compiler")
            super().backward(block, upstream, gradients)
            if fault == "tile":
                gradients.k[:, :, 128:144] = 0

    monkeypatch.setattr(triton_backend, "Triton", Tried)
    trial, state = triton_backend.passes_trial.__wrapped__, torch.get_rng_state()
    if fault is None:
        with torch.inference_mode(), FlopCounterMode(display=False) as watcher:
            assert trial(CPU, torch.bfloat16, 16, 8)
        assert not watcher.get_total_flops()
    else:
        with pytest.warns(UserWarning, match=message):
            assert not trial(CPU, torch.bfloat16, 16, 8)
    assert torch.equal(state, torch.get_rng_state())


class CudaStandIn:
    """Computes what torch's four CUDA operators specify, and holds each call to their schemas and meta kernels."""

    def __init__(self, patch, kernel):
        self.kernel, self.calls = kernel, Counter()
        for name, compute in [(f"{kernel}_attention", self.forward), (f"{kernel}_attention_backward", self.backward)]:
            patch.setattr(torch_compat, name, self.checked(getattr(torch_compat, name).default, compute))
        for name in ("flash", "cudnn"):
            patch.setattr(torch.backends.cuda, f"can_use_{name}_attention", lambda _, name=name: name == kernel)
        patch.setattr(FusedOnCuda, "refusal", lambda *_: None)
        patch.setitem(registry._backends, "cuda", FusedOnCuda())

    def checked(self, operator, compute):
        def call(*args, scale):
            named = dict(zip((x.name for x in torch_compat.arguments(operator)), args, strict=False))
            meta = operator(*(x.to("meta") if torch.is_tensor(x) else x for x in args), scale=scale)
            wide = [named[name] for name in ("query", "key", "value", "out", "grad_out") if name in named]
            assert len({x.shape[3] for x in wide}) == 1 and wide[0].shape[3] % 8 == 0 and not named["dropout_p"]
            assert all(x.stride(3) == 1 and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:3])) for x in wide)
            assert self.kernel == "flash" or all(x.stride() == wide[0].stride() for x in wide[3:])
            self.calls[compute.__name__, named["is_causal"]] += 1
            found = compute(scale, **named)
            assert [x.shape for x in found] == [x.shape for x in meta[: len(found)]]
            return found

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


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_cuda_kernels_take_the_full_and_causal_tiles(kernel, ranks, monkeypatch):
    stand_in = CudaStandIn(monkeypatch, kernel)
    problem = sized(400, 430, batch=1, heads=4, dim=12, v_dim=16, causal=True, with_lse=True)
    assert_close(on_ring(problem, ranks, backend="cuda", strategy="ring"), problem.expected())
    assert len(stand_in.calls) == 4


def test_cuda_kernels_get_aligned_copies_of_unaligned_inputs(monkeypatch):
    stand_in, problem = CudaStandIn(monkeypatch, "flash"), sized(9, causal=True)
    found = problem.solve(place=lambda _, x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2], backend="cuda")
    assert_close(found, problem.expected())
    assert stand_in.calls == {("forward", True): 1, ("backward", True): 1}


def test_tiles_that_torch_turns_down_go_to_the_portable_kernel(monkeypatch):
    stand_in, problem = CudaStandIn(monkeypatch, "flash"), sized(9, causal=True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: False)
    assert_close(problem.solve(backend="cuda"), problem.expected())
    assert not stand_in.calls


@settings(max_examples=settings.default.max_examples // 4)
@given(st.data(), st.integers(1, 200), st.integers(1, 200), st.sampled_from(["flash", "cudnn"]))
def test_cuda_kernels_under_any_mask(data, q_len, k_len, kernel):
    problem = sized(q_len, k_len, heads=2, kv_heads=1, **data.draw(masks(2, q_len, k_len)))
    with pytest.MonkeyPatch.context() as patch:
        CudaStandIn(patch, kernel)
        assert_close(problem.solve(backend="cuda"), problem.expected())
