"""Small models of repeated blocks, and their gradients under `fully_shard` against one process."""

import operator
from contextlib import nullcontext
from math import prod

import torch
from torch import nn

import meshwright as mw
from tests.parallel.training import gradients

PAIR = mw.Mesh({"fsdp": 2})


class Stack(nn.Module):
    def __init__(self, *blocks, call=operator.call):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(blocks), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.ReLU(inplace=True), nn.Linear(7, 4))


class Ordered(Stack):
    def __init__(self, *orders):
        super().__init__(mlp(), mlp(), mlp())
        self.orders = list(orders)

    def forward(self, x):
        self.orders.append(self.orders.pop(0))
        for number in self.orders[-1]:
            x = self.blocks[number](x)
        return x


def compare(model, sizes=None, wrap=mw.fully_shard, around=nullcontext):
    """Two micro-batches per rank, against the mean of all ranks' losses on one process. The second is prefetched."""
    sizes = sizes or {"fsdp": 2}
    batches = torch.randn(prod(sizes.values()), 2, 2, 3, 4)
    batches[:, :, 0, 0, 0] = torch.arange(len(batches)).view(-1, 1)

    def accumulate(model, batches, share, around):
        with around(model):
            for x in batches:
                (model(x.clone().requires_grad_()).square().mean() * share).backward()
        return gradients(model)

    def program(model):
        return accumulate(wrap(model, mw.Mesh(sizes)), batches[mw.rank()], 1, around)

    found = mw.simulate(program, len(batches), model)
    expected = accumulate(model, batches.flatten(0, 1), 1 / len(batches), nullcontext)
    torch.testing.assert_close(found, [expected] * len(batches))
    return expected
