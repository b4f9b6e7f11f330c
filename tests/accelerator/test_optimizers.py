"""Muon keeps its work on the accelerator, and never makes the host wait."""

import torch

import meshwright as mw
from tests.accelerator.device import DEVICE, watch
from tests.layouts import on


def muon_steps(device):
    def placed(x):
        return mw.distribute(x.to(device), on({"x": 2, "y": 2}, "x")) if device else x.clone()

    values, grads = torch.randn(2, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    weights = [torch.nn.Parameter(placed(x)) for x in values]
    for x, grad in zip(weights, grads, strict=True):
        x.grad = placed(grad)
    optimizer = torch.optim.Muon(weights, lr=0.1)
    optimizer.step()
    with watch() as log:
        optimizer.step()
    return [(x.full() if device else x).detach().cpu() for x in weights], len(log.waits)


def on_all_ranks():
    return mw.simulate(muon_steps, 4, DEVICE)


def test_muon(on_device):
    torch.testing.assert_close(on_device(on_all_ranks), [(muon_steps(None)[0], 0)] * 4)
