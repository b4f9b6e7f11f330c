"""Checkpoints of models on the accelerator hold the right values, and bring them back to it."""

from math import prod

import pytest
import torch
import transformers
from torch.testing import assert_close

import meshwright as mw
from tests.accelerator.device import DEVICE
from tests.checkpoint.runs import assert_identical, snapshot
from tests.parallel.families import batch_for, build


def step(model, optimizer, device):
    loss = model(**{name: x.to(device) for name, x in batch_for("Llama", 2).items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def on_host(model, optimizer=None):
    return {name: x.cpu() for name, x in snapshot(model, optimizer).items()}


def from_meta(model, sizes, device):
    with torch.device("meta"):
        empty = type(model)(model.config).double()
    return mw.parallelize(empty, mw.Mesh(sizes), device=device)


def save_after_a_step(model, path, wrapper, options, background):
    model = wrapper(model.to(DEVICE), mw.Mesh({"fsdp": 2}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    step(model, optimizer, DEVICE)
    state, draw = on_host(model, optimizer), torch.arange(3.0, device=DEVICE)
    saving = mw.save(path, model, optimizer, extra={"average": draw}, background=background)
    noise = torch.rand(2, device=DEVICE).cpu()
    step(model, optimizer, DEVICE)
    saving.wait()
    return state, noise, on_host(model, optimizer)


def resume(model, path, sizes, options, device):
    model = from_meta(model, sizes, device)
    optimizer, average = torch.optim.AdamW(model.parameters(), **options), torch.zeros(3, device=device)
    mw.load(path, model, optimizer, extra={"average": average})
    assert average.tolist() == [0, 1, 2]
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {device}
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {device}
    state, noise = on_host(model, optimizer), torch.rand(2, device=device).cpu()
    step(model, optimizer, device)
    return state, noise, on_host(model, optimizer)


@pytest.mark.parametrize(
    ("wrapper", "sizes", "options", "background"),
    [(mw.fully_shard, {"tp": 2}, {"fused": True}, True), (mw.parallelize, {"fsdp": 3}, {}, False)],
)
def test_a_run_resumes_on_another_mesh_and_on_the_cpu(on_device, tmp_path, wrapper, sizes, options, background):
    model = build("Llama")
    state, noise, later = on_device(mw.simulate, save_after_a_step, 2, model, tmp_path, wrapper, options, background)[0]
    for run, device in [(on_device, DEVICE), (lambda fn, *args: fn(*args), "cpu")]:
        found = run(mw.simulate, resume, prod(sizes.values()), model, tmp_path, sizes, options, device)[0]
        assert_identical(found[:2], (state, noise))
        assert_close(found[2], later, rtol=1e-4, atol=1e-5)


def load_and_export(model, source, target):
    model = from_meta(model, {"fsdp": 2, "ep": 2}, DEVICE)
    mw.load(source, model)
    mw.export(target, model, dtype=torch.float32)
    return on_host(model)


@pytest.mark.parametrize("family", ["Llama", "Qwen3-MoE"])
def test_hugging_face_folders_are_read_and_written(on_device, tmp_path, family):
    model = build(family)
    model.save_pretrained(tmp_path / "in")
    loaded = on_device(mw.simulate, load_and_export, 4, model, tmp_path / "in", tmp_path / "out")
    assert_identical(loaded, [model.state_dict()] * 4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_identical(exported.state_dict(), model.float().state_dict())


def initialise(model, sizes, device):
    torch.manual_seed(0)
    return on_host(from_meta(model, sizes, device))


def test_a_model_from_meta_starts_as_on_the_cpu(on_device):
    model = build("Llama")
    found = on_device(mw.simulate, initialise, 4, model, {"fsdp": 2, "tp": 2}, DEVICE)
    assert_identical(found, mw.simulate(initialise, 1, model, {"dp": 1}, "cpu") * 4)
