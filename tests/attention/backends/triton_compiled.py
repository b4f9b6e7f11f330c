"""The default tilings, compiled for each target. `test_triton.py` runs this file in a process of its own."""

from itertools import product

import pytest
import torch

from tests.attention.backends.triton_reports import launches, report
from tests.profiles import LONG

SHARED_MEMORY = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_90": 227 * 1024,
    "sm_100": 227 * 1024,
    "gfx942": 64 * 1024,
}
"""The most that a program may ask for."""

NATIVE = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
KERNELS = ["attend", "query_gradient", "key_gradients"]
only_long = pytest.mark.skipif(not LONG, reason="make test-long")


def assert_runnable(found, target):
    assert found.shared <= SHARED_MEMORY[target]
    assert found.tensor_memory <= 512
    assert found.matrix_instructions
    assert not found.atomics


def slice_or_all(quick, *axes):
    return list(product(*axes)) if LONG else quick


@pytest.mark.parametrize(
    ("target", "dim", "kernel"),
    slice_or_all(
        [
            ("sm_90", 128, "attend"),
            ("sm_90", 128, "key_gradients"),
            ("sm_80", 64, "query_gradient"),
            ("sm_100", 64, "attend"),
        ],
        NATIVE,
        [64, 128],
        KERNELS,
    ),
)
def test_the_common_calls(target, dim, kernel):
    found = report(launches(torch.bfloat16, dim)[kernel], target)
    assert_runnable(found, target)
    assert NATIVE[target] in found.matrix_instructions
    assert found.pipelined or target == "gfx942"
    assert not found.spilled or target != "sm_90"


@pytest.mark.parametrize(
    ("target", "dtype", "dim", "variant"),
    [
        (target, *call)
        for target in NATIVE
        for call in [
            (torch.bfloat16, 256, "causal"),
            *product([torch.float16, torch.float32], [64, 128, 256], ["all"]),
            (torch.float16, 24, "masks"),
            (torch.bfloat16, 128, "unread"),
        ]
    ],
)
@only_long
def test_every_other_default(target, dtype, dim, variant):
    for launch in launches(dtype, dim, variant).values():
        assert_runnable(report(launch, target), target)


def test_every_score_option_compiles():
    assert_runnable(report(launches(torch.float16, 64, "all")["bias_gradient"], "gfx942"), "gfx942")


@only_long
def test_sizes_of_1_which_triton_turns_into_constants():
    for launch in launches(torch.float16, 1, "ones").values():
        assert_runnable(report(launch, "sm_90"), "sm_90")


@only_long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_last_resort_fits_a_gpu_with_little_shared_memory(dtype):
    for launch in launches(dtype, 256, "all").values():
        assert_runnable(report(launch, "sm_86", launch.tilings("sm_86")[-1]), "sm_86")
