"""What users do where there is no rule: find out, forbid it, register one, or map a function over the shards."""

import inspect

import pytest
import torch
from torch.nn import functional as F

import meshwright as mw
from tests.layouts import bytes_moved, numbered, on

GRID = {"x": 2, "y": 2}
ROWS, COLUMNS, WHOLE, SUMMED = (on(GRID, text) for text in ("x", "_, x", "_", "| sum(x)"))


def traced():
    x = mw.distribute(numbered((4, 6)), ROWS).requires_grad_()
    before = mw.counters()
    with mw.trace() as trace:
        for _ in range(2):
            y, line = x @ x.T, inspect.currentframe().f_lineno
        y.softmax(0).reshard(COLUMNS).sum().backward()
        mw.from_local(torch.ones(1), ROWS)
    received = (mw.counters() - before).bytes_received
    x.full()
    first = trace.events[0]
    assert (first.operator, first.source, first.bytes_received) == ("aten.mm.default", f"{__file__}:{line}", 96)
    assert (first.shape, first.src, first.dst) == ((6, 4), COLUMNS, WHOLE)
    assert sum(event.bytes_received for event in trace.events) == received
    names = {event.operator for event in trace.events}
    assert {"aten._softmax.default", "reshard", "from_local"} <= names
    assert any(name.endswith("in SoftmaxBackward0") for name in names)
    rows = [row.split() for row in str(trace).splitlines()]
    assert rows[2] == ["aten.mm.default", f"test_extending.py:{line}", "(6,", "4)", "_,", "x", "_,", "_", "2", "192"]
    return rows[-1][-1] == f"{received:,}"


def test_a_trace_has_every_communication_with_its_operator_and_line(four_processes):
    assert all(mw.simulate(traced, 4) + four_processes(traced))


def test_traces_errors_and_warnings_name_what_the_user_called_and_where():
    """A mean is decomposed into a sum, and it is the sum that communicates."""

    def program():
        x = mw.distribute(numbered((4, 6)), ROWS)
        with mw.trace() as trace:
            _, line = x.mean(), inspect.currentframe().f_lineno
        assert [(e.operator, e.source) for e in trace.events] == [("aten.mean.default", f"{__file__}:{line}")]
        with mw.strict(communication=True), pytest.raises(mw.UnsupportedError, match=r"^aten\.mean\.default would"):
            x.mean()
        return x.median(), inspect.currentframe().f_lineno

    with pytest.warns(mw.FallbackWarning) as warned:
        [(_, line), *_] = mw.simulate(program, 4)
    assert [(warning.filename, warning.lineno) for warning in warned] == [(__file__, line)]


def test_strict_mode_refuses_fallbacks_on_every_rank_and_every_time():
    def program():
        x = mw.distribute(numbered((4, 6)), ROWS)
        with pytest.warns(mw.FallbackWarning) if mw.rank() == 0 else torch.no_grad():
            x.median()
        with mw.strict():
            assert x.reshard(WHOLE).median().item() == 11
            assert (x @ x.T).shape == (4, 4)
            with pytest.raises(mw.UnsupportedError, match=r"aten\.median\.default has no rule.*Strict"):
                x.median()
        return x.median().item()

    assert mw.simulate(program, 4) == [11] * 4


def test_the_strictest_mode_allows_only_the_reshards_that_are_asked_for():
    def program():
        x = mw.distribute(numbered((4, 6)), ROWS).requires_grad_()
        q = x.view(1, 4, 1, 6)
        with mw.strict(communication=True):
            y = (x * 2).sum(0).reshard(WHOLE)
            y.full().sum().backward()
            for attempt in (x.sum, x.norm, lambda: x @ x.T, lambda: x.var(0), lambda: torch.zeros(4, 6).copy_(x)):
                with pytest.raises(mw.UnsupportedError, match="forbids implicit communication"):
                    attempt()
            with pytest.raises(mw.UnsupportedError, match="attention would reshard"):
                mw.ring_attention(q, q, q.reshard(on(GRID, "_, _, _, x")))
        return x.grad.full().unique().tolist()

    assert mw.simulate(program, 4) == [[2]] * 4


@torch.library.custom_op("tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return x @ weight * scale


project.register_fake(lambda x, weight, scale: x @ weight)


def test_a_registered_rule_replaces_the_fallback():
    x, weight = numbered((2, 3, 4)), numbered((4, 5))

    def program():
        inputs = mw.distribute(x, on(GRID, "_, y, x")), mw.distribute(weight, ROWS)
        out, received = bytes_moved(lambda: project(*inputs, 2.0))
        assert torch.equal(out.full(), x @ weight * 2)
        return str(out.layout), received > 0

    with pytest.warns(mw.FallbackWarning, match="tests.project"):
        assert mw.simulate(program, 4) == [("_", True)] * 4
    for notation, message in [("m k, k n -> m n", "a tensor of 3 dims"), ("b k m, k n -> b m n", "does not fit")]:
        mw.register_rule(project, notation)
        with pytest.raises(mw.LayoutError, match=message):
            mw.simulate(program, 4)
    mw.register_rule(torch.ops.tests.project, "... k, k n -> ... n", linear_in=(0, 1))
    assert mw.simulate(program, 4) == [("_, y | sum(x)", False)] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.sin, "a -> a"), "use local_map"),
        ((project, "m k, k n"), 'needs one "->"'),
        ((project, "m k -> m"), "2 tensor parameters"),
        ((project, "m m, m n -> n"), "distinct names"),
        ((project, "m k, k n -> m z"), r"\['z'\] in a result"),
        ((project, "m k, k n -> m n", (2,)), "are 0 to 1"),
    ],
)
def test_a_bad_rule_is_named(arguments, message):
    with pytest.raises(mw.LayoutError, match=message):
        mw.register_rule(*arguments)


MAPS = [
    (lambda x, w: (x @ w).sin(), [ROWS, WHOLE], ROWS),
    (lambda x, w: (x @ w).sin(), [ROWS, on(GRID, "_, y")], on(GRID, "x, y")),
    (lambda x, w: x @ w, [on(GRID, "y, x"), ROWS], on(GRID, "y | sum(x)")),
    (lambda x, w: x @ w, [on(GRID, "| avg(x)"), on(GRID, "_, y")], on(GRID, "_, y | avg(x)")),
    (lambda x, w: (x @ w, w.exp()), [ROWS, WHOLE], [ROWS, WHOLE]),
    (lambda x, w: F.linear(x, w.T).cos(), [WHOLE, WHOLE], WHOLE),
]


def mapped(number):
    fn, in_layouts, out_layouts = MAPS[number]

    def run(fn, place):
        x, w = place(numbered((5, 3)) / 9).requires_grad_(), (numbered((3, 4)) / 9).requires_grad_()
        results = fn(x, w)
        sum(result.square().sum() for result in (results if type(results) is tuple else [results])).backward()
        return results, x.grad, w.grad

    found = run(mw.local_map(fn, in_layouts, out_layouts), lambda x: mw.distribute(x, on(GRID, "_, zigzag(y)")))
    assert type(found[2]) is torch.Tensor
    torch.testing.assert_close(found, run(fn, lambda x: x))


@pytest.mark.parametrize("number", range(len(MAPS)))
def test_local_map_gives_the_one_device_result_and_gradients(number, four_processes):
    mw.simulate(mapped, 4, number)
    four_processes(mapped, number)


def test_local_map_has_second_derivatives():
    def run(wrap, x):
        w = torch.tensor([2.0, 3], dtype=x.dtype, requires_grad=True)
        split, replicated = wrap(lambda x, w: (x * w**2, w**2))(x, w)
        [slope] = torch.autograd.grad(split.sin().sum() + (replicated**2).sum(), w, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    def program():
        return run(lambda fn: mw.local_map(fn, [ROWS, WHOLE], [ROWS, WHOLE]), mw.distribute(numbered((3, 2)), ROWS))

    torch.testing.assert_close(mw.simulate(program, 4), [run(lambda fn: fn, numbered((3, 2)))] * 4)


def test_local_map_refuses_hidden_weights_and_writes():
    def program():
        x = mw.ones((4,), ROWS)
        for weights in ([torch.ones(1, requires_grad=True)], {"x": x}, torch.nn.Linear(1, 1)):
            with pytest.raises(mw.LayoutError, match="Pass it alone"):
                mw.local_map(lambda x, _: x, [ROWS, None], ROWS)(x, weights)
        with pytest.raises(mw.UnsupportedError, match="writes to argument 0"):
            mw.local_map(torch.Tensor.sin_, WHOLE, WHOLE)(x)

    mw.simulate(program, 4)


def test_local_map_keeps_sizes_that_depend_on_the_values():
    def program():
        keep = mw.local_map(lambda x, least, *, step: (x[x >= least] + step, "done"), [ROWS, None], [ROWS, None])
        kept, word = keep(mw.distribute(numbered((8,)), ROWS), 3, step=1)
        return kept.tolist(), str(kept.layout), word

    assert mw.simulate(program, 4) == [([4, 5, 6, 7, 8], "x[1, 4]", "done")] * 4


@pytest.mark.parametrize(
    ("in_layouts", "out_layouts", "message"),
    [
        ([ROWS, ROWS], ROWS, "got 1 arguments, but in_layouts has 2"),
        ([None], ROWS, "argument 0 of sin is a DistTensor"),
        (ROWS, [ROWS, ROWS], "gave 1 results"),
        (ROWS, None, "result 0 of sin is Tensor"),
        (["x"], ROWS, "must be a Layout"),
        (ROWS, on({"z": 4}, "z"), "on one mesh"),
    ],
)
def test_a_bad_local_map_is_named(in_layouts, out_layouts, message):
    with pytest.raises(mw.LayoutError, match=message):
        mw.simulate(lambda: mw.local_map(torch.sin, in_layouts, out_layouts)(mw.ones((4,), ROWS)), 4)
