"""The operators that only a GPU has, and the kernel for random values, with simulated ranks that share one GPU."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.profiler import DeviceType, ProfilerActivity, profile

import meshwright as mw
from meshwright.tensor import random
from tests.accelerator.test_operators import GPU_OPERATORS, GRADIENTS, INDEXING, compare, draw_layouts, ints, unscale
from tests.layouts import on

pytestmark = pytest.mark.skipif("config.getoption('--mock-gpu')", reason="these have no mocks")
few = settings(max_examples=settings().max_examples // 8)


def test_the_random_kernel_runs_and_gives_the_cpus_values(device):
    from tests.tensor.random_kernel_cases import compare_with_cpu, draws

    assert random._tried_kernel(device)
    compare_with_cpu(draws(on({"x": 1}, "_"), "cpu"), device)


def test_dropout_launches_two_kernels(device):
    x = mw.ones((64, 1024), on({"x": 1}, "x"), device=device)
    F.dropout(x)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        F.dropout(x)
        torch.cuda.synchronize()
    assert sum(event.device_type == DeviceType.CUDA for event in profiler.events()) == 2


@pytest.mark.parametrize("name", [name for name in GPU_OPERATORS | INDEXING if "blocks" not in name])
@few
@given(data=st.data())
def test_an_operator_under_random_layouts(device, name, data):
    if "batch_norm" in name and ("miopen" in name) != bool(torch.version.hip):
        pytest.skip("the other vendor's")
    if name.startswith(("_scaled", "_grouped")) and torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("needs an H100 or later")
    compare(name, draw_layouts(data, name), device)


@few
@given(drawn=GRADIENTS, poisoned=st.none() | st.integers(0, 14))
def test_every_rank_learns_of_an_inf_in_any_shard(device, drawn, poisoned):
    unscale(drawn, poisoned, device)


@contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_split_vocabulary_and_dropout_do_not_wait(device):
    def program():
        weight = mw.randn((11, 8), on({"x": 2}, "zigzag(x)"), device=device, requires_grad=True)
        ids = ints(weight, 0, 10, 3, 5).long()
        logits = F.dropout(F.embedding(ids, weight, padding_idx=3) @ weight.T)
        F.cross_entropy(logits, ids).backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.0)

    mw.simulate(program, 2)
    with waits_are_errors():
        mw.simulate(program, 2)
