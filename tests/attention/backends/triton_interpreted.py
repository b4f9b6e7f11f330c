"""The real kernels under Triton's interpreter. `test_triton.py` runs this file in a process of its own."""

import dataclasses
import sys
import traceback
from collections import Counter

import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources

import meshwright as mw
from meshwright.attention import flash_attn_varlen_func
from meshwright.attention.backends.triton import backend, forward, tuning
from meshwright.attention.backends.triton.launch import KernelLaunch
from meshwright.attention.backends.triton.tilings import TileConfig
from meshwright.attention.masks import device_mask
from tests.attention.backends.triton_cases import FLOAT32_ONLY, assert_solved, case, options
from tests.attention.problems import on_ring, sized, split_as
from tests.attention.strategies import problems
from tests.profiles import LONG

only_long = pytest.mark.skipif(not LONG, reason="make test-long")

TOGETHER = [
    ("sink tokens", "documents", "softcap", "alibi", "bias of all heads", "dropout", "learnable sink", "qv", "descale"),
    ("chunks", "padding", "bool bias", "value dim", "scale"),
]


@pytest.fixture(scope="module", autouse=True)
def _faster_interpreter():
    """It patches the language anew at each call of a helper, and checks for overflows that it then does not report."""
    patch_language, seen = interpreter._patch_lang, set()

    def once_a_launch(function):
        if sys._getframe(1).f_locals["self"].__class__ is interpreter.GridExecutor:
            seen.clear()
        if function.__module__ not in seen:
            seen.add(function.__module__)
            return patch_language(function)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """Triton 3.6 converts an array of one element to a loop bound in a way that numpy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once_a_launch)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture
def started(monkeypatch):
    """Each launch's kernel and tiling."""
    found, start = [], KernelLaunch.start

    def watched(self, target, tiling):
        found.append((self.kernel, tiling))
        return start(self, target, tiling)

    monkeypatch.setattr(KernelLaunch, "start", watched)
    return found


@pytest.mark.parametrize("names", TOGETHER)
@pytest.mark.parametrize("ranks", [1, 3])
def test_options_together(names, ranks):
    problem = case(*names, tokens=40 if ranks == 1 else 24)
    assert_solved(on_ring(problem, ranks, "cp", backend="triton", strategy="ring"), problem)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_inductors_code_launches_the_kernels(ranks, started, monkeypatch):
    def attention(q, k, v, causal, return_lse):
        return mw.ring_attention(q * 2, k, v, causal=causal, softmax_scale=0.125, backend="triton", strategy="ring")

    def program():
        place = split_as(mw.Layout(mw.Mesh({"cp": ranks}), "_, zigzag(cp)"))
        return [problem.solve(compiled, place) for _ in range(3)]

    problem, compiled = case("causal", tokens=16, batch=1), mw.compile(attention, fullgraph=True)
    on_ring(problem, ranks, attention=attention)
    eager = Counter(kernel for kernel, _ in started)
    started.clear()
    callers, start = [], KernelLaunch.start

    def watched(*args):
        callers.append(any("torch/_inductor" in frame.filename for frame in traceback.extract_stack()))
        return start(*args)

    monkeypatch.setattr(KernelLaunch, "start", watched)
    for found in mw.simulate(program, ranks)[0]:
        assert_solved(found, problem)
    assert eager.keys() == {"attend", "query_gradient", "key_gradients"}
    assert Counter(kernel for kernel, _ in started) == eager + eager + eager
    # The first step is recorded, and the others run Inductor's code.
    assert sum(callers) == 2 * eager.total()


def test_interior_tiles_and_strided_inputs_in_float16():
    problem = case("causal", tokens=260, batch=1, dtype=torch.float16)

    def strided(name, x):
        return x.mT.contiguous().mT if name == "k" else torch.cat([x, x + torch.nan], 3)[..., :16]

    assert_solved(problem.solve(place=strided, backend="triton"), problem)


def test_interior_tiles_with_a_huge_bias_of_all_queries_and_dropout():
    problem = case("huge bias", "dropout", batch=1, heads=1)
    assert_solved(problem.solve(backend="triton"), problem)


@only_long
@pytest.mark.parametrize("name", options(70))
@pytest.mark.parametrize("ranks", [1, 3])
def test_each_option(name, ranks):
    problem = case(name, tokens=70 if ranks == 1 else 45)
    assert_solved(on_ring(problem, ranks, backend="triton", strategy="ring"), problem)


@only_long
@pytest.mark.parametrize("name", [name for name in options(70) if name not in FLOAT32_ONLY])
def test_each_option_in_float16(name):
    problem = case(name, dtype=torch.float16)
    assert_solved(problem.solve(backend="triton"), problem)


@only_long
@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (64, 64), (80, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_head_dims(dim, v_dim, dtype):
    problem = case("causal", tokens=140 if dtype == torch.float16 else 40, batch=1, dim=dim, v_dim=v_dim, dtype=dtype)
    assert_solved(problem.solve(backend="triton"), problem)


@only_long
@settings(max_examples=40)
@given(problems(50, torch.float32), st.sampled_from([1, 1, 1, 3]))
def test_random_problems(problem, ranks):
    assert_solved(on_ring(problem, ranks, "cp", backend="triton", strategy="ring"), problem)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=only_long)])
def test_padding_and_documents_that_the_host_has_not_read(ranks, monkeypatch):
    monkeypatch.setattr(device_mask, "HOST_DEVICES", ())
    masks = {"cu_seqlens": torch.tensor([[0, 0, 68], [0, 3, 70]]), "causal": True, "alignment": "top-left"}
    problem = case("padding", heads=1, with_lse=True, **masks)
    assert_solved(on_ring(problem, ranks, "cp", backend="triton", strategy="ring"), problem)


def test_a_packed_batch_is_one_launch(started):
    q, k, v = (x[0].requires_grad_() for x in case(tokens=30, heads=1).arguments.values())
    edges = torch.tensor([0, 3, 3, 17, 30])
    flash_attn_varlen_func(q, k, v, edges, edges, 14, 14, causal=True, backend="triton").sum().backward()
    assert [kernel for kernel, _ in started] == ["attend", "query_gradient", "key_gradients"]


def test_the_kernel_computes_only_the_tiles_that_a_window_leaves_and_masks_only_their_edge(monkeypatch):
    masked, scores_of = [], forward.scores_of

    def counted(block, at, products, with_mask, flipped):
        masked.append(bool(with_mask))
        return scores_of(block, at, products, with_mask, flipped)

    monkeypatch.setattr(forward, "scores_of", counted)
    mw.ring_attention(**case(tokens=256, batch=1, heads=1).arguments, window_size=(64, 0), backend="triton")
    # 8 rows of tiles of 32: the diagonal, a full tile left of it in 7 rows, and the window's edge in 6.
    assert (masked.count(False), masked.count(True)) == (7, 8 + 6)


def test_offsets_beyond_32_bits(tmp_path):
    """The memory is a sparse file, of which only the rows in use are ever touched."""
    problem, step = case("causal", tokens=40, batch=1, heads=1, dtype=torch.float16), 2**26 + 2**22
    memory = torch.from_file(str(tmp_path / "rows"), True, 40 * step, dtype=torch.float16)

    def far_apart(name, x):
        return memory.as_strided(x.shape, (0, step, 0, 1), 16 * "qkv".index(name)).copy_(x)

    assert_solved(problem.solve(place=far_apart, backend="triton"), problem)
    (tmp_path / "rows").unlink()


def test_a_mask_first_met_in_inference_mode_still_trains():
    problem = case("window", tokens=22, batch=1, heads=1)
    with torch.inference_mode():
        mw.ring_attention(**problem.arguments, backend="triton")
    assert_solved(problem.solve(backend="triton"), problem)


def test_a_tiling_that_does_not_fit_gives_way_to_a_smaller_one(started, monkeypatch):
    problem, start, most = case("causal", tokens=22, batch=1, heads=1), KernelLaunch.start, 16

    def on_a_small_gpu(self, target, tiling):
        if tiling.height > most:
            raise OutOfResources(2, 1, "shared memory")
        return start(self, target, tiling)

    monkeypatch.setattr(KernelLaunch, "start", on_a_small_gpu)
    assert_solved(problem.solve(backend="triton"), problem)
    assert [tiling.height for _, tiling in started] == [16] * 3
    most = 0
    with pytest.raises(mw.UnsupportedError, match="No tiling"):
        problem.solve(backend="triton")


def test_autotuning_keeps_the_fastest_tiling_and_its_trials_leave_no_trace(started, monkeypatch):
    problem, best, timed = case("causal", tokens=16, batch=1, heads=1), TileConfig(32, 16, 4, 2), []

    def clock(run, **_):
        timed.append(run.args[1])
        if run.args[1] != best:
            return 2.0
        run()
        return 1.0

    monkeypatch.setattr(triton.testing, "do_bench", clock)
    monkeypatch.setattr(tuning, "_WORTH_TUNING", 0)
    monkeypatch.setattr(tuning, "_fastest", {})
    monkeypatch.setenv("MESHWRIGHT_AUTOTUNE", "1")
    for count in (6, 3):
        started.clear()
        assert_solved(problem.solve(backend="triton"), problem)
        assert [tiling for _, tiling in started] == [best] * count
    assert timed.count(best) == 3 < len(timed)


@only_long
def test_the_kernels_pass_the_trial_that_auto_sets_them():
    assert backend.passes_trial(torch.device("cpu"), torch.float16, 64, 64)


def test_the_interpreter_is_never_chosen_and_refuses_bfloat16(started):
    mw.ring_attention(**sized(4, dtype=torch.float32).arguments, softcap=1.0)
    assert not started
    with pytest.raises(mw.UnsupportedError, match="wrongly in bfloat16"):
        mw.ring_attention(**sized(4, dtype=torch.bfloat16).arguments, backend="triton")
