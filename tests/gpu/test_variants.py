"""Every variant of the named kernels, against the float64 reference. Compiling takes minutes, so this file is last."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention.backends.triton.backend import passes_trial
from tests.attention.backends.triton_cases import FLOAT32_ONLY, assert_solved, case, options
from tests.attention.problems import on_ring

TOKENS = 700


@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("name", ["full", "causal", "more keys", "more queries", "top-left", "documents", "value dim"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_torchs_own_kernels(kernel, name, ranks, device):
    problem = case(name, tokens=TOKENS, dtype=torch.bfloat16, device=device)
    with sdpa_kernel(kernel):
        found = on_ring(problem, ranks, backend="fused", strategy="ring")
    assert_solved(found, problem)


@pytest.mark.parametrize("name", options(TOKENS))
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_option(name, ranks, device):
    sizes = (
        {"dtype": torch.float32, "tokens": 70} if name in FLOAT32_ONLY else {"dtype": torch.bfloat16, "tokens": TOKENS}
    )
    problem = case(name, device=device, **sizes)
    assert_solved(on_ring(problem, ranks, backend="triton", strategy="ring"), problem)


@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (64, 64), (80, 80), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_head_dims_and_dtypes(dim, v_dim, dtype, device):
    tokens = 100 if dtype == torch.float32 else TOKENS
    problem = case("causal", tokens=tokens, dim=dim, v_dim=v_dim, dtype=dtype, device=device)
    assert_solved(problem.solve(backend="triton"), problem)
    assert passes_trial(device, dtype, dim, v_dim)


def test_backward_gives_the_same_bits_every_time(device):
    problem = case("causal", "bias of all heads", tokens=2048, heads=8, dim=64, dtype=torch.bfloat16, device=device)
    first = problem.solve(backend="triton")
    for _ in range(5):
        assert_close(problem.solve(backend="triton"), first, rtol=0, atol=0)


def test_autotuning(device, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_AUTOTUNE", "1")
    problem = case("causal", tokens=2048, dim=64, dtype=torch.bfloat16, device=device)
    assert_solved(problem.solve(backend="triton"), problem)


def test_a_sequence_of_more_than_2_to_the_31_elements(device):
    if device.type != "cuda" or torch.cuda.mem_get_info(device)[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    x = torch.randn(1, 2**19 + 256, 32, 128, dtype=torch.bfloat16, device=device)
    options, last = {"causal": True, "attention_chunk": 256, "backend": "triton"}, x[:, -256:].clone()
    assert torch.equal(mw.ring_attention(x, x, x, **options)[:, -256:], mw.ring_attention(last, last, last, **options))
