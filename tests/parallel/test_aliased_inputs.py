"""A block's plain input is copied when it is split. Code that has two names for it must not notice."""

import copy

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.parallel.training import gradients, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*unsplit")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, other=None):
        if other is None:
            return x
        x += self.linear(x.clone())
        return x * other


class Model(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.blocks = call, nn.ModuleList([Block(), Block()])

    def forward(self, x, y):
        return self.blocks[0](x, 2) + self.call(self.blocks[1], y)


def step(model):
    values = torch.arange(24.0).view(3, 2, 4).double()
    out = model(values.cos(), values.sin())
    out.sum().backward()
    return whole(out), gradients(model)


def compare(call):
    model = Model(call).double()
    found = mw.simulate(lambda model: step(mw.parallelize(model, mw.Mesh({"fsdp": 2}))), 2, model)
    torch.testing.assert_close(found, [step(copy.deepcopy(model))] * 2)


def test_a_block_that_gets_one_tensor_twice_sees_its_own_write():
    compare(lambda block, y: block(y, y))


def test_a_block_that_returns_its_input_returns_no_copy():
    compare(lambda block, y: block(y).mul_(2) + y)


def test_a_write_that_another_argument_would_miss_is_refused():
    with pytest.raises(mw.UnsupportedError, match="shares memory"):
        compare(lambda block, y: block(y, y[:1]))
