"""Random operators and the factories: one global tensor whatever the layout, with the right distribution."""

import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.strategies import layouts, meshes
from meshwright.tensor import random
from tests.layouts import numbered, on
from tests.reshard.test_memory import Meter

ONE_RANK, ROWS = on({"x": 1}, "_"), on({"x": 2}, "x")
DRAWS = [
    lambda x: x.clone().uniform_(-2, 3),
    lambda x: x.clone().t().normal_(1, 2),
    lambda x: x.bfloat16().exponential_() + x.clone().cauchy_() + x.clone().log_normal_() * x.clone().geometric_(0.3),
    lambda x: x.long().random_() % 7 + torch.randint_like(x, 3, 9) + torch.rand_like(x) * torch.randn_like(x),
    lambda x: F.dropout(x, 0.3) + torch.native_dropout(x, 0.5, True)[0] + F.alpha_dropout(x, 0.2, True),
    lambda x: torch.bernoulli(x / 99) + torch.normal(x, x[0] + 1) + x.clone().bernoulli_(x[0] / 99),
    lambda x: torch.nn.init.trunc_normal_(x.clone()) + torch.nn.init.kaiming_uniform_(x.clone()),
    lambda x: torch.nn.init.orthogonal_(x.clone()) + torch.multinomial(x + 1, 1) + torch.poisson(x),
    lambda x: x.clone().normal_(generator=torch.Generator().manual_seed(5)),
    lambda x: torch.randn_like(x, dtype=torch.complex64),
]


def drawn(layout):
    torch.manual_seed(1)
    return [draw(mw.distribute(numbered((5, 7), torch.float32), layout)).full() for draw in DRAWS]


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@settings(max_examples=settings().max_examples // 10)
@given(meshes(6).flatmap(lambda mesh: layouts(mesh, (5, 7), ["sum"])))
def test_every_layout_gives_the_same_tensor(layout):
    for found in mw.simulate(drawn, layout.mesh.size, layout):
        torch.testing.assert_close(found, drawn(ONE_RANK), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_the_same_on_real_processes(four_processes):
    torch.testing.assert_close(
        four_processes(drawn, on({"x": 2, "y": 2}, "_, y")), [drawn(ONE_RANK)] * 4, rtol=0, atol=0
    )


@given(st.sampled_from([1, 4, 8]), st.sampled_from(["x", "_, x"]), st.sampled_from([(8, 8), (300, 301)]))
def test_the_factories_give_one_tensor_on_any_number_of_ranks(ranks, text, shape):
    def make(layout):
        torch.manual_seed(3)
        made = mw.randn(shape, layout), mw.rand(*shape, layout=layout), mw.randint(-3, 9, shape, layout)
        return [x.full() for x in made]

    torch.testing.assert_close(mw.simulate(make, ranks, on({"x": ranks}, text))[-1], make(ONE_RANK), rtol=0, atol=0)


def splitmix64(seed, index):
    z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@settings(max_examples=settings().max_examples // 2)
@given(meshes(4).flatmap(lambda mesh: layouts(mesh, (3, 4, 5))), st.integers(0, 59), st.sampled_from([-1, 0, 1]))
def test_values_are_splitmix64s_at_the_flat_index(layout, chosen, nudge):
    """The probability is one of the uniform values, or its neighbour, so the comparison must be exact."""
    assert [splitmix64(0, i) for i in (0, 1)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    key = int(torch.empty(1, dtype=torch.int64).random_(generator=torch.Generator().manual_seed(2)))
    uniform = [((splitmix64(key, i) ^ 2**63) // 2**12 + 0.5) / 2**52 for i in range(60)]
    p = math.nextafter(uniform[chosen], uniform[chosen] + nudge)

    def program():
        x = mw.empty((3, 4, 5), layout, dtype=torch.float64)
        draws = [lambda g: x.uniform_(generator=g), lambda g: x.bernoulli_(p, generator=g)]
        return [draw(torch.Generator().manual_seed(2)).full().flatten().tolist() for draw in draws]

    assert mw.simulate(program, layout.mesh.size)[-1] == [uniform, [value < p for value in uniform]]


@pytest.mark.skipif(not find_spec("triton"), reason="triton is for Linux only")
@pytest.mark.parametrize(("case", "interpret"), [("interpret", "1"), ("compile_for_gpus", "0")])
def test_the_triton_kernel(case, interpret):
    """Triton's interpreter and its compiler cannot share a process."""
    command = [sys.executable, "-m", "tests.tensor.random_kernel_cases", case]
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not find_spec("triton"), reason="triton is for Linux only")
@pytest.mark.parametrize("launch", [lambda out, *_: out.zero_(), lambda *_: 1 / 0])
def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch, launch):
    monkeypatch.setitem(sys.modules, "meshwright.tensor.random_kernel", SimpleNamespace(launch=launch))
    with pytest.warns(UserWarning, match="not by Triton"):
        assert random._tried_kernel.__wrapped__(torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("uniform_", (-2, 3)),
        ("normal_", (1, 2)),
        ("log_normal_", (0.5, 0.7)),
        ("exponential_", (3,)),
        ("cauchy_", (1, 2)),
        ("geometric_", (0.2,)),
        ("bernoulli_", (0.3,)),
        ("random_", (-5, 11)),
        ("random_", ()),
    ],
)
def test_each_distribution_is_torchs(name, parameters):
    count, empty = 200_000, mw.empty(400, 500, layout=ONE_RANK)
    first, second = (getattr(empty, name)(*parameters).full() for _ in range(2))
    ours, theirs = (x.flatten().sort().values for x in (first, getattr(torch.empty(count), name)(*parameters)))
    # Kolmogorov and Smirnov's distance, against its 99.9% point.
    distance = (torch.searchsorted(ours, theirs) - torch.searchsorted(theirs, theirs)).abs().max() / count
    assert distance < 1.95 * math.sqrt(2 / count)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        above = torch.stack([x.flatten() > first.median() for x in (first, other)]).double()
        assert above.corrcoef()[0, 1].abs() < 4 / math.sqrt(count)


def test_a_uniform_value_never_rounds_up_to_the_end():
    assert mw.rand((100_000,), ONE_RANK, dtype=torch.bfloat16).max().item() < 1


def test_a_rank_makes_only_its_own_region():
    def program():
        with Meter() as meter:
            x = mw.randn((4096, 4096), on({"x": 16}, "_, x"))
        return meter.peak / x.to_local().nbytes, mw.counters().bytes_sent

    assert all(peak < 2 and not sent for peak, sent in mw.simulate(program, 16))


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_a_rank_outside_the_mesh_stays_in_step():
    def program(layout):
        x = mw.ones((4, 4), layout)
        x.multinomial(1), x.bernoulli(), torch.normal(x, x), torch.rand(4, 4, out=x)
        return torch.rand(1).item()

    assert mw.simulate(program, 3, ROWS) == [program(ONE_RANK)] * 3


def test_replicas_agree_even_if_their_seeds_do_not():
    def program():
        torch.manual_seed(mw.rank())
        return mw.randn((4,), on({"x": 3}, "_")).to_local().tolist()

    assert mw.simulate(program, 3) == [mw.randn((4,), ONE_RANK).tolist()] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_replays_the_mask(reentrant):
    def program():
        x = mw.ones((6, 50), ROWS, requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
        y.sum().backward()
        assert 100 < y.count_nonzero().item() < 200
        assert torch.equal(x.grad.full(), 2 * y.full())

    mw.simulate(program, 2)


@pytest.mark.parametrize("text", ["x", "_, x", "| sum(x)", "| max(x)"])
def test_constant_factories(text):
    def program():
        layout = on({"x": 2}, text)
        made = mw.zeros(3, 4, layout=layout), mw.ones([3, 4], layout, requires_grad=True), mw.full((3, 4), 7, layout)
        assert all(x.layout == layout and x.is_leaf for x in made)
        return [x.full().detach() for x in made]

    torch.testing.assert_close(mw.simulate(program, 2)[1], [torch.zeros(3, 4), torch.ones(3, 4), torch.full((3, 4), 7)])


def test_bad_parameters_raise_as_in_torch():
    with pytest.raises(RuntimeError, match="std >= 0"):
        mw.empty((2,), ONE_RANK).normal_(0, -1)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        mw.full((2,), 2.0, ONE_RANK).bernoulli()
    with pytest.raises(mw.LayoutError, match="needs a shape and a layout"):
        mw.zeros(3, 4)
