"""`meshwright show` and `meshwright plan`."""

import shlex
from pathlib import Path

import pytest
import torch

import meshwright as mw
from meshwright.cli import main, values
from meshwright.placement.runs import Runs
from tests.layouts import on


def run(capsys, line):
    try:
        code = main(shlex.split(line))
    except SystemExit as stop:
        code = stop.code
    return code, "".join(capsys.readouterr())


def test_show_prints_and_saves_the_picture(capsys, tmp_path):
    code, output = run(capsys, f"show --mesh dp=2,tp=2 --ranks 4-7 --shape 6x4 'tp, dp' --svg {tmp_path}/a.svg")
    picture = on({"dp": 2, "tp": 2}, "tp, dp", range(4, 8)).picture((6, 4))
    assert (code, output.strip(), (tmp_path / "a.svg").read_text()) == (0, str(picture), picture.svg())


def test_plan_passes_every_option_on(capsys):
    line = "plan '| sum(x)' _ --shape 512,512 --mesh x=4 --to-mesh y=2 --to-ranks 6,7 --dtype bf16 --memory-limit 64KiB"
    code, output = run(capsys, line + " --ranks-per-host 2 --inter-bandwidth 12.5GB/s --intra-latency 1e-6")
    topology = mw.Topology(2, inter_bandwidth=12.5e9, intra_latency=1e-6, inter_latency=2e-5)
    src, dst = on({"x": 4}, "| sum(x)"), on({"y": 2}, "_", [6, 7])
    plan = mw.plan_reshard((512, 512), src, dst, torch.bfloat16, topology, 65536)
    assert code == 0
    assert f"{plan}\n  scratch memory: {plan.peak_bytes:,} bytes" in output
    assert not torch.distributed.is_initialized()


def test_the_readmes_picture_is_what_its_command_draws(capsys, tmp_path):
    root = Path(__file__).parents[2]
    [line] = [line for line in (root / "README.md").read_text().splitlines() if line.startswith("meshwright plan")]
    run(capsys, f"{line.removeprefix('meshwright')} --svg {tmp_path}/a.svg")
    assert (tmp_path / "a.svg").read_text() == (root / "docs" / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show --mesh dp=2 dq", 'Did you mean "dp"'),
        ("show --mesh dp=2,dp=2 dp", "each axis and its size once"),
        ("show --mesh dp=99999999 dp", "the limit is 1,048,576"),
        ("show --mesh dp=2 --ranks 1,1 dp", "Rank 1 appears twice"),
        ("show --mesh dp=2 --ranks 3-1 dp", "not a list of ranks"),
        ("show --mesh dp=2 --shape 99999999999999999999 dp", "not a shape"),
        ("plan --mesh dp=2 --shape 4 dp _ --ranks-per-host 1 --inter-latency 1e300", "inter_latency must be"),
        ("show --mesh dp=2 --shape 4xx dp", "not a shape"),
        ("show --mesh dp=2 --shape 4,096x4,096 dp", "mixes the separators ',' and 'x'"),
        ("show --mesh dp=2 --shape '1 500 x 8' dp", "mixes the separators ' ' and 'x'"),
        ("show --mesh dp=2 --shape '(1,500, 8)' dp", "mixes the separators ',' and ', '"),
        ("plan --mesh dp=2 --shape '1,500 2,500' dp _", "mixes the separators ' ' and ','"),
        ("plan --mesh dp=2 --shape 4,096 dp _", "separators of dims and of thousands"),
        ("show --mesh dp=1,024 dp", "separators of axes and of thousands"),
        ("show --mesh dp=3 --ranks 0-1,023 dp", "separators of ranks and of thousands"),
        ("show --mesh dp=2 --shape 4 _,dp", "splits dim 1"),
        ("show --mesh dp=2 dp --svg .", "Cannot write ."),
        ("plan --mesh dp=2 --shape 4 dp _ --dtype nn", "not a dtype"),
        ("plan --mesh dp=2 --shape 4 dp _ --inter-bandwidth 400Gb", "not a number of bytes"),
        ("plan --mesh dp=2 --shape 4 dp _ --inter-latency 1", "need --ranks-per-host"),
        ("plan --mesh dp=2 --shape 4x4 dp _,dp --memory-limit 1", "least possible is"),
    ],
)
def test_bad_input_is_named(capsys, line, message):
    code, output = run(capsys, line)
    assert code == 2
    assert message in output


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("show --mesh x=4 --shape 16777216 'striped(x)'", "│ 13:14 │"),
        ("show --mesh x=1024,y=1024 'x | sum(y)'", "1024+1025+..+2047"),
        ("plan --mesh x=4 --shape 16777216 'striped(x)' x", f"{3 * 2**22:,} bytes to the busiest rank, 12 messages"),
        ("plan --mesh x=4,y=2 --shape 262144 'striped(x) | sum(y)' _", "lower bound"),
        ("plan --mesh x=131071 --shape 131071x131071 x _,x --memory-limit 2M", f"{4 * 131070:,} bytes to the busiest"),
    ],
)
def test_a_large_job_is_not_listed_range_by_range_or_rank_by_rank(capsys, monkeypatch, line, expected):
    if "memory-limit" not in line:  # A tiling keeps its bundles as spans.
        monkeypatch.delattr(Runs, "spans")
    monkeypatch.delattr(mw.Mesh, "index")
    code, output = run(capsys, line)
    assert code == 0
    assert expected in output


def test_values_are_read_as_people_type_them():
    assert [values.shape(text) for text in ("8x16", " (8, 16) ", "[8 16]", "8,", "()")] == [(8, 16)] * 3 + [(8,), ()]
    assert [values.shape(text) for text in ("8,128,512", "8 X 128x512", "8, 128, 512")] == [(8, 128, 512)] * 3
    assert values.shape("4,8, 16") == (4, 8, 16)
    sizes = [values.size(text) for text in ("4096", "64k", "1.5 KiB", "50e9", "80 GB", "2Gi")]
    assert sizes == [4096, 64_000, 1536, 50 * 10**9, 80 * 10**9, 2**31]
