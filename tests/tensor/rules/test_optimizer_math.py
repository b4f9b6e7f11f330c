"""Elementwise arithmetic without autograd skips torch's dispatcher, and must still act as it does on one device."""

import pytest
import torch

import meshwright as mw
from tests.layouts import numbered, on


@pytest.mark.parametrize("first", ["x", "_, zigzag(x)", "_ | sum(x)"])
@pytest.mark.parametrize("second", ["x", "_, zigzag(x)"])
def test_values_and_views(first, second):
    def program():
        x, y = (mw.distribute(numbered((3, 5)) + i, on({"x": 2}, way)) for i, way in enumerate((first, second)))
        with torch.no_grad():
            view = x.t()
            x.mul_(0.5).lerp_(y, 0.25).addcdiv_(y, y.sqrt().add_(1), value=-2).sub_(y, alpha=3)
            return view.full(), x.addcmul(x, y.float()).full()

    x, y = numbered((3, 5)), numbered((3, 5)) + 1
    x.mul_(0.5).lerp_(y, 0.25).addcdiv_(y, y.sqrt().add_(1), value=-2).sub_(y, alpha=3)
    torch.testing.assert_close(mw.simulate(program, 2)[1], (x.t(), x.addcmul(x, y.float())))


def test_autograd_sees_the_write():
    def program():
        x = mw.ones(4, on({"x": 2}, "x"), requires_grad=True)
        loss = (x * x).sum()
        with torch.no_grad():
            x.add_(1)
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        mw.simulate(program, 2)


def test_a_view_that_was_taken_in_inference_mode_can_be_written_to():
    def program():
        x = mw.ones((2, 3), on({"x": 2}, "x"))
        with torch.inference_mode():
            row = x[1]
        with torch.no_grad():
            row.add_(1)
        return x.tolist()

    assert mw.simulate(program, 2) == [[[1] * 3, [2] * 3]] * 2
