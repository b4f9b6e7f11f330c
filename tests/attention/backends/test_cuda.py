"""torch's CUDA operators, and which blocks "auto" gives to them, through mocks."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.attention import flash_attn_func, flash_attn_varlen_func, register_backend
from meshwright.attention.backends import fastest, registry
from meshwright.attention.backends.backend import Backend
from meshwright.attention.backends.portable import Portable
from meshwright.attention.masks import device_mask
from meshwright.base import torch_compat
from tests.attention.backends.cuda_mocks import MockGpu
from tests.attention.backends.triton_cases import assert_solved
from tests.attention.problems import on_ring, sized, split_as
from tests.attention.strategies import masks

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def small(tokens, keys=None, **options):
    return sized(tokens, keys, **{"batch": 1, "heads": 2, "kv_heads": 1} | options)


@contextmanager
def deterministic_mode(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_fused_gives_the_full_and_causal_tiles_to_the_kernel_that_is_on(kernel, ranks, monkeypatch):
    gpu, problem = MockGpu(monkeypatch), sized(400, 430, batch=1, heads=4, dim=12, v_dim=16, causal=True, with_lse=True)
    with sdpa_kernel(KERNELS[kernel]):
        assert_close(on_ring(problem, ranks, backend="fused", strategy="ring"), problem.expected())
    assert gpu.used("forward") == gpu.used("backward") == {kernel}


def test_fused_takes_flash_first_and_the_portable_kernel_last(monkeypatch):
    gpu, problem = MockGpu(monkeypatch), small(128, causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(problem.solve(backend="fused"), problem.expected())
    assert not gpu.calls
    assert_close(problem.solve(backend="fused"), problem.expected())
    assert gpu.calls == {("flash", "forward"): 1, ("flash", "backward"): 1}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("padding", [(1, 2), (8, 0)])
def test_the_operators_get_aligned_copies_of_unaligned_inputs(kernel, padding, monkeypatch):
    gpu, problem = MockGpu(monkeypatch, kernel), small(128, causal=True)
    found = problem.solve(place=lambda _, x: torch.nn.functional.pad(x, padding).narrow(3, padding[0], 8))
    assert_close(found, problem.expected())
    assert gpu.calls == {(kernel, "forward"): 1, (kernel, "backward"): 1}


@settings(max_examples=settings.default.max_examples // 2)
@given(st.data(), st.integers(1, 200), st.integers(1, 200), st.sampled_from(["fused", "auto"]), st.booleans())
def test_any_mask(data, q_len, k_len, backend, triton):
    problem = small(q_len, k_len, batch=2, **data.draw(masks(2, q_len, k_len)))
    with pytest.MonkeyPatch.context() as patch, sdpa_kernel(data.draw(st.sampled_from([*KERNELS.values()]))):
        MockGpu(patch, triton=triton)
        assert_close(problem.solve(backend=backend), problem.expected())


@pytest.mark.parametrize(
    ("problem", "forward", "backward"),
    [
        pytest.param(small(256), ["cudnn"], ["cudnn"], id="full"),
        pytest.param(small(256, causal=True, dim=12, v_dim=20), ["cudnn"], ["cudnn"], id="causal"),
        pytest.param(small(128, 384, causal=True), ["cudnn"] * 2, ["cudnn"] * 2, id="after a cache"),
        pytest.param(small(256, 128, causal=True), ["cudnn"], ["cudnn"], id="queries without keys"),
        pytest.param(small(128, learnable_sink=torch.ones(2).double()), ["cudnn"], ["cudnn"], id="sink"),
        pytest.param(small(128, qv=torch.ones(1, 128, 2, 8).double()), ["cudnn"], ["cudnn"], id="qv"),
        pytest.param(small(250, causal=True), ["flash"], ["flash"], id="odd length"),
        pytest.param(small(1, 128, causal=True), ["flash"], ["flash"], id="decoding"),
        pytest.param(small(128, dim=136), ["flash"], ["flash"], id="too wide for cuDNN"),
        pytest.param(small(256, with_lse=True), ["cudnn"], ["triton"], id="gradient of the lse"),
        pytest.param(small(512, window_size=(100, 0)), ["triton"], ["triton"], id="window"),
        pytest.param(small(384, cu_seqlens=[0, 128, 256, 384]), ["triton"], ["triton"], id="short documents"),
        pytest.param(small(128, key_padding_mask=torch.arange(128)[None] != 5), ["triton"], ["triton"], id="holes"),
        pytest.param(small(128, softcap=2.0), ["triton"], ["triton"], id="softcap"),
    ],
)
def test_the_calls_that_auto_makes_for_a_block(problem, forward, backward, monkeypatch):
    gpu = MockGpu(monkeypatch)
    assert_close(problem.solve(), problem.expected())
    assert [*gpu.calls.elements()] == [(x, "forward") for x in forward] + [(x, "backward") for x in backward]


def test_many_tiles_go_to_the_operators_once_they_are_large(monkeypatch):
    gpu, problem = MockGpu(monkeypatch), small(384, cu_seqlens=[0, 128, 256, 384])
    monkeypatch.setattr(fastest, "_LARGE", 2 * 128 * 128)
    assert_close(problem.solve(), problem.expected())
    assert gpu.calls == {("cudnn", "forward"): 3, ("cudnn", "backward"): 3}


@pytest.mark.parametrize(("ranks", "tokens", "blocks"), [(4, 1024, 16), (2, 2048, 8)])
def test_each_block_of_a_zigzag_ring_is_one_call_of_cudnn(ranks, tokens, blocks, monkeypatch):
    gpu, problem = MockGpu(monkeypatch), small(tokens, heads=1, causal=True)
    assert_close(on_ring(problem, ranks, strategy="ring"), problem.expected())
    assert gpu.used("forward") == gpu.used("backward") == {"cudnn"}
    assert gpu.calls["cudnn", "forward"] == gpu.calls["cudnn", "backward"] <= blocks


def test_the_blocks_of_one_ring_go_to_different_kernels(monkeypatch):
    gpu, problem = MockGpu(monkeypatch, trials=True), small(512, window_size=(300, 0), dtype=torch.bfloat16)
    assert_solved(on_ring(problem, 4, "cp", strategy="ring"), problem)
    assert gpu.used("forward") == gpu.used("backward") >= {"cudnn", "triton"}


def test_a_call_of_one_tile_merges_nothing_and_may_be_written_to(monkeypatch):
    MockGpu(monkeypatch)
    monkeypatch.delattr(Backend, "merge")
    out = mw.ring_attention(*(x.requires_grad_() for x in small(128).arguments.values()), causal=True)
    out.sum().backward()
    assert out.mul_(2).is_contiguous()


@pytest.mark.parametrize(
    ("prefers", "allowed", "expected"),
    [
        ("flash", [*KERNELS.values()], "flash"),
        ("cudnn", [*KERNELS.values()], "cudnn"),
        ("cudnn", KERNELS["flash"], "flash"),
        ("flash", KERNELS["cudnn"], "cudnn"),
        ("cudnn", SDPBackend.MATH, "triton"),
    ],
)
def test_sdpa_kernel_around_forward_also_holds_for_backward(prefers, allowed, expected, monkeypatch):
    def attention(**arguments):
        with sdpa_kernel(allowed):
            return mw.ring_attention(**arguments)

    gpu, problem = MockGpu(monkeypatch, prefers), small(128, causal=True)
    assert_close(problem.solve(attention), problem.expected())
    assert gpu.used("forward") == gpu.used("backward") == {expected}


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("when", ["argument", "varlen", "forward", "backward", "warn only", "checkpoint"])
def test_a_deterministic_backward_has_no_atomics(when, triton, monkeypatch):
    gpu, problem = MockGpu(monkeypatch, triton=triton), small(128)
    q, k, v = inputs = [x.requires_grad_() for x in problem.arguments.values()]
    edges, warn = torch.tensor([0, 128]), when == "warn only"
    with deterministic_mode(warn_only=warn) if when == "forward" or warn else nullcontext():
        if when == "varlen":
            out = flash_attn_varlen_func(q[0], k[0], v[0], edges, edges, 128, 128, deterministic=True)[None]
        elif when == "checkpoint":
            out = checkpoint(flash_attn_func, q, k, v, deterministic=True, use_reentrant=False)
        else:
            out = flash_attn_func(q, k, v, deterministic=when == "argument")
    with deterministic_mode() if when == "backward" else nullcontext():
        found = torch.autograd.grad(out, inputs, problem.seeds[0].double())
    assert_close(found, [problem.expected()[name] for name in "qkv"])
    assert gpu.used("forward") == {"flash" if when == "forward" else "cudnn"}
    assert gpu.used("backward") == ({"triton"} if triton else set())


def test_without_triton_the_operators_still_take_their_tiles(monkeypatch):
    gpu, problem = MockGpu(monkeypatch, triton=False), small(512, window_size=(300, 0))
    assert_close(problem.solve(), problem.expected())
    assert gpu.used("forward") == gpu.used("backward") == {"flash"}


def test_an_operator_that_fails_its_trial_gives_way_to_the_next(monkeypatch):
    gpu, problem = MockGpu(monkeypatch, trials=True), small(128, causal=True, dtype=torch.float16)
    right = torch_compat.cudnn_attention_backward
    monkeypatch.setattr(torch_compat, "cudnn_attention_backward", lambda *a, **k: [2 * x for x in right(*a, **k)])
    with pytest.warns(UserWarning, match="cuDNN kernel failed its trial .* dq and dk and dv differ"):
        problem.solve()
    gpu.calls.clear()
    assert_solved(problem.solve(), problem)
    assert gpu.calls == {("flash", "forward"): 1, ("flash", "backward"): 1}


def test_a_registered_back_end_comes_before_the_operators(monkeypatch):
    class Own(Portable):
        def refusal(self, request):
            return "it is only causal" if request.options != {"causal"} else None

    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    gpu, arguments = MockGpu(monkeypatch), small(128).arguments
    register_backend("own", Own())
    flash_attn_func(**arguments, causal=True, deterministic=True)
    assert not gpu.calls
    flash_attn_func(**arguments)
    assert gpu.calls == {("cudnn", "forward"): 1}


def on_a_process(problem):
    with pytest.MonkeyPatch.context() as patch:
        gpu = MockGpu(patch)
        patch.setattr(device_mask, "HOST_DEVICES", ())
        found = problem.solve(place=split_as(mw.Layout(mw.Mesh({"cp": 4}), "_, cp")), strategy="ring")
    return found, gpu.used("backward")


@pytest.mark.parametrize(
    ("options", "kernel"), [({}, "cudnn"), ({"key_padding_mask": torch.arange(512)[None] > 200}, "triton")]
)
def test_a_ring_of_real_processes(options, kernel, four_processes):
    problem = small(512, causal=True, alignment="top-left", **options)
    found, kernels = zip(*four_processes(on_a_process, problem), strict=True)
    assert_close(found, (problem.expected(),) * 4)
    assert kernels == ({kernel},) * 4
