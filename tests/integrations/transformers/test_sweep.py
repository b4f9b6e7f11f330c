"""The sweep of docs/models.md: a sample of its types in CI, and all of them in `make test-long`."""

from dataclasses import asdict
from functools import cache

import pytest
import torch

from benchmarks.model_sweep import table
from benchmarks.model_sweep.__main__ import sweep
from benchmarks.model_sweep.batches import TYPES
from benchmarks.model_sweep.measure import AXES, Outcome, measure, on_one_device

AT_MOST_62_PERCENT = [
    *[("qwen3_next", "cp"), ("olmo_hybrid", "cp"), ("kimi_linear", "tp"), ("llama4_text", "tp"), ("dbrx", "ep")],
    *[(kind, "fsdp") for kind in ("qwen3_vl", "gemma3", "bart", "siglip")],
]
OTHERS = [("deepseek_v3", "tp"), ("deepseek_v32", "fsdp"), ("nemotron_h", "tp"), ("bloom", "cp"), ("vit", "cp")]
LEAST = {"fsdp": 0.95, "tp": 0.88, "cp": 0.75, "ep": 0.9}


@cache
def prepared(kind):
    if kind not in TYPES:
        pytest.skip(f"This version of transformers has no {kind}.")
    return on_one_device(kind)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "axis"), AT_MOST_62_PERCENT + OTHERS)
def test_a_sample_is_exact_and_wholly_split(kind, axis):
    found = measure(*prepared(kind), axis)
    assert (found.fault, found.causes) == (None, []) and 0.45 < found.share <= 0.62


@pytest.mark.long
def test_every_type_is_exact_and_enough_are_wholly_split():
    results = {kind: sweep(kind, AXES, verbose=False) for kind in TYPES}
    assert len(table.on_axis(results, "fsdp")) > 0.95 * len(TYPES)
    for axis, least in LEAST.items():
        found = table.on_axis(results, axis)
        assert {kind: x["fault"] for kind, x in found.items() if x["fault"]} == {}
        assert sum(map(table.is_wholly_split, found.values())) >= least * len(found), axis


def test_the_sweep_sees_a_gather_and_a_wrong_gradient():
    model, batch, expected = on_one_device("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: out + 0 * out.median(0).values)
    wrong = {"model.norm.weight": expected.tensors["model.norm.weight"] * torch.linspace(1, 1.01, 32)}
    found = measure(model, batch, expected._replace(tensors=expected.tensors | wrong), "fsdp")
    assert found.fault.startswith("model.norm.weight differs") and found.causes[0][0] == "median"


def test_the_table_gives_each_cause():
    good, gathers = asdict(Outcome(share=0.5)), asdict(Outcome(share=0.9, causes=[("sort", "")]))
    results = {"a": dict.fromkeys(AXES, good), "b": {"fsdp": good, "cp": gathers}, "c": "It needs a package."}
    lines = table.tables(results).splitlines()
    assert {"| cp | 2 | 2 | 1 (50.0%) | 70% |", "| cp | `sort` gathers | b |", "Wholly split on every axis: a."} < {
        *lines
    }
    assert lines[-1].endswith(": c.") and table.PAGE.read_text(encoding="utf-8").count(table.MARK) == 2
