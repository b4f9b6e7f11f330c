"""Writes the files that a release leaves with its users, so that later code can be tested against them.

Run it with the release's code, never with the checkout's, and never over a folder that is already stored:

    mkdir release && git archive 735d672 | tar -x -C release
    PYTHONPATH=release python -P - tests/released/735d672 < tests/released/write_fixtures.py

It is read from stdin so that the stored traces name no path.
The tests import nothing from this script. They state the expected values themselves.
"""

import importlib
import inspect
import json
import pickle
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright import strategies

RELEASE = Path(mw.__file__).parents[1]
GRID = {"dp": 2, "cp": 2}


def numbered(*shape):
    return torch.arange(float(np.prod(shape))).view(shape)


def store(folder, name, value):
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    torch.save(value, folder / f"{name}.pt")


def values():
    mesh = mw.Mesh(GRID)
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
    placements = [mw.Replicate(), mw.Shard(1), mw.Shard(0, [7, 1]), mw.Zigzag(1), mw.Striped(0, 2)]
    return {
        "mesh": mw.Mesh({"a": 2, "b": 3}, [5, 4, 3, 8, 7, 6]),
        "placements": [*placements, mw.Sections(0, [6, 2]), mw.Partial("max")],
        "compound placements": mw.Layout(mesh, "cp*dp").placements,
        "layouts": {name: mw.Layout(mesh, notation) for name, notation in notations.items()},
        "topology": mw.Topology(4, 3e11, 2e10, 1e-6, 2e-5),
        "errors": [
            kind("why")
            for kind in (
                mw.MeshwrightError,
                mw.LayoutError,
                mw.UnsupportedError,
                mw.CommunicationError,
                mw.CheckpointError,
                mw.FallbackWarning,
            )
        ],
    }


def traced_gather():
    mesh = mw.Mesh({"x": 2})
    x, before = mw.distribute(numbered(4, 3), mw.Layout(mesh, "x")), mw.counters()
    with mw.trace() as trace:
        x.reshard(mw.Layout(mesh, "_"))
    return {"trace": trace, "counters": mw.counters() - before}


def results():
    """Return one of each kind of value that a public function hands back."""
    torch.manual_seed(0)
    mesh, batch = mw.Mesh({"fsdp": 2}), torch.ones(2, 3)
    split, whole = mw.Layout(mesh, "fsdp"), mw.Layout(mesh, "_")
    plan = mw.plan_reshard((4, 3), split, whole)
    mw.simulate(lambda: mw.ones(4, 3, layout=split).reshard(whole), 2)  # A plan that has run also holds its schedules.
    grid = mw.Mesh(GRID)
    source, target = mw.Layout(grid, "_ | sum(dp), sum(cp)"), mw.Layout(grid, "_")
    return mw.simulate(traced_gather, 2)[0] | {
        "picture": split.picture((4, 3)),
        "plan": plan,
        "step": plan.steps[0],
        "limited plan": mw.plan_reshard((64, 64), source, target, torch.float64, mw.Topology(2), 8192),
        "problem": strategies.ReshardProblem((4, 3), split, whole),
        "report": mw.check(lambda: nn.Linear(3, 4), batch, mesh, tolerance=0.125),
        "candidate": mw.advise(nn.Linear(3, 4), world_size=2, batch=batch, meshes=[mesh], count=1)[0],
    }


def network():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(9))
    with torch.no_grad():
        model[0].weight.copy_(numbered(5, 3))
        model[0].bias.copy_(-numbered(5))
    return model


def write_tensors(folder):
    mesh, whole = mw.Mesh({"x": 2}), numbered(5, 4)
    layouts = {"chunks": "x", "zigzag": "_, zigzag(x)", "empty": "x[5, 0]", "replicated": "_"}
    tensors = {name: mw.distribute(whole, mw.Layout(mesh, notation)) for name, notation in layouts.items()}
    tensors["merged"] = tensors["zigzag"].flatten().clone()
    tensors["partial"] = mw.from_local(whole * (1 + mw.rank()), mw.Layout(mesh, "_ | sum(x)"))
    tensors["parameter"] = nn.Parameter(tensors["chunks"].bfloat16())
    states = {
        wrapper.__name__: wrapper(network(), mw.Mesh({"fsdp": 2})).state_dict()
        for wrapper in (mw.parallelize, mw.fully_shard)
    }
    store(folder, f"tensors-rank-{mw.rank()}", tensors | states)


def write_checkpoint(folder):
    mesh = mw.Mesh({"fsdp": 2})
    model = mw.parallelize(network(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25, betas=(0.5, 0.75))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 0.5
    optimizer.step()
    scheduler.step()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(11)
    extra = {
        "scheduler": scheduler,
        "zigzag": mw.distribute(numbered(7, 2), mw.Layout(mesh, "zigzag(fsdp)")),
        "array": np.arange(3),
        "plain": [None, True, 2**70, 0.5, float("inf"), "é", b"\1", (1, 2), {3}, {4: "four"}, Counter("aab")],
    }
    mw.save(folder / "checkpoint", model, optimizer, extra=extra)


def profile():
    """`meshwright calibrate` writes its measurements by this method. These figures are round, for the test's sake."""
    from meshwright.reshard.profile import Profile

    return Profile("Card", 10**9, 4e12, 1e12, 0.5, 2e11, 1e-5, True, mw.Topology(2, 1e10, 1e9, 1e-6, 1e-5)).to_json()


def parameters_of(value):
    """Return each parameter as [name, kind] or [name, kind, repr of the default], or None if there is no call."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception | torch.Tensor)):
        return None
    return [
        [x.name, x.kind.name] + ([] if x.default is x.empty else [repr(x.default)])
        for x in inspect.signature(value).parameters.values()
    ]


def signatures():
    """Return the names of the release's docs/api.md, with the parameters that its code gives them."""
    release_tests = importlib.import_module("tests.test_api")
    page = (RELEASE / "docs" / "api.md").read_text(encoding="utf-8")
    modules = {}
    for path in re.findall(r"(?m)^## (meshwright\S*)$", page):
        module = importlib.import_module(path)
        modules[path] = {name: parameters_of(getattr(module, name)) for name in module.__all__}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        objects = inspect.unwrap(release_tests.objects)(Path(folder), patch)
    members = {}
    for owner, entries in release_tests.rows("Members"):
        for name in map(release_tests.name_of, entries):
            members.setdefault(owner, {})[name] = parameters_of(getattr(objects[owner], name))
    commands = dict(release_tests.rows("Command line"))
    return {"modules": modules, "members": members, "commands": commands}


def main(folder):
    folder.mkdir()
    (folder / ".gitattributes").write_text("* -text\n")
    store(folder, "values", values())
    store(folder, "results", results())
    mw.simulate(write_tensors, 2, folder)
    mw.simulate(write_checkpoint, 2, folder)
    (folder / "profile.json").write_text(profile())
    text = json.dumps(signatures(), indent=1)
    (folder / "signatures.json").write_text(re.sub(r'\[\s+("[^\[]*?)\s+\]', _on_one_line, text) + "\n")


def _on_one_line(match):
    return "[" + re.sub(r"\n\s*", " ", match[1]) + "]"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
