"""Pickles that commit 735d672 wrote, by `pickle` and by `torch.save`, open with the values that it gave them."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright import strategies
from meshwright.comm.hardware import profile_for

RELEASE = Path(__file__).with_name("735d672")
GRID, PAIR = mw.Mesh({"dp": 2, "cp": 2}), mw.Mesh({"fsdp": 2})
SPLIT, WHOLE = mw.Layout(PAIR, "fsdp"), mw.Layout(PAIR, "_")
WEIGHT = torch.arange(15.0).view(5, 3)


@pytest.fixture(params=["pickle", "pt"])
def opened(request):
    def opened(name):
        file = RELEASE / f"{name}.{request.param}"
        if request.param == "pickle":
            return pickle.loads(file.read_bytes())
        return torch.load(file, weights_only=name.startswith("tensors"))

    return opened


def test_meshes_placements_layouts_topologies_and_errors(opened):
    found = opened("values")
    errors, compound = found.pop("errors"), found.pop("compound placements")
    notations = {
        "chunks": "dp, cp",
        "zigzag": "_, zigzag(cp)",
        "striped": "striped(cp, 2)",
        "uneven": "dp[7, 1]",
        "sections": "sections(cp)[6, 2]",
        "nested": "cp*dp",
        "from the end": "..., cp",
        "partial": "dp | sum(cp)",
        "merged": "(2: dp, 4: zigzag(cp))",
        "ranges": "ranges(cp)[0:1 5:8, 1:5]",
    }
    splits = [mw.Shard(1), mw.Shard(0, [7, 1]), mw.Zigzag(1), mw.Striped(0, 2), mw.Sections(0, [6, 2])]
    assert found == {
        "mesh": mw.Mesh({"a": 2, "b": 3}, [5, 4, 3, 8, 7, 6]),
        "placements": [mw.Replicate(), *splits, mw.Partial("max")],
        "layouts": {name: mw.Layout(GRID, notation) for name, notation in notations.items()},
        "topology": mw.Topology(4, 3e11, 2e10, 1e-6, 2e-5),
    }
    assert found["layouts"]["ranges"].region((8,), 2) == ((range(1), range(5, 8)),)
    assert mw.Layout(GRID, compound) == mw.Layout(GRID, "cp*dp")
    kinds = ["MeshwrightError", "LayoutError", "UnsupportedError", "CommunicationError", "CheckpointError"]
    expected = [(getattr(mw, kind), "why") for kind in (*kinds, "FallbackWarning")]
    assert [(type(error), str(error)) for error in errors] == expected


def test_traces_counters_and_pictures(opened):
    found = opened("results")
    [event], counters = found["trace"].events, found["counters"]
    assert (event.operator, event.bytes_received, event.shape) == ("reshard", 24, (4, 3))
    assert (str(event.src), str(event.dst), event.source) == ("x", "_", "<stdin>:83")
    assert "reshard <stdin>:83 (4, 3) x, _ _, _ 1 24" in " ".join(str(found["trace"]).split())
    assert (counters.bytes_sent, counters.bytes_received, counters.messages_sent) == (24, 24, 1)
    assert (counters - counters).messages_received == 0
    assert "│ 2:4 │ 1 │" in " ".join(str(found["picture"]).split())
    assert found["picture"].svg() == SPLIT.picture((4, 3)).svg()
    assert found["problem"] == strategies.ReshardProblem((4, 3), SPLIT, WHOLE)


def test_plans_and_their_steps(opened):
    found = opened("results")
    plan, step, limited = found["plan"], found["step"], found["limited plan"]
    assert (step.kind, step.src, step.dst) == ("all-gather", SPLIT, WHOLE)
    assert (plan.steps, plan.bytes_received, plan.lower_bound, plan.peak_bytes) == ((step,), {0: 24, 1: 24}, 24, 0)
    assert plan.seconds == pytest.approx(5e-6 + 24 / 450e9)
    assert plan == mw.plan_reshard((4, 3), SPLIT, WHOLE)
    assert [step.kind for step in limited.steps] == ["reduce-scatter", "all-reduce", "all-gather"]
    assert (limited.bytes_received, limited.bytes_between_hosts) == (dict.fromkeys(range(4), 49152), 65536)
    assert (limited.parts, limited.peak_bytes) == (16, 4096)
    assert "in 16 parts" in limited.svg()
    assert pickle.loads(pickle.dumps(limited)) == limited


def test_reports_and_candidates(opened):
    found = opened("results")
    report, candidate, memory = found["report"], found["candidate"], found["candidate"].memory
    assert report
    assert str(report).startswith("Equal to one device, within 0.125")
    assert (report.loss, report.expected_loss) == pytest.approx([0.2365379] * 2)
    assert (report.worst_gradient.name, report.worst_gradient.error) == ("weight", 0)
    assert (report.first_difference, report.fallbacks, report.tolerance) == (None, [], 0.125)
    assert [event.bytes_received for event in report.reshards] == [24, 24, 8, 8, 4]
    assert (candidate.mesh, candidate.attention, candidate.compute_dtype) == (PAIR, "local", None)
    assert (candidate.recompute, candidate.sequence_parallel) == (False, False)
    assert (memory.parameters, memory.gradients, memory.optimizer, memory.activations) == (32, 0, 72, 160)
    assert (candidate.peak_bytes, candidate.bytes_inside_host, candidate.bytes_between_hosts) == (264, 108, 0)
    assert candidate.seconds == pytest.approx(0.00075)
    assert mw.simulate(lambda: mw.parallelize(nn.Linear(3, 4), candidate).weight.layout, 2) == [SPLIT] * 2


def test_each_ranks_tensors_and_state_dicts(opened):
    whole = torch.arange(20.0).view(5, 4)
    expected = {
        "chunks": ("x", whole),
        "zigzag": ("_, zigzag(x)", whole),
        "empty": ("x[5, 0]", whole),
        "replicated": ("_", whole),
        "merged": ("(5: _, 4: zigzag(x))", whole.flatten()),
        "partial": ("_ | sum(x)", 3 * whole),
        "parameter": ("x", whole.bfloat16()),
    }
    state = {"count": torch.tensor(9), "0.weight": WEIGHT, "0.bias": -torch.arange(5.0), "1.weight": WEIGHT}

    def run():
        found = opened(f"tensors-rank-{mw.rank()}")
        for wrapper in (mw.parallelize, mw.fully_shard):
            model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5, bias=False))
            model.register_buffer("count", torch.tensor(0))
            wrapper(model, PAIR).load_state_dict(found.pop(wrapper.__name__))
            loaded = {name: x.full() if isinstance(x, mw.DistTensor) else x for name, x in model.state_dict().items()}
            torch.testing.assert_close(loaded, state, rtol=0, atol=0)
        assert {name: str(x.layout) for name, x in found.items()} == {name: x[0] for name, x in expected.items()}
        for name, (_, value) in expected.items():
            torch.testing.assert_close(found[name].full(), value, rtol=0, atol=0)
        assert isinstance(found["parameter"], nn.Parameter) and found["parameter"].requires_grad

    mw.simulate(run, 2)


def test_a_process_that_has_imported_nothing_opens_them():
    """The first class in this pickle has a module that is gone, so the hook must be installed by that very import."""
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['candidate'].peak_bytes)"
    data = (RELEASE / "results.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, timeout=300)
    assert done.stdout == b"264\n", done.stderr.decode()


def test_the_profile():
    found = profile_for(RELEASE / "profile.json")
    assert (found.name, found.memory, found.accelerator, found.operator_seconds) == ("Card", 10**9, True, 1e-5)
    assert (found.flops_16, found.flops_32, found.attention_share, found.memory_bandwidth) == (4e12, 1e12, 0.5, 2e11)
    assert found.topology == mw.Topology(2, 1e10, 1e9, 1e-6, 1e-5)
    assert found.to_json() == (RELEASE / "profile.json").read_text()
