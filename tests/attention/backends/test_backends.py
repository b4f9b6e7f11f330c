"""The choice of a back end for a call."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from meshwright.attention import flash_attn_func, flash_attn_varlen_func, register_backend
from meshwright.attention.backends import fastest, registry
from meshwright.attention.backends.backend import Request
from meshwright.attention.backends.portable import Portable
from meshwright.attention.backends.triton import backend as triton_backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def request(device=GPU, dtype=torch.bfloat16, dim=64, options=()):
    return Request(device, dtype, dim, dim, frozenset(options))


@pytest.mark.parametrize("attention", [flash_attn_func, mw.ring_attention])
def test_torchs_own_compile_breaks_its_graph_at_attention_or_names_ours(attention):
    def layer(x):
        return attention(x * 2, x, x, causal=True).sin()

    x = torch.randn(1, 6, 2, 4, requires_grad=True)
    with pytest.raises(Exception, match=rf"(?s){attention.__name__}.*mw\.compile"):
        torch.compile(layer, backend="eager", fullgraph=True)(x)
    found, expected = (
        (y, *torch.autograd.grad(y.sum(), x)) for y in (torch.compile(layer, backend="eager")(x), layer(x))
    )
    torch.testing.assert_close(found, expected)


def chosen(asked):
    found = registry.backend_for("auto", asked)
    return next((name for name, backend in registry._backends.items() if backend is found), "by block")


@pytest.fixture
def gpu(monkeypatch):
    """An sm_90 GPU, as far as the choice of a back end can tell."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(triton_backend, "architecture", lambda _: "sm_90")
    monkeypatch.setattr(triton_backend, "_installed", lambda: True)
    monkeypatch.setattr(triton_backend, "passes_trial", lambda *_: True)
    monkeypatch.setattr(fastest, "in_torchs_order", lambda *_: [])


def test_what_auto_takes(gpu, monkeypatch):
    assert [chosen(request(CPU, options=x)) for x in ([], ["softcap"])] == ["fused", "portable"]
    assert chosen(request()) == chosen(request(options=["window_size"])) == "by block"
    assert chosen(request(dtype=torch.float32)) == chosen(request(options=["softcap", "dropout_p"])) == "triton"
    assert chosen(request(dim=257)) == chosen(request(dtype=torch.float64)) == "portable"
    assert chosen(request(torch.device("mps"))) == "portable"
    monkeypatch.setattr(triton_backend, "passes_trial", lambda *_: False)
    assert chosen(request(options=["softcap"])) == "portable"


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


def test_auto_asks_the_back_end_that_was_registered_last_first(sandbox):
    served = []

    class Own(Portable):
        def forward(self, *arguments):
            served.append(self)
            super().forward(*arguments)

    earlier, later = Own(), Own()
    register_backend("earlier", earlier)
    register_backend("later", later)
    mw.ring_attention(*torch.ones(3, 1, 4, 1, 4))
    assert served == [later]
