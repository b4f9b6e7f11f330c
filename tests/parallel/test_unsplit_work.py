"""The warning that a first step leaves much of its work unsplit, and the share that `check` reports."""

import copy
import pickle
import warnings
from math import prod

import pytest
import torch
from torch import nn

import meshwright as mw
from benchmarks.model_sweep.step import MatrixProducts
from tests.parallel.families import batch_for, build

long = pytest.mark.long


class Block(nn.Module):
    def __init__(self, sorts=False):
        super().__init__()
        self.up, self.down, self.sorts = nn.Linear(8, 32), nn.Linear(32, 8), sorts

    def forward(self, x):
        return self.down(self.up(x.sort(1).values if self.sorts else x).relu())


class Net(nn.Module):
    def __init__(self, sorts=False, prompt=0):
        super().__init__()
        self.blocks, self.prompt = nn.Sequential(Block(), Block(sorts), Block()), nn.Linear(8, 8)
        self.register_buffer("table", torch.ones(prompt, 8))

    def forward(self, x):
        return self.blocks(x) + self.prompt(self.table).sum(0)


def warned(model, sizes, run, **options):
    def program(model):
        run(mw.parallelize(model, mw.Mesh(sizes), **options))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(program, prod(sizes.values()), model)
    return [x for x in caught if "unsplit" in str(x.message)]


def steps(*args, **kwargs):
    def run(model):
        for _ in range(2):
            out = model(*args, **kwargs)
            (out.sum() if torch.is_tensor(out) else out.loss).backward()
        with torch.no_grad():
            model(*args, **kwargs)

    return run


@pytest.mark.parametrize(
    ("model", "sizes", "rows", "options", "words"),
    [
        (
            {"sorts": True},
            {"fsdp": 2, "cp": 2},
            4,
            {},
            ['axis "cp"', "50%", '"blocks.1.up"', 'aten.sort.default in "blocks.1"'],
        ),
        ({"prompt": 900}, {"fsdp": 2}, 4, {}, ['axis "fsdp"', '"prompt"', "never split"]),
        ({}, {"tp": 2}, 4, {"plan": {"*": "_"}}, ['axis "tp"', '"blocks.0.up"', "leaves weights whole"]),
        ({}, {"fsdp": 4}, 2, {}, ['2 of the 4 ranks along mesh axis "fsdp"', '"blocks.0.up"', "batch is too small"]),
    ],
)
def test_one_warning_names_the_layer_the_axis_and_the_cause(model, sizes, rows, options, words):
    [warning] = warned(Net(**model), sizes, steps(torch.randn(rows, 6, 8)), **options)
    assert warning.filename == __file__
    assert [x for x in words if x not in str(warning.message)] == [], warning.message
    assert str(warning.message).count("mesh axis") == 1


@pytest.mark.parametrize(("sizes", "rows"), [({"fsdp": 2, "tp": 2, "cp": 2}, 2), ({"dp": 4}, 3), ({"dp": 1}, 1)])
def test_a_model_that_is_split_well_gets_none(sizes, rows):
    assert not warned(Net(prompt=3), sizes, steps(torch.randn(rows, 6, 8)))


def test_generating_and_calling_a_small_part_are_no_first_step():
    ids = batch_for("Llama", rows=1)["input_ids"]

    def run(model):
        model.generate(ids[:, :1], max_new_tokens=2)
        model.lm_head(torch.ones(1, 1, 12).double())
        with torch.no_grad():
            model(ids[:, :1])

    def then_train(model):
        run(model)
        model.model(ids)

    assert not warned(build("Llama"), {"fsdp": 2}, run)
    assert len(warned(build("Llama"), {"fsdp": 2}, then_train)) == 1


def test_later_steps_are_not_watched_and_a_copy_still_runs():
    def run(model):
        steps(torch.randn(4, 6, 8))(model)
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            each(torch.randn(1, 6, 8))

    assert not warned(Net(), {"fsdp": 2}, run)


@pytest.mark.slow
def test_compiled_blocks_count_although_they_are_replayed():
    """Without the two blocks that replay the first one's record, the prompt would be much of the work."""
    x, options = torch.randn(4, 6, 8), {"compile": {"backend": "aot_eager"}}
    assert not warned(Net(prompt=140), {"fsdp": 2}, steps(x), **options)
    assert str(warned(Net(prompt=900), {"fsdp": 2}, steps(x), **options)[0].message) == str(
        warned(Net(prompt=900), {"fsdp": 2}, steps(x), recompute=True)[0].message
    )


def counted_share(model, sizes, batch, **options):
    """Count the products that really run on plain tensors, with torch's own formulas."""

    def flops(model):
        with MatrixProducts() as counted:
            model(**batch)
        return counted.flops

    mesh = mw.Mesh(sizes)
    return max(mw.simulate(lambda x: flops(mw.parallelize(x, mesh, **options)), mesh.size, model)) / flops(model)


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("Llama", {"fsdp": 2, "tp": 2}, {}),
        pytest.param("Llama", {"tp": 2}, {"plan": {"*.mlp.*": "_"}}, marks=long),
        pytest.param("Llama", {"cp": 2}, {}, marks=long),
        pytest.param("GPT-2", {"tp": 2}, {}, marks=long),
        pytest.param("ViT", {"fsdp": 2}, {}, marks=long),
        pytest.param("Qwen3-MoE", {"fsdp": 2}, {}, marks=long),
        pytest.param("Qwen3-MoE", {"tp": 2}, {}, marks=long),
    ],
)
def test_the_share_is_that_of_an_independent_count(family, sizes, options):
    """The rotary embedding's product runs on plain tensors, and experts count as if all were chosen equally often."""
    batch = batch_for(family)
    report = mw.check(lambda: build(family), batch, mw.Mesh(sizes), **options)
    expected = counted_share(build(family), sizes, batch, **options)
    assert report.share == pytest.approx(expected, abs=0.03 if "MoE" in family or "cp" in sizes else 0.002)


def test_check_reports_and_does_not_warn():
    x = torch.randn(4, 6, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = mw.check(lambda: Net(sorts=True), x, mw.Mesh({"cp": 2}))
    assert report and report.share == pytest.approx(counted_share(Net(sorts=True), {"cp": 2}, {"x": x})) == 2 / 3
    assert "matrix products: 67%" in str(report) and "aten.sort" in report.unsplit[0]
    assert mw.check(lambda: nn.LayerNorm(8), x, mw.Mesh({"dp": 2})).share is None


def count_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps(torch.ones(1, 6, 8))(mw.parallelize(Net(), mw.Mesh({"fsdp": 4})))
    return sum("unsplit" in str(x.message) for x in caught)


@long
def test_only_the_first_process_warns(four_processes):
    assert four_processes(count_warnings) == [1, 0, 0, 0]


@long
def test_a_fused_loss_counts_as_the_head_does():
    def share(**options):
        return mw.check(lambda: build("Llama"), batch_for("Llama"), mw.Mesh({"tp": 2}), **options).share

    assert share(fused_loss=True, plan={"*.mlp.*": "_"}) == pytest.approx(share(plan={"*.mlp.*": "_"}), abs=0.01)
