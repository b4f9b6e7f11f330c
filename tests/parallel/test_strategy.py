"""A strategy is inferred without touching the model or other ranks, and `apply` carries out whatever it says."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.integrations.transformers.adapter import TransformersAdapter
from meshwright.parallel.apply import apply
from meshwright.parallel.infer import WrapperOptions, infer, infer_fully_sharded
from tests.parallel.families import build
from tests.parallel.training import gradients

ADAPTER = TransformersAdapter()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.calls = nn.Linear(6, 24), nn.Linear(24, 6), 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).relu())


def two_blocks():
    return nn.Sequential(Mlp(), nn.Tanh(), Mlp()).double()


def test_a_strategy_for_512_ranks_is_inferred_in_one_process():
    mesh = mw.Mesh({"dp": 4, "fsdp": 16, "tp": 8})
    with torch.device("meta"):
        model = nn.Sequential(nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64)), nn.GELU())
    strategy = infer(model, mesh, WrapperOptions(recompute=True), ADAPTER)
    assert [(unit.name, unit.recompute) for unit in strategy.units] == [("", False), ("0", True), ("1", False)]
    assert strategy.styles == (("0.0", "colwise"), ("0.1", "rowwise"))
    shapes = {
        x.name: [layout.local_shape(model.get_parameter(x.name).shape, 0) for layout in (x.sharded, x.unsharded)]
        for x in strategy.parameters()
    }
    assert shapes == {
        "0.0.weight": [(2, 64), (32, 64)],
        "0.0.bias": [(2,), (32,)],
        "0.1.weight": [(4, 32), (64, 32)],
        "0.1.bias": [(4,), (64,)],
    }
    assert strategy.input_layout.local_shape((128, 5, 64), 0) == (2, 5, 64)


def test_inferring_leaves_a_model_as_it_was_and_gives_a_value():
    model, mesh = build("Llama"), mw.Mesh({"cp": 2, "tp": 2})
    before = [(dict(vars(module)), list(module.parameters())) for module in model.modules()]
    config, options = copy.deepcopy(vars(model.config)), WrapperOptions(recompute=True)
    strategy = infer(model, mesh, options, ADAPTER)
    for module, (attributes, parameters) in zip(model.modules(), before, strict=True):
        assert vars(module).keys() == attributes.keys()
        assert list(map(id, module.parameters())) == list(map(id, parameters))
    assert vars(model.config) == config and not any(getattr(m, "gradient_checkpointing", 0) for m in model.modules())
    assert {strategy, infer(build("Llama"), mesh, options, ADAPTER), pickle.loads(pickle.dumps(strategy))} == {strategy}


def test_a_parameter_that_blocks_share_belongs_to_the_root_alone():
    model = two_blocks()
    model[2].up.weight = model[0].up.weight
    strategy = infer_fully_sharded(model, mw.Mesh({"fsdp": 2}), WrapperOptions(), ADAPTER)
    assert {unit.name: [x.name for x in unit.parameters] for unit in strategy.units} == {
        "": ["0.up.weight"],
        "0": ["0.up.bias", "0.down.weight", "0.down.bias"],
        "1": [],
        "2": ["2.up.bias", "2.down.weight", "2.down.bias"],
    }


@pytest.mark.parametrize("keeps", [False, True])
def test_apply_follows_a_strategy_that_treats_units_differently(keeps):
    model, x, mesh = two_blocks(), torch.randn(5, 6).double(), mw.Mesh({"fsdp": 2})
    strategy = infer(two_blocks(), mesh, WrapperOptions(), ADAPTER)
    root, first, tanh, last = strategy.units
    by_columns = replace(last.parameters[0], sharded=mw.Layout(mesh, "_, fsdp"))
    last = replace(last, parameters=(by_columns, *last.parameters[1:]), reshard_after_forward=not keeps)
    strategy = replace(strategy, units=(root, replace(first, recompute=True), tanh, last))

    def program(model):
        apply(model, strategy, ADAPTER)
        loss = model(x).square().sum()
        with mw.trace() as backward:
            loss.backward()
        shapes = [tuple(model[i].up.weight.to_local().shape) for i in (0, 2)]
        return gradients(model), shapes, [model[0].calls, model[2].calls], 'gathering Mlp "2"' in str(backward)

    found, *facts = mw.simulate(program, 2, model)[0]
    assert facts == [[(12, 6), (24, 3)], [2, 1], not keeps]
    model(x).square().sum().backward()
    torch.testing.assert_close(found, gradients(model))


def test_multihead_attention_is_both_column_and_row_parallel():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 12))
    styles = infer(model, mw.Mesh({"tp": 2}), WrapperOptions(), ADAPTER).styles
    assert [style for name, style in styles if name == "0.self_attn"] == ["colwise", "rowwise"]
