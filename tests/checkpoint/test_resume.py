import json
import random
import threading
from collections import Counter
from functools import partial
from math import prod

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import meshwright as mw
from meshwright import strategies
from meshwright.checkpoint import progress, save_plan, storage
from meshwright.comm.communicator import Communicator
from tests.checkpoint.runs import Net, assert_identical, error_of, holding, seed_all, snapshot, start, train
from tests.layouts import layouts, numbered, on


def resumed_twice(path, sizes, wrapper, options, background=False):
    """The run that went on after its save, and a differently seeded one that loaded it."""
    outcomes = []
    for seed in (0, 1):
        model, optimizer = start(sizes, wrapper, seed=seed, dropout=0.3, **options)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
        seed_all(10 * seed + (mw.rank() if wrapper is mw.fully_shard else 0))
        if seed == 0:
            train(model, optimizer, 2, scheduler)
            extra = {"step": 2, "scheduler": scheduler, "place": mw.rank()}
            mw.save(path, model, optimizer, extra=extra, background=background)
        else:
            extra = mw.load(path, model, optimizer, extra={"scheduler": scheduler})
            assert extra == {"step": 2, "scheduler": scheduler, "place": mw.rank()}
        outcomes.append((train(model, optimizer, 2, scheduler), snapshot(model, optimizer)))
    return outcomes


@pytest.mark.parametrize(
    ("sizes", "wrapper", "options"),
    [
        ({}, None, {}),
        ({"dp": 2, "fsdp": 2}, mw.parallelize, {}),
        ({"fsdp": 3}, mw.fully_shard, {"norm": nn.BatchNorm1d}),
        ({"fsdp": 2}, mw.parallelize, {"kind": torch.optim.Adafactor}),
        ({"fsdp": 2}, mw.fully_shard, {"kind": torch.optim.NAdam}),
        ({"fsdp": 2}, mw.fully_shard, {"kind": partial(torch.optim.SGD, momentum=0.9)}),
    ],
)
@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_resuming_on_the_same_mesh_is_bit_identical(sizes, wrapper, options, tmp_path):
    for went_on, resumed in mw.simulate(resumed_twice, prod(sizes.values()), tmp_path, sizes, wrapper, options):
        assert_identical(resumed, went_on)


@pytest.mark.parametrize("background", [False, True])
def test_real_processes_resume(background, four_processes, tmp_path):
    options = {"norm": nn.BatchNorm1d}
    ranks = four_processes(resumed_twice, tmp_path, {"dp": 2, "fsdp": 2}, mw.fully_shard, options, background)
    for went_on, resumed in ranks:
        assert_identical(resumed, went_on)
    assert len({went_on[1]["blocks.2.running_mean"].sum().item() for went_on, _ in ranks}) == 4


@pytest.mark.parametrize(
    ("before", "after"), [({"fsdp": 4}, {"dp": 2, "fsdp": 3}), ({"fsdp": 3}, {}), ({}, {"fsdp": 2})]
)
def test_another_mesh_and_a_fresh_optimizer_go_on_as_one_process_does(before, after, tmp_path):
    def run(sizes, loads, steps, saves):
        model, optimizer = start(sizes, seed=int(loads))
        seed_all(int(loads))
        if loads:
            mw.load(tmp_path, model, optimizer)
        train(model, optimizer, steps)
        if saves:
            mw.save(tmp_path, model, optimizer)
        return snapshot(model, optimizer)

    mw.simulate(run, prod(before.values()), before, False, 2, True)
    found = mw.simulate(run, prod(after.values()), after, True, 2, False)
    torch.testing.assert_close(found[-1], run({}, False, 4, False), rtol=1e-9, atol=1e-12)
    assert found[-1]["scale:step"] == 4


def test_saving_a_fresh_optimizer_does_not_change_its_first_step(tmp_path):
    def run(saves):
        model, optimizer = start({"fsdp": 2}, dropout=0.3)
        seed_all(0)
        if saves:
            mw.save(tmp_path, model, optimizer)
            assert not optimizer.state
        return train(model, optimizer), snapshot(model, optimizer)

    assert_identical(mw.simulate(run, 2, True), mw.simulate(run, 2, False))


def test_a_run_can_go_back_to_its_checkpoint(tmp_path):
    def run():
        model, optimizer = start({"fsdp": 2})
        for steps in (0, 2):
            train(model, optimizer, steps)
            mw.save(tmp_path, model, optimizer)
            saved = snapshot(model, optimizer)
            train(model, optimizer)
            mw.load(tmp_path, model, optimizer)
            assert_identical(snapshot(model, optimizer), saved)

    mw.simulate(run, 2)


def test_512_rows_on_30_ranks(tmp_path):
    whole, layout = numbered((512, 3)), on({"x": 30}, "x")
    assert layout.local_shape(whole.shape, 29) == (0, 3)

    def run():
        mw.save(tmp_path, holding(x=mw.distribute(whole, layout)))
        mw.load(tmp_path, again := holding(x=mw.distribute(whole * 0, layout)))
        return again.x.to_local()

    assert_identical(torch.cat(mw.simulate(run, 30)), whole)


def stored_elements(path, key):
    return sum(load_file(file).get(key, torch.empty(0)).numel() for file in path.glob("*/*.safetensors"))


@given(st.data(), strategies.shapes(), strategies.meshes(6, shuffled=True), strategies.meshes(6, shuffled=True))
def test_any_layout_loads_as_any_other_and_each_region_is_stored_once(tmp_path_factory, data, shape, one, other):
    source, target = data.draw(layouts(one, shape)), data.draw(layouts(other, shape))
    dtype = data.draw(st.sampled_from([torch.float64, torch.bfloat16, torch.int16, torch.complex64]))
    whole, path = (numbered(shape) + 1).to(dtype), tmp_path_factory.mktemp("pair")

    def save():
        if mw.rank() in one:
            mw.save(path, holding(x=source.tensor(whole)))

    def load():
        if mw.rank() in other:
            mw.load(path, model := holding(x=target.tensor(torch.zeros_like(whole))))
            target.check(model.x, whole)

    mw.simulate(save, 6)
    assert stored_elements(path, "model/x") == whole.numel()
    mw.simulate(load, 6)


def test_merged_dims_explicit_ranges_and_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(save_plan, "FILE_BYTES", 64)
    whole = numbered((4, 7, 3))

    def tensors(x):
        merged = mw.distribute(x, on({"a": 2, "b": 2}, "a, zigzag(b)")).flatten(0, 1)
        return holding(merged=merged, cut=mw.distribute(x, on({"a": 4}, "_, zigzag(a)", [3, 1, 2, 0]))[:, 1:6].clone())

    def run():
        mw.save(tmp_path, tensors(whole))
        mw.load(tmp_path, again := tensors(whole * 0))
        return snapshot(again)

    expected = {"merged": whole.flatten(0, 1), "cut": whole[:, 1:6]}
    assert_identical(mw.simulate(run, 4), [expected] * 4)
    mw.load(tmp_path, plain := holding(**{name: x * 0 for name, x in expected.items()}))
    assert_identical(snapshot(plain), expected)
    assert len(list(tmp_path.glob("*/*.safetensors"))) > 4


def test_a_rank_reads_only_the_files_and_blocks_that_it_needs(tmp_path, monkeypatch):
    whole, checked, checksum = numbered((8, 2**17)), Counter(), storage._checksum
    mw.simulate(lambda: mw.save(tmp_path, holding(x=mw.distribute(whole, on({"x": 2}, "x")))), 2)
    monkeypatch.setattr(storage, "_checksum", lambda *args: checked.update([mw.rank()]) or checksum(*args))
    opened, safe_open = set(), storage.safe_open
    monkeypatch.setattr(
        storage, "safe_open", lambda path, kind: opened.add((mw.rank(), path.name)) or safe_open(path, kind)
    )
    mw.simulate(lambda: mw.load(tmp_path, holding(x=mw.distribute(whole, on({"x": 4}, "x")))), 4)
    assert checked == dict.fromkeys(range(4), 2)
    assert opened == {(rank, f"rank-{rank // 2}-0.safetensors") for rank in range(4)}


def test_plain_values_keep_their_types(tmp_path):
    values = {
        "numbers": [0, -(2**80), 0.1, -0.0, float("inf"), True, None],
        "text": ("größer \udcff", b"\0\xff", {3, "a"}),
        "keys": {1: "int", "1": "str", (2, 3): Counter([4, 4]), "tensor": {"dict": []}},
    }
    base = numbered((3, 4))
    tensors = {
        "empty": torch.empty(0, 2),
        "base": base,
        "view": base[1:],
        "turned": base.T,
        1: base > 3,
        "1": base[0, 0],
    }
    mw.save(
        tmp_path,
        nn.Module(),
        extra=values | {"tensors": tensors, "numpy": [np.arange(3), np.float32(2)], "nan": np.nan},
    )
    found = mw.load(tmp_path, nn.Module())
    assert_identical(found.pop("tensors"), tensors)
    assert repr(found.pop("numpy")) == repr([np.arange(3), 2.0])
    assert np.isnan(found.pop("nan"))
    assert found == values
    assert repr([found["numbers"], found["keys"]]) == repr([values["numbers"], values["keys"]])
    json.loads(next(tmp_path.glob("*/index.json")).read_text(), parse_constant=pytest.fail)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_two_optimizers_a_second_model_and_a_modules_extra_state(tmp_path):
    def run(size, loads):
        torch.manual_seed(size)
        model, average = (mw.parallelize(Counting(4, 5), mw.Mesh({"fsdp": size})) for _ in range(2))
        optimizers = [torch.optim.Adam([model.weight]), torch.optim.SGD([model.bias], 0.1 * size, momentum=0.5)]
        extra = {"average": average, "rows": mw.randn(5, layout=on({"fsdp": size}, "fsdp"))}
        if loads:
            assert mw.load(tmp_path, model) == {}
            mw.load(tmp_path, model, optimizers, extra=extra)
        else:
            model(torch.ones(2, 4)).sum().backward()
            model.calls = [optimizer.step() for optimizer in optimizers].count(None)
            mw.save(tmp_path, model, optimizers, extra=extra)
        tensors = [
            *model.parameters(),
            *average.parameters(),
            extra["rows"],
            optimizers[0].state[model.weight]["exp_avg"],
        ]
        tensors.append(optimizers[1].state[model.bias]["momentum_buffer"])
        return [x.full() for x in tensors], model.calls, optimizers[1].param_groups[0]["lr"]

    assert_identical(mw.simulate(run, 2, 2, False)[0], mw.simulate(run, 3, 3, True)[2])


def test_a_meta_model_keeps_its_tie_and_counts_as_filled_on_a_rank_with_no_rows(tmp_path):
    model, _ = start({})
    mw.save(tmp_path / "full", model)

    def run():
        with torch.device("meta"):
            uninitialized = Net().double()
        uninitialized = mw.parallelize(uninitialized, mw.Mesh({"fsdp": 5}))
        assert '"model/scale" came from meta' in error_of(mw.save, tmp_path / "blank", uninitialized)
        mw.load(tmp_path / "full", uninitialized)
        uninitialized(torch.arange(5)).backward()
        return uninitialized.head.weight.grad.full()

    model(torch.arange(5)).backward()
    torch.testing.assert_close(mw.simulate(run, 5), [model.head.weight.grad] * 5)


def test_state_follows_its_parameter_into_another_dtype(tmp_path):
    model, optimizer = start({})
    train(model, optimizer)
    mw.save(tmp_path, model, optimizer)
    narrow = Net()
    mw.load(tmp_path, narrow, other := torch.optim.AdamW(narrow.parameters()))
    assert_identical(snapshot(narrow, other), {name: x.float() for name, x in snapshot(model, optimizer).items()})


def test_state_has_the_strides_that_a_fused_optimizer_needs(tmp_path):
    def step(model, optimizer):
        model(numbered((1, 2, 4, 4), torch.float32)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return snapshot(model, optimizer)

    models = [nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last) for _ in range(2)]
    first, second = ((model, torch.optim.Adam(model.parameters(), fused=True)) for model in models)
    step(*first)
    mw.save(tmp_path, *first)
    mw.load(tmp_path, *second)
    assert_identical(step(*second), step(*first))


def test_what_differed_by_rank_is_not_passed_off_as_one_value(tmp_path):
    def save():
        model, optimizer = start({"fsdp": 2}, mw.fully_shard, norm=nn.BatchNorm1d)
        seed_all(mw.rank())
        train(model, optimizer)
        mw.save(tmp_path, model, optimizer, extra={"place": mw.rank()})
        return model.blocks[2].running_mean, torch.rand(()), random.random()

    def load(size, wrapper):
        model, optimizer = start({"fsdp": size}, wrapper, norm=nn.BatchNorm1d)
        seed_all(7)
        assert '"place" differs between the 2 ranks' in error_of(mw.load, tmp_path, model, extra={"place": None})
        mw.load(tmp_path, model, optimizer)
        return model.blocks[2].running_mean, torch.rand(()), random.random()

    first, second = mw.simulate(save, 2)
    with pytest.warns(UserWarning, match="running_mean.*All get the first's"):
        assert_identical(mw.simulate(load, 2, 2, mw.parallelize), [first, first])
        found = mw.simulate(load, 3, 3, mw.fully_shard)
    seed_all(7)
    assert_identical(found, [first, (first[0], *second[1:]), (first[0], torch.rand(()), random.random())])


def test_loading_weights_alone_leaves_the_generators_alone(tmp_path):
    mw.save(tmp_path, model := Net())
    first = torch.rand(())
    mw.load(tmp_path, model)
    assert torch.rand(()) != first
    mw.load(tmp_path, model, random_state=True)
    assert torch.rand(()) == first


def test_a_background_save_keeps_the_state_of_its_call_and_commits_without_a_wait(tmp_path, monkeypatch):
    go, save_file, start_batch, senders = threading.Event(), storage.save_file, Communicator.start, set()
    monkeypatch.setattr(storage, "save_file", lambda *args: go.wait(60) and save_file(*args))
    monkeypatch.setattr(
        Communicator, "start", lambda *args: senders.add(threading.current_thread().name) or start_batch(*args)
    )

    def run():
        model, optimizer = start({"fsdp": 2})
        train(model, optimizer)
        saved = snapshot(model, optimizer)
        mw.save(tmp_path, model, optimizer, background=True)
        train(model, optimizer)
        return saved

    try:
        saved = mw.simulate(run, 2)[0]
        assert not (tmp_path / "meshwright.json").exists()
    finally:
        go.set()
    for thread in threading.enumerate():
        if thread.name == "mw.save":
            thread.join()
    assert senders == {"rank 0", "rank 1"}
    mw.load(tmp_path, *(again := start({}, seed=1)))
    assert_identical(snapshot(*again), saved)


@pytest.mark.parametrize("terminal", [False, True])
def test_only_long_jobs_show_progress(terminal, tmp_path, monkeypatch, capsys):
    def run(**options):
        model, _ = start({"fsdp": 2})
        for function in (mw.save, mw.load, mw.export):
            function(tmp_path, model, **options)

    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.setattr(progress, "QUIET_SECONDS", float("inf"))
    mw.simulate(run, 2)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    mw.simulate(partial(run, progress=False), 2)
    assert capsys.readouterr().err == ""
    mw.simulate(run, 2)
    shown = capsys.readouterr().err
    assert all(f"{verb} {tmp_path}" in shown for verb in ("Saving", "Loading", "Exporting"))
    assert ("━" in shown) if terminal else (shown.count("\n") == 3)


def test_replicas_share_the_writing(tmp_path):
    def run():
        mw.save(tmp_path, holding(**{name: mw.ones(100, layout=on({"x": 3}, "_")) for name in "abcdef"}))

    mw.simulate(run, 3)
    files = sorted(tmp_path.glob("*/*.safetensors"))
    assert [sum(key.startswith("model/") for key in load_file(file)) for file in files] == [2, 2, 2]
