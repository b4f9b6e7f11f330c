"""Offloading on real streams, with simulated ranks that share one GPU. Nothing is read until the last step ends."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.demo.model import ByteTransformer
from tests.parallel.training import whole

BOTH = ("parameters", "activations")


def train(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(4):
        for part in ids.chunk(2):
            model(part, part)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(x).cpu() for name, x in model.named_parameters()}


@pytest.mark.parametrize(("wrap", "axis"), [(mw.parallelize, "tp"), (mw.fully_shard, "fsdp")])
def test_offloaded_steps_equal_one_devices(wrap, axis, device):
    model = ByteTransformer(128, width=128, layers=4, heads=4).to(device)
    ids = torch.randint(256, (4, 128), device=device)

    def program(model):
        weights = train(wrap(model, mw.Mesh({axis: 2}), offload=BOTH), ids)
        assert all(x.is_cpu and x.to_local().is_pinned() == (device.type == "cuda") for x in model.parameters())
        return weights

    found = mw.simulate(program, 2, model)
    assert_close(found, [train(model, ids)] * 2, rtol=1e-3, atol=1e-4)


def test_offloading_lowers_the_peak(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU's allocator")
    ids, peaks = torch.randint(256, (16, 512), device=device), []
    for offload in (BOTH, None):
        start = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model = mw.fully_shard(ByteTransformer(512, width=256, layers=16, heads=4), mw.Mesh({"dp": 1}), offload=offload)
        train(model.to(device), ids)
        peaks.append(torch.cuda.max_memory_allocated() - start)
    assert peaks[0] < 0.5 * peaks[1]
