"""Operators on the accelerator, under random layouts, against plain torch. tests/gpu runs `GPU_OPERATORS` too."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import meshwright as mw
from meshwright.comm.host_copy import to_device
from meshwright.strategies import meshes
from meshwright.tensor import random
from tests.accelerator.device import DEVICE, watch
from tests.layouts import bytes_moved, layouts, numbered, on
from tests.tensor.rules import test_operators as cpu_tests
from tests.tensor.test_random import ONE_RANK

HALF, BRAIN, SINGLE, EIGHT = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def ints(like, *values):
    return to_device(torch.tensor(values, dtype=torch.int32), like.device)


def batch_norm(op, training, x, weight, bias, mean, variance):
    mean, variance = mean.detach().clone(), variance.detach().abs() + 1
    return op(x, weight, bias, mean, variance, training, 0.25, 1e-3)[0], mean, variance


def scaled_mm(a, b, scale_a, scale_b, bias=None):
    return torch._scaled_mm(a.to(EIGHT), b.to(EIGHT).t(), scale_a, scale_b, bias, out_dtype=BRAIN)


def grouped_mm(a, b, *offsets):
    return torch._grouped_mm(a, b, ints(a, *offsets) if offsets else None)


def of(dtype, *shapes):
    return [(shape, dtype) for shape in shapes]


CHANNELS = of(SINGLE, (4, 3, 2, 2), *[(3,)] * 4)

GPU_OPERATORS = {
    "mm.dtype": (partial(torch.mm, out_dtype=SINGLE), of(HALF, (5, 3), (3, 4)), False),
    "bmm.dtype": (partial(torch.bmm, out_dtype=SINGLE), of(BRAIN, (2, 5, 3), (2, 3, 4)), False),
    "addmm.dtype": (
        partial(torch.addmm, out_dtype=SINGLE, beta=2, alpha=3),
        of(SINGLE, (5, 4)) + of(HALF, (5, 3), (3, 4)),
        False,
    ),
    "baddbmm.dtype": (partial(torch.baddbmm, out_dtype=SINGLE), of(HALF, (2, 5, 4), (2, 5, 3), (2, 3, 4)), False),
    "cudnn_batch_norm": (partial(batch_norm, torch.cudnn_batch_norm, True), CHANNELS, True),
    "cudnn_batch_norm in eval": (partial(batch_norm, torch.cudnn_batch_norm, False), CHANNELS, True),
    "miopen_batch_norm": (partial(batch_norm, torch.miopen_batch_norm, True), CHANNELS, True),
    "_scaled_mm": (scaled_mm, of(SINGLE, (5, 16), (32, 16), (), ()), False),
    "_scaled_mm by rows": (scaled_mm, of(SINGLE, (5, 16), (16, 16), (5, 1), (1, 16)), False),
    "_scaled_mm with a bias": (scaled_mm, of(SINGLE, (5, 16), (16, 16), (), ()) + of(BRAIN, (16,)), False),
    "_scaled_mm by blocks": (scaled_mm, of(SINGLE, (4, 32), (16, 32), (4, 2), (2, 1)), False),
    "_grouped_mm of rows": (lambda a, b: grouped_mm(a, b, 3, 3, 7), of(BRAIN, (7, 8), (3, 8, 8)), True),
    "_grouped_mm of float32": (lambda a, b: grouped_mm(a, b.mT, 2, 7), of(SINGLE, (7, 4), (2, 8, 4)), True),
    "_grouped_mm of inner dims": (lambda a, b: grouped_mm(a, b, 8, 16), of(BRAIN, (8, 16), (16, 8)), True),
    "_grouped_mm of columns": (lambda a, b: grouped_mm(a, b, 8, 16), of(BRAIN, (2, 8, 8), (8, 16)), True),
    "_grouped_mm of batches": (grouped_mm, of(BRAIN, (3, 5, 8), (3, 8, 8)), True),
}
"""The function, its inputs' shapes and dtypes, and whether torch can differentiate it."""

INDEXING = {
    "embedding": (lambda w: F.embedding(ints(w, 0, 4, 1, 1), w, padding_idx=-4), of(SINGLE, (5, 3)), True),
    "cross_entropy": (lambda a: F.cross_entropy(a, ints(a, 2, -100, 0, 6).long()), of(SINGLE, (4, 7)), True),
    "gather": (lambda a: a.gather(0, ints(a, 6, 0).long()[None]), of(SINGLE, (7, 2)), True),
    "index_select": (lambda a: a.index_select(1, ints(a, 6, 0, 6)), of(SINGLE, (2, 7)), True),
    "statistics": (lambda a: a.argmax(0) + a.min(0).indices + a.var(0) + a.softmax(0), of(SINGLE, (7, 5)), True),
    "norms": (lambda a, b: torch.nn.utils.get_total_norm([a, b], foreach=True), of(SINGLE, (7, 5), (3,)), False),
}


def draw_layouts(data, name):
    """The layout of each input, or None for a plain tensor."""
    mesh, (_, inputs, _) = data.draw(meshes(4, shuffled=True)), (GPU_OPERATORS | INDEXING)[name]
    first, *others = (layouts(mesh, shape, ["sum"]) for shape, _ in inputs)
    return [data.draw(first), *(data.draw(other | st.none()) for other in others)]


def compare(name, drawn, device):
    """Returns the waits. The inputs are small integers, so that no order of adding them rounds, even in bfloat16."""
    fn, inputs, differentiable = (GPU_OPERATORS | INDEXING)[name]
    generator = torch.Generator().manual_seed(0)
    wholes = [torch.randint(-1, 2, shape, generator=generator).to(dtype) + (not shape) * 2 for shape, dtype in inputs]

    def results(tensors):
        with watch() as log:
            found = fn(*(x.requires_grad_(differentiable) for x in tensors))
            found = list(found) if isinstance(found, tuple) else [found]
            if differentiable:
                weights = torch.arange(found[0].numel(), device=device).view(found[0].shape) % 3 - 1
                found += torch.autograd.grad((found[0] * weights).sum(), tensors[:3])
        return [(x.full() if isinstance(x, mw.DistTensor) else x).detach().cpu() for x in found], log.waits

    def program():
        if mw.rank() not in drawn[0].layout.mesh:
            return []
        found, waits = results(
            [(d.tensor(x) if d else x.clone()).to(device) for d, x in zip(drawn, wholes, strict=True)]
        )
        assert_close(found, expected)
        return waits

    expected, _ = results([x.to(device, copy=True) for x in wholes])
    return [wait for waits in mw.simulate(program, 4) for wait in waits]


@pytest.mark.parametrize("name", GPU_OPERATORS | INDEXING)
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data())
def test_an_operator_neither_gathers_nor_waits(on_device, name, data):
    assert on_device(compare, name, draw_layouts(data, name), DEVICE) == []


def waits_of_rules(notation):
    """For each operator of the CPU's tests, but the two that keep a tensor on the CPU."""
    found, ids, targets = {}, cpu_tests.IDS.to(DEVICE), cpu_tests.TARGETS.to(DEVICE)

    def program(fn, shapes):
        inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in shapes]
        if notation:
            inputs = [mw.distribute(x, on({"x": 2}, notation if x.ndim > 1 else "zigzag(x)")) for x in inputs]
        with watch() as log:
            fn(*(x.requires_grad_() for x in inputs)).sum().backward()
        return len(log.waits)

    with mock.patch.multiple(cpu_tests, IDS=ids, TARGETS=targets):
        for name, (fn, *shapes) in cpu_tests.WITH_RULES.items():
            if name not in ("weighted_loss", "split_at_indices"):
                found[name] = max(mw.simulate(program, 2, fn, shapes))
    return found


@pytest.mark.parametrize("notation", ["zigzag(x)", pytest.param("_, zigzag(x)", marks=pytest.mark.slow)])
def test_no_rule_waits_more_than_plain_torch(on_device, notation):
    plain, split = on_device(waits_of_rules, None), on_device(waits_of_rules, notation)
    assert [name for name in plain if split[name] > plain[name]] == []


def bytes_to_compute(name, notations):
    fn, inputs, _ = GPU_OPERATORS[name]
    tensors = [
        mw.ones(shape, on({"x": 3}, notation), dtype=dtype, device=DEVICE)
        for (shape, dtype), notation in zip(inputs, notations, strict=True)
    ]
    out, received = bytes_moved(lambda: fn(*tensors))
    return str(out.layout), received


@pytest.mark.parametrize(
    ("name", "notations", "result"),
    [
        ("mm.dtype", ["_, x", "x"], "_ | sum(x)"),
        ("addmm.dtype", ["_", "_, x", "x"], "_ | sum(x)"),
        ("_scaled_mm", ["_, x", "_, x", "", ""], "_ | sum(x)"),
        ("_scaled_mm by rows", ["_", "x", "_", "_, x"], "_, x"),
        ("_grouped_mm of rows", ["zigzag(x)", "_"], "zigzag(x)"),
        ("_grouped_mm of rows", ["_", "_, _, x"], "_, x"),
        ("_grouped_mm of inner dims", ["_, x", "x"], "_ | sum(x)"),
        ("_grouped_mm of batches", ["x", "x"], "x"),
    ],
)
def test_a_product_of_shards_that_fit_sends_nothing(on_device, name, notations, result):
    assert on_device(mw.simulate, bytes_to_compute, 3, name, notations) == [(result, 0)] * 3


def unscale(drawn, poisoned, device):
    """Gradients on two meshes, and a plain one. Only the ranks that hold the poisoned element can see it."""
    wholes = [numbered(shape, SINGLE) for shape in [(5, 3), (4,), (2,)]]
    if poisoned is not None:
        wholes[0].view(-1)[poisoned] = torch.inf

    def results(grads):
        found_inf = torch.zeros((), device=device)
        with watch() as log:
            torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, found_inf + 0.25)
        assert log.waits == []
        return found_inf.item(), [x.tolist() for x in grads]

    def program():
        other = mw.Layout(mw.Mesh({"other": drawn.layout.mesh.size}), "other")
        grads = [drawn.tensor(wholes[0].nan_to_num(posinf=0)).to(device), mw.distribute(wholes[1].to(device), other)]
        grads[0].copy_(mw.distribute(wholes[0].to(device), drawn.layout))
        return results([*grads, wholes[2].to(device, copy=True)])

    assert mw.simulate(program, drawn.layout.mesh.size) == [results([x.to(device) for x in wholes])] * len(drawn.ranks)


GRADIENTS = meshes(4).flatmap(lambda mesh: layouts(mesh, (5, 3), ["sum", "avg"]))


@settings(max_examples=settings().max_examples // 2)
@given(drawn=GRADIENTS, poisoned=st.none() | st.integers(0, 14))
def test_every_rank_learns_of_an_inf_in_any_shard(on_device, drawn, poisoned):
    on_device(unscale, drawn, poisoned, DEVICE)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: F.embedding(ints(x, 4), x), "index out of range"),
        (lambda x: F.embedding(ints(x, -1), x), "index out of range"),
        (lambda x: F.cross_entropy(x.t(), ints(x, 0, 4).long()), "index out of range"),
        (lambda x: x.index_select(0, ints(x, 4)), "index out of range"),
        (lambda x: x.bernoulli(), "between 0 and 1"),
        (lambda x: torch.normal(x, -x), "std >= 0"),
    ],
)
def test_a_bad_value_still_fails_on_the_device(on_device, call, error):
    """This device's kernels raise at once, where a GPU's would assert."""
    with pytest.raises((IndexError, RuntimeError), match=error):
        on_device(mw.simulate, lambda: call(mw.full((4, 2), 2.0, on({"x": 2}, "x"), device=DEVICE)), 2)


def launches_to_clip(count):
    parameters = [mw.ones((3, 2), on({"x": 2}, "x"), device=DEVICE, requires_grad=True) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    with watch() as log:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    return log.launches


def test_clipping_launches_as_many_kernels_for_any_number_of_parameters(on_device):
    assert on_device(mw.simulate, launches_to_clip, 2, 4) == on_device(mw.simulate, launches_to_clip, 2, 40)


# Random values

DRAWS = [
    lambda x: x.clone().uniform_(-2, 3) + x.clone().t().normal_(1, 2).t() + torch.randint_like(x, 3, 9),
    lambda x: F.dropout(x, 0.3) + F.dropout(x.t(), 0.5).t() + F.alpha_dropout(x, 0.2, True),
    lambda x: torch.bernoulli(x / 99) + torch.normal(x, x[0] + 1),
]


def draws(layout, device):
    torch.manual_seed(1)
    x = mw.distribute(numbered((5, 7), SINGLE).to(device), layout)
    with watch() as log:
        found = [draw(x) for draw in DRAWS]
    return [each.full().cpu() for each in found], log.waits


@pytest.mark.parametrize("notation", ["zigzag(x), y", "_, striped(x)"])
def test_random_values_are_the_cpus_and_need_no_wait(on_device, notation):
    for found, waits in on_device(mw.simulate, draws, 4, on({"x": 2, "y": 2}, notation), DEVICE):
        assert_close(found, draws(ONE_RANK, "cpu")[0])
        assert waits == []


def launches(draw, notation, with_triton):
    """Triton cannot run on this device, so what stands in for its kernel only counts."""
    kernel = mock.Mock() if with_triton else None

    def program():
        x = mw.ones((4, 8, 6), on({"x": 2}, notation), device=DEVICE)
        with watch() as log:
            draw(x)
        return log.launches.total()

    with mock.patch.object(random, "_kernel_for", lambda shard: kernel):
        return mw.simulate(program, 2)[0] + (kernel.call_count // 2 if kernel else 0)


@pytest.mark.parametrize(
    ("draw", "notation", "with_triton", "without"),
    [
        (F.dropout, "x", 2, 16),
        (F.dropout, "_, _, x", 2, 18),
        (F.dropout, "_, zigzag(x)", 3, 20),
        (torch.Tensor.normal_, "x", 9, 21),
    ],
)
def test_random_operators_launch_few_kernels(on_device, draw, notation, with_triton, without):
    assert [on_device(launches, draw, notation, triton) for triton in (True, False)] == [with_triton, without]
