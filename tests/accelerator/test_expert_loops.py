"""A model's own loop over experts, on a device that refuses to mix with the CPU and logs the host's waits."""

import pytest
import torch

import meshwright as mw
from tests.accelerator.device import DEVICE, watch
from tests.parallel.expert_parallel import loops
from tests.parallel.training import gradients


def step(form, loop, sizes, device):
    model = loops.model_of(form, loop)[:1].float().to(device)
    x = torch.randn(3, 7, loops.WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    model = mw.parallelize(model, mw.Mesh(sizes)) if sizes else model
    model(x).sum().backward()  # The first step compares the ranks.
    model.zero_grad()
    with watch() as log:
        model(x).sin().sum().backward()
    waits = [wait.line.split(":")[0].rpartition("/")[2] for wait in log.waits if wait.in_library]
    return {name: grad.cpu() for name, grad in gradients(model).items()}, waits


def on_two_ranks(form, loop):
    return mw.simulate(step, 2, form, loop, {"ep": 2}, DEVICE)[0]


@pytest.mark.parametrize(
    ("form", "loop", "reads"),
    # `nonzero` waits on one device too. Here its count is then read for all ranks.
    [(loops.Listed, loops.by_one_hot, 2 * loops.EXPERTS), (loops.Stacked, loops.by_sorting, 5)],
)
def test_the_host_waits_only_to_read_the_routing(on_device, form, loop, reads):
    found, waits = on_device(on_two_ranks, form, loop)
    torch.testing.assert_close(found, step(form, loop, None, "cpu")[0], rtol=1e-4, atol=1e-5)
    assert len(waits) <= reads, waits
