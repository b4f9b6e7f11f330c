"""Which kernel backend="auto" takes on this GPU, its values against the float64 reference, and that it never waits."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention import flash_attn_func
from meshwright.attention.backends.triton.backend import Triton
from meshwright.base import torch_compat
from tests.attention.backends.triton_cases import assert_solved, case
from tests.attention.problems import on_ring

pytestmark = [
    pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error:.*failed its trial"),
]

KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@pytest.fixture
def problem_of(device):
    """All have one dtype and head dim, so that Triton compiles few variants."""
    sizes = {"tokens": 768, "heads": 4, "kv_heads": 2, "dim": 128, "dtype": torch.bfloat16, "device": device}
    return lambda *names, **more: case(*names, **sizes | more)


@pytest.fixture
def kernels_of(device, monkeypatch):
    """Runs a function twice, so that trials are over. Gives its result, and the kernels of forward and of backward."""
    forward, backward = set(), set()

    def note(owner, name, kernel, seen):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: seen.add(kernel) or original(*args, **kwargs))

    for kernel in KERNELS:
        note(torch_compat, f"{kernel}_attention", kernel, forward)
        note(torch_compat, f"{kernel}_attention_backward", kernel, backward)
    note(Triton, "forward", "triton", forward)
    note(Triton, "backward", "triton", backward)

    def run(fn):
        fn()
        forward.clear()
        backward.clear()
        return fn(), forward, backward

    return run


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("mask", ["causal", "full"])
def test_full_and_causal_blocks_go_where_torch_would_send_them(mask, ranks, problem_of, kernels_of):
    problem = problem_of(mask, tokens=1536)
    q = problem.arguments["q"].transpose(1, 2)
    torchs = {x.value: name for name, x in KERNELS.items()}[torch_compat.attention_choice(q, q, q)]
    found, forward, backward = kernels_of(lambda: on_ring(problem, ranks, strategy="ring"))
    assert_solved(found, problem)
    assert forward == backward == {torchs}


@pytest.mark.parametrize("kernel", KERNELS)
def test_sdpa_kernel_chooses(kernel, problem_of, kernels_of):
    def attention(**arguments):
        with sdpa_kernel(KERNELS[kernel]):
            return mw.ring_attention(**arguments)

    problem = problem_of("causal", k_len=1024)
    found, forward, backward = kernels_of(lambda: problem.solve(attention))
    assert_solved(found, problem)
    assert forward == backward == {kernel}


def test_uneven_blocks_go_to_flash(problem_of, kernels_of):
    problem = problem_of("causal", tokens=701)
    found, forward, backward = kernels_of(lambda: on_ring(problem, 3, strategy="ring"))
    assert_solved(found, problem)
    assert forward == backward == {"flash"}


def test_a_window_goes_to_triton(problem_of, kernels_of):
    problem = problem_of("window")
    found, forward, backward = kernels_of(problem.solve)
    assert_solved(found, problem)
    assert forward == backward == {"triton"}


@contextmanager
def deterministic_mode():
    # Only a warning, since the reference's products would need a setting of cuBLAS. torch's kernels then use atomics.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("by_argument", [True, False])
def test_deterministic_gradients_have_the_same_bits(by_argument, problem_of, kernels_of):
    def solve():
        with nullcontext() if by_argument else deterministic_mode():
            return problem.solve(flash_attn_func, deterministic=by_argument)

    problem = problem_of("causal")
    found, forward, backward = kernels_of(solve)
    assert_solved(found, problem)
    assert forward < {*KERNELS} and backward == {"triton"}
    assert_close([solve() for _ in range(5)], [found] * 5, rtol=0, atol=0)


@contextmanager
def without_waits(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("option", ["cu_seqlens", "key_padding_mask"])
@pytest.mark.parametrize("home", ["device", "host"])
def test_a_new_mask_at_each_step_makes_no_wait(option, home, problem_of, device):
    def step(edge):
        masks = {
            "cu_seqlens": torch.tensor([0, 70, edge, 768]),
            "key_padding_mask": torch.arange(768).repeat(2, 1) < edge,
        }
        problem = problem_of("causal", alignment="top-left")
        problem.arguments[option] = masks[option].to(device if home == "device" else "cpu")
        return problem

    step(300).solve()
    problem = step(501)
    with without_waits(device):
        found = problem.solve()
    problem.arguments[option] = problem.arguments[option].to(device)
    assert_solved(found, problem)
