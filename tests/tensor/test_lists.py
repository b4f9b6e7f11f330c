"""An operator on a list of tensors does work in proportion to its length, forward and backward. Calls are counted."""

import sys

import pytest
import torch

import meshwright as mw
from tests.layouts import numbered, on


def clip(tensors):
    for x in tensors:
        x.grad = x.detach().clone()
    norm = torch.nn.utils.clip_grad_norm_(tensors, 1.0)
    return [norm * x for x in tensors]


PROGRAMS = {
    "stack": lambda xs: torch.stack(xs).unbind(),
    "cat": lambda xs: torch.cat(xs).split(4),
    "cat of unlike pieces": lambda xs: torch.cat(torch.cat(xs).split(2), 1).chunk(len(xs), 1),
    "foreach": lambda xs: torch._foreach_mul(xs, xs[::-1]),
    "clip": clip,
}


def gradients(program, tensors):
    results = program(tensors)
    return torch.autograd.grad(results, tensors, [x.detach() for x in results])


def calls(program, length):
    wholes = [(numbered((4, 2)) + i).requires_grad_() for i in range(length)]

    def counted(wholes):
        layouts = [on({"x": 2}, text) for text in ("x", "_, x", "zigzag(x)")]
        tensors = [mw.distribute(x.detach(), layouts[i % 3]).requires_grad_() for i, x in enumerate(wholes)]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        found = gradients(program, tensors)
        sys.setprofile(None)
        return len(events), torch.stack(found).full()

    results = mw.simulate(counted, 2, wholes)
    torch.testing.assert_close(results[0][1], torch.stack(gradients(program, wholes)))
    return sum(count for count, _ in results)


@pytest.mark.parametrize("name", PROGRAMS)
def test_five_times_the_tensors_take_five_times_the_calls(name):
    calls(PROGRAMS[name], 12)  # This makes the plans, whose number does not grow.
    assert calls(PROGRAMS[name], 120) < 6.5 * calls(PROGRAMS[name], 24)


@pytest.mark.parametrize("second", ["x", "_, x", "_ | sum(x)"])
@pytest.mark.parametrize("shape", [(3, 1), (1, 5), (1, 1)])
def test_foreach_broadcasts_on_shards(shape, second):
    def program():
        x, y = mw.distribute(numbered((2, 3, 5)), on({"x": 4}, "_, x")), numbered(shape) + 1
        torch._foreach_div_([x, x], [mw.distribute(y, on({"x": 4}, second)), y])
        return x.full()

    torch.testing.assert_close(mw.simulate(program, 4), [numbered((2, 3, 5)) / (numbered(shape) + 1) ** 2] * 4)
