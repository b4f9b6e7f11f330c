"""Steps of an optimizer on given gradients, with the parameters whole or in any layout."""

import torch
from torch import nn

import meshwright as mw
from tests.layouts import on
from tests.parallel.training import whole


def start(shapes, sizes=None, notations=None, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    if sizes:
        values = [mw.distribute(x, on(sizes, way)) for x, way in zip(values, notations, strict=True)]
    return nn.ParameterList(values)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(1 + step)
    for x in model:
        # Rows differ in size, so that a statistic or a scale in the wrong place shows.
        rows = 2.0 ** torch.randint(-1, 2, (*x.shape[:1], *[1] * (x.ndim - 1)), generator=generator.manual_seed(7))
        grad = (torch.randn(x.shape, generator=generator.manual_seed(1 + step)) * rows).to(x.dtype)
        x.grad = mw.distribute(grad, x.layout) if isinstance(x, mw.DistTensor) else grad


def stepped(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
    return [whole(x) for x in model]


def tensors_in(value):
    if isinstance(value, dict):
        return [x for item in value.values() for x in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def state_bytes(optimizer):
    local = (x.to_local() if isinstance(x, mw.DistTensor) else x for x in tensors_in(optimizer.state))
    return sum(x.untyped_storage().nbytes() for x in local if x.ndim)
