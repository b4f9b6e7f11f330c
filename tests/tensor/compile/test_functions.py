"""`mw.compile` gives a function's eager results, gradients and messages, when it records and when it replays."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from tests.layouts import bytes_moved
from tests.parallel.training import whole

MESH = mw.Mesh({"a": 2, "b": 2})
WHOLE = {"backend": "aot_eager", "fullgraph": True}
LAYOUTS = [
    *(mw.Layout(MESH, text) for text in ("_, _", "a, b", "b, _", "_, a*b", "zigzag(a), b", "a, _ | sum(b)")),
    mw.Layout(mw.Mesh({"c": 4}, [3, 1, 0, 2]), "_, c"),
]


def outcomes(function, inputs):
    """Three calls with new values: their results and gradients, and the bytes that each moved."""
    torch.manual_seed(0)
    found = []
    for number in range(3):
        args = [((x + number).sin() if on is None else mw.distribute((x + number).sin(), on)) for x, on in inputs]
        args = [x.requires_grad_() for x in args]
        before, out = mw.counters(), function(*args)
        out.square().sum().backward()
        moved = mw.counters() - before
        found.append((whole(out), [whole(x.grad) for x in args], str(out.layout), moved))
    return found


def compare(function, *inputs, ranks=4, **options):
    eager, compiled = (
        mw.simulate(outcomes, ranks, f, inputs) for f in (function, mw.compile(function, **WHOLE | options))
    )
    for ours, theirs in zip(compiled, eager, strict=True):
        torch.testing.assert_close([x[:2] for x in ours], [x[:2] for x in theirs])
        assert [x[2:] for x in ours] == [x[2:] for x in theirs]


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape)


STEPS = [
    lambda x, y, to: x * y + 1,
    lambda x, y, to: (x @ y.t()).tanh() @ y,
    lambda x, y, to: x.softmax(0),
    lambda x, y, to: x - x.mean(1, keepdim=True),
    lambda x, y, to: F.layer_norm(x, x.shape[1:]),
    lambda x, y, to: F.dropout(x, 0.3),
    lambda x, y, to: torch.cat([x[1:], y[:1]]),
    lambda x, y, to: x.t().reshape(x.shape).clone().mul_(y),
    lambda x, y, to: x.reshard(to).cos().reshard(LAYOUTS[1]),
    lambda x, y, to: x.full() * y,
    lambda x, y, to: x[None].transpose(0, 2)[:, :, 0].t() * y[:1].expand_as(y).t().t(),
]
same_mesh = st.sampled_from(LAYOUTS[:-1])


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@settings(max_examples=settings().max_examples // 8, phases=[Phase.generate])  # Each example compiles.
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from(LAYOUTS)), min_size=2, max_size=4),
    st.tuples(st.integers(2, 6), st.integers(1, 5)),
    same_mesh,
    same_mesh,
)
def test_random_programs(program, shape, first, second):
    def function(x, y):
        for step, layout in program:
            x = step(x, y, layout)
        return x

    torch.compiler.reset()
    compare(function, (numbers(*shape), first), (numbers(*shape) / 3, second))


def test_layouts_that_are_made_inside_and_a_plain_argument():
    def function(x, weight):
        rows = mw.distribute(weight, mw.Layout(MESH, [mw.Shard(0), mw.Replicate()]))
        return (x * rows).local_reshape((2, 2, 3), mw.Layout(MESH, "a, _, _")).exp()

    compare(function, (numbers(4, 3), mw.Layout(MESH, "a, _")), (numbers(4, 3), None))


def test_views_of_views_and_writes_through_them():
    def function(x, plain):
        y = x.t().t() * plain[1:].t()[None][0].t()
        y.t()[:1].t().mul_(2)
        z = torch.view_as_complex(torch.stack([y, y.cos()], 2)).conj()
        return z.t()[None].imag[0].t() + y[:, 1:].t()[:1].t() + plain[:4].t().reshape(4, 3)

    compare(function, (numbers(4, 3), mw.Layout(MESH, "a, _")), (numbers(5, 3), None))


def test_ring_attention_with_a_mask_that_changes():
    def attend(q, mask):
        return mw.ring_attention(q * 2, q.cos(), q, key_padding_mask=mask, alignment="top-left", causal=True) + 1

    def program(attend):
        q, found = mw.distribute(numbers(2, 9, 2, 4).sin(), mw.Layout(MESH, "_, zigzag(a), b")).requires_grad_(), []
        for kept in (9, 5, 7):
            out, moved = bytes_moved(lambda kept=kept: attend(q, torch.arange(9).expand(2, 9) < kept))
            found.append((whole(out), whole(torch.autograd.grad(out.square().sum(), q)[0]), moved))
        return found

    torch.testing.assert_close(mw.simulate(program, 4, mw.compile(attend, **WHOLE)), mw.simulate(program, 4, attend))


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_a_replay_runs_no_dispatch_and_strict_still_applies():
    function = mw.compile(lambda x: torch.linalg.matrix_exp(x.sin() / 2), **WHOLE)

    def program():
        x = mw.distribute(numbers(4, 4), LAYOUTS[2])
        first = function(x)
        with mw.strict(), pytest.raises(mw.UnsupportedError, match="matrix_exp"):
            function(x)
        with torch.profiler.profile() if not mw.rank() else nullcontext() as profile:
            second = function(x)
        return first.to_local(), second.to_local(), profile and [event.name for event in profile.events()]

    first, second, names = mw.simulate(program, 4)[0]
    assert torch.equal(first, second) and names.count("aten::sin") == 1


def test_arguments_and_gradients_that_are_views_at_changing_offsets():
    def program(function):
        found, data = [], numbers(16, 2).sin()
        x = mw.distribute(numbers(2, 4).cos(), LAYOUTS[1]).requires_grad_()
        for start in (4, 0, 8, 12):
            out = function(x.t(), data[start : start + 4], mw.Layout(MESH, "_, a"))
            tangent = mw.distribute(data, LAYOUTS[0])[start : start + 4]
            found.append((whole(out), whole(torch.autograd.grad(out, x, tangent)[0])))
        return found

    def function(x, plain, layout):
        return (x * plain).reshard(layout).reshard(LAYOUTS[0])

    before = counters["stats"]["unique_graphs"]
    torch.testing.assert_close(
        mw.simulate(program, 4, mw.compile(function, **WHOLE)), mw.simulate(program, 4, function)
    )
    assert counters["stats"]["unique_graphs"] <= before + 2


def test_a_backward_under_autocast_leaves_later_ones_in_float32():
    def program(function):
        x, found = mw.distribute(numbers(4, 4).sin().float(), LAYOUTS[2]).requires_grad_(), []
        for casts in (True, False):
            loss = function(x).sum()
            with torch.autocast("cpu", enabled=casts):
                found.append(whole(torch.autograd.grad(loss, x)[0]))
        return found

    def function(x):
        return x @ x.cos()

    torch.testing.assert_close(
        mw.simulate(program, 4, mw.compile(function, **WHOLE)), mw.simulate(program, 4, function)
    )


def test_a_checkpoint_of_a_function_that_saves_its_result_and_then_communicates():
    def function(x):
        return (h := x.tanh()), (h * 2).reshard(LAYOUTS[2])

    def program(function):
        x = mw.distribute(numbers(4, 2).sin(), LAYOUTS[1]).requires_grad_()
        for _ in range(2):
            sum(y.sum() for y in checkpoint(function, x, use_reentrant=False)).backward()
        return whole(x.grad)

    torch.testing.assert_close(
        mw.simulate(program, 4, mw.compile(function, **WHOLE)), mw.simulate(program, 4, function)
    )


def writing(x):
    return x.mul_(2) + 1


def assigning(x):
    x.data = x * 2
    return x + 1


KINDS = int, mw.DistTensor


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (writing, "writes to one of its arguments"),
        (lambda x: x.data.mul_(2) + 1, "through `.data`"),
        (assigning, "through `.data`"),
        (lambda x: x.reshard(LAYOUTS[1]).mul_(2) + 1, "a reshard that may not copy"),
        (lambda x: x.t(), "returns a view"),
        (lambda x: x * (2 if isinstance(x, KINDS) else 3), "whether a tensor is a DistTensor"),
        (lambda x: x * (2 if isinstance(x * 1, mw.DistTensor) else 3), "whether a tensor is a DistTensor"),
        (lambda x: x * (2 if hasattr(x + 1, "full") else 3), "`full`"),
        (lambda x: x.reshard(mw.Layout((x + 1).layout.mesh, "b")) * 2, "`layout`"),
        (lambda x: x * x.sum().item(), "reads a tensor.s values"),
    ],
)
def test_what_a_graph_cannot_do_runs_eagerly(function, cause):
    def program(function):
        x = mw.distribute(numbers(4, 2), LAYOUTS[1])
        function(x).add_(1)
        return whole(function(x)), whole(x)

    with pytest.warns(match=f"runs eagerly.*test_functions.py.*{cause}"):
        found = mw.simulate(program, 4, mw.compile(function, backend="aot_eager"))
    torch.testing.assert_close(found, mw.simulate(program, 4, function))


def test_a_write_between_forward_and_backward_raises_as_it_does_eagerly():
    function = mw.compile(lambda x: x.sin().exp(), **WHOLE)

    def program():
        for place in (0, 1, 0, 1):
            x = mw.distribute(numbers(4, 2), LAYOUTS[1]).requires_grad_() * 1
            loss = (out := function(x)).sum()
            (x, out)[place].detach().zero_()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    mw.simulate(program, 4)


def test_batch_norm_updates_running_statistics_that_are_dist_tensors():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True)

    def program(function):
        x = mw.distribute(numbers(4, 2).sin(), LAYOUTS[1]).requires_grad_()
        statistics = [mw.distribute(numbers(2), mw.Layout(MESH, text)) for text in ("b", "_")]
        for _ in range(2):
            function(x, *statistics).exp().sum().backward()
        return list(map(whole, [x.grad, *statistics]))

    torch.testing.assert_close(
        mw.simulate(program, 4, mw.compile(function, **WHOLE)), mw.simulate(program, 4, function)
    )


@pytest.mark.parametrize(
    "switch",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: torch.compiler.set_stance("aot_eager_then_compile"),
        lambda: torch.compiler.set_stance(force_backend="eager"),
        lambda: FlopCounterMode(display=False),
    ],
)
def test_with_torchs_compiler_switched_off_a_function_runs_eagerly_and_compiles_later(switch):
    def attend(q):
        return mw.ring_attention(q * 2, q.cos(), q, causal=True) + 1

    def program():
        q = mw.distribute(numbers(1, 5, 2, 4).sin(), mw.Layout(mw.Mesh({"a": 1}), "_, a"))
        before, expected = counters["stats"]["unique_graphs"], whole(attend(q))
        with switch():
            torch.testing.assert_close(whole(compiled(q)), expected)
        assert counters["stats"]["unique_graphs"] == before
        torch.testing.assert_close(whole(compiled(q)), expected)
        assert counters["stats"]["unique_graphs"] == before + 1

    torch.compiler.reset()
    compiled = mw.compile(attend, **WHOLE)
    mw.simulate(program, 1)


def test_a_module_is_refused():
    with pytest.raises(TypeError, match="compile=True"):
        mw.compile(torch.nn.ReLU())
