"""Compiled steps on CUDA tensors, with simulated ranks that share one GPU."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.demo.model import ByteTransformer
from tests.parallel.training import gradients


@pytest.mark.parametrize(("wrap", "axis"), [(mw.parallelize, "tp"), (mw.parallelize, "cp"), (mw.fully_shard, "fsdp")])
def test_compiled_steps_of_several_lengths_equal_one_devices(wrap, axis, device):
    options = {"backend": "inductor" if device.type == "cuda" else "aot_eager", "fullgraph": True}
    model = ByteTransformer(24, width=64, heads=4).to(device)
    batches = [torch.randint(256, (2, length), device=device) for length in (16, 16, 21, 24)]

    def train(model):
        for ids in batches:
            model(ids, ids)["loss"].backward()
        return gradients(model)

    found = mw.simulate(lambda model: train(wrap(model, mw.Mesh({axis: 2}), compile=options)), 2, model)
    assert_close(found, [train(model)] * 2, rtol=1e-4, atol=1e-5)
