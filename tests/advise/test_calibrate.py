"""From `meshwright calibrate` to the plans of a job on two hosts."""

import re
from dataclasses import replace

import pytest

import meshwright as mw
from meshwright.comm.hardware import PRESETS, profile_for
from tests.test_torchrun import torchrun

pytestmark = pytest.mark.slow


def test_two_nodes_measure_the_link_between_them(tmp_path):
    output = torchrun(1, "-m", "meshwright", "calibrate", "--out", tmp_path / "here.json", nodes=2)
    topology = profile_for(tmp_path / "here.json").topology
    assert output.count("Written.") == 1
    assert topology.ranks_per_host == 1
    assert topology.inter_bandwidth != mw.Topology(1).inter_bandwidth
    assert topology.intra_bandwidth == mw.Topology(1).intra_bandwidth


SCRIPT = """
import torch, meshwright as mw
x = mw.distribute(torch.ones(2**18), mw.Layout(mw.Mesh({"x": 4}), "x"))
before = mw.counters()
x.full()
print(f"rank {mw.rank()} got {(mw.counters() - before).messages_received};", end="")
"""


def test_the_profiles_links_decide_the_plan(tmp_path, monkeypatch):
    """A gather crosses hosts once and then fans out, unless rounds are so slow that one of three messages wins."""
    (tmp_path / "script.py").write_text(SCRIPT)
    found = {}
    for latency in (0, 1):
        links = mw.Topology(8, intra_latency=latency, inter_latency=latency)
        (tmp_path / "here.json").write_text(replace(PRESETS["h100"], topology=links).to_json())
        monkeypatch.setenv("MESHWRIGHT_PROFILE", str(tmp_path / "here.json"))
        found[latency] = re.findall(r"got (\d+);", torchrun(2, tmp_path / "script.py", nodes=2))
    assert found == {0: ["2"] * 4, 1: ["3"] * 4}
