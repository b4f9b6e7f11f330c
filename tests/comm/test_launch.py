import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from tests.layouts import on


def report(offset):
    return mw.rank() + offset, dist.get_world_size(), torch.rand(2)


def total():
    return mw.distribute(torch.ones(8), on({"x": 4}, "x")).sum().item()


def test_ranks_start_from_the_callers_random_state_while_another_launch_runs(four_processes):
    assert four_processes(total) == [8] * 4
    offset = 10
    results = mw.launch(lambda: report(offset), 2)
    assert [result[:2] for result in results] == [(10, 2), (11, 2)]
    expected = torch.rand(2)
    assert all(torch.equal(result[2], expected) for result in results)
    assert four_processes(total) == [8] * 4


def listening():
    """The addresses at which this process listens, as the kernel writes them."""
    total()
    own = {os.path.realpath(fd).rpartition("/")[2] for fd in Path("/proc/self/fd").iterdir()}
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_listen_on_loopback_only(four_processes):
    for addresses in four_processes(listening):
        assert addresses
        assert addresses <= {"0100007F", "00000000000000000000000001000000"}


CELL = """
import dataclasses, torch, meshwright as mw
@dataclasses.dataclass
class Found:
    total: float
size = 5
class Data(torch.utils.data.Dataset):
    __len__, __getitem__ = lambda self: 1, lambda self, i: size
def work(scale):
    [[size]] = torch.utils.data.DataLoader(Data(), num_workers=1)
    return Found(scale * mw.distribute(torch.ones(size), mw.Layout(mw.Mesh({"x": 2}), "x")).sum().item())
print(mw.launch(work, 2, 3) == [Found(15), Found(15)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["-", pytest.param("-c", marks=pytest.mark.long)])
def test_code_that_is_in_no_file_as_in_a_notebook(way):
    done = subprocess.run([sys.executable, way, CELL], input=CELL, capture_output=True, text=True, timeout=300)
    assert done.stdout == "True\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("indent", ["", "    "])
def test_a_script_that_ranks_cannot_import_is_told_how_to_change(indent, tmp_path):
    lines = ["def work(): pass", "mw.launch(work, 1)"]
    guard = "if __name__ == '__main__':\n" * bool(indent)
    (tmp_path / "s.py").write_text(f"import meshwright as mw\n{guard}" + "".join(f"{indent}{x}\n" for x in lines))
    done = subprocess.run([sys.executable, tmp_path / "s.py"], capture_output=True, text=True, timeout=300)
    assert "CommunicationError" in done.stderr
    assert 'must call launch under `if __name__ == "__main__":`' in done.stderr


def test_bad_arguments_are_refused_before_anything_starts():
    with pytest.raises(mw.CommunicationError, match=r"cannot send .*lock"):
        mw.launch(report, 2, threading.Lock())
    with pytest.raises(mw.CommunicationError, match="positive number of seconds"):
        mw.launch(report, 2, timeout=0)
    with pytest.raises(mw.LayoutError, match="world_size must be at least 1"):
        mw.launch(report, 0)
