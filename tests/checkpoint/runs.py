"""A small training run with all kinds of state, and ways to look at it that use no checkpoint code."""

import copy
import random
import weakref

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import meshwright as mw
from tests.parallel.training import whole


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=6, norm=nn.LayerNorm):
        super().__init__()
        self.embedding = nn.Embedding(11, width)
        self.blocks = nn.Sequential(nn.Linear(width, 7), nn.Dropout(dropout), norm(7), nn.Linear(7, width))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, ids):
        return (self.head(self.blocks(self.embedding(ids))) * self.scale).sin().square().mean()


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once in tensors made here, leaving aside those that map a file."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta and not op._schema.returns[0].alias_info:
            if not (storage := result.untyped_storage()).filename and storage.resizable():
                self.alive.add(storage)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def start(sizes, wrapper=mw.parallelize, kind=torch.optim.AdamW, seed=0, **options):
    torch.manual_seed(seed)
    model = Net(**options).double()
    model = wrapper(model, mw.Mesh(sizes)) if sizes else model
    return model, kind(model.parameters(), lr=0.05)


def train(model, optimizer, steps=1, scheduler=None):
    """Batches come from all three generators, so a resumed run sees the same ones only if those were restored."""
    losses = []
    for _ in range(steps):
        loss = model((torch.randint(11, (5,)) + random.randrange(11) + int(np.random.randint(11))) % 11)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def snapshot(model, optimizer=None):
    found = {name: whole(x) for name, x in model.state_dict().items()}
    for name, parameter in model.named_parameters() if optimizer else ():
        for key, x in optimizer.state.get(parameter, {}).items():
            found[f"{name}:{key}"] = whole(x) if torch.is_tensor(x) else copy.copy(x)
    return found


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except mw.CheckpointError as error:
        return str(error)
    return "no error"


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module
