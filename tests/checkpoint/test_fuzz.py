"""Whatever a manifest or an index holds, `load` and `inspect` read it or name the fault. What is saved comes back."""

import contextlib
import hashlib
import io
import json
import shutil
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshwright as mw
from meshwright import cli
from tests.checkpoint.runs import assert_identical, holding, snapshot
from tests.checkpoint.test_format import FIXTURE, fixture_run

MANIFEST = json.loads((FIXTURE / "meshwright.json").read_text())
INDEX = json.loads((FIXTURE / MANIFEST["save"] / "index.json").read_text())

fewer = settings(max_examples=settings().max_examples // 2)

TAGS = ["tensor", "array", "dict", "counter", "tuple", "set", "float", "bytes"]
NAMES = ["model/0.weight", "extra/grid", "optimizer/0", "rank-1-0.safetensors", "index.json", "..", "x" * 300]
WORDS = st.sampled_from([*TAGS, *NAMES, "inf", "F32", "BF16", "", "\ud800"])
NUMBERS = st.integers(-1, 6) | st.sampled_from([10**12, 2**63 - 1, 2**63, 10**30, 1.0, float("nan")])
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def mutated(draw, original):
    document = json.loads(json.dumps(original))
    for _ in range(draw(st.integers(1, 2))):
        every = list(places(document))
        (holder, key), (other, other_key) = (every[draw(st.integers(0, len(every) - 1))] for _ in range(2))
        match draw(st.sampled_from(["replace", "copy", "wrap", "remove", "rename"])):
            case "replace":
                holder[key] = draw(JSON)
            case "copy":
                holder[key] = json.loads(json.dumps(other[other_key]))
            case "wrap":
                holder[key] = draw(st.sampled_from([[holder[key]], {draw(WORDS): holder[key]}]))
            case "rename" if isinstance(holder, dict):
                holder[draw(WORDS)] = holder.pop(key)
            case _:
                del holder[key]
    return json.dumps(document).encode()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("fuzz") / "run")


def write(path, index=None, manifest=None):
    index = json.dumps(INDEX).encode() if index is None else index
    (path / MANIFEST["save"] / "index.json").write_bytes(index)
    right = json.dumps(MANIFEST | {"sha256": hashlib.sha256(index).hexdigest()}).encode()
    (path / "meshwright.json").write_bytes(right if manifest is None else manifest)


def outcome(path):
    """`load`'s error, if any, and the exit code of `inspect`."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        code = cli.main(["inspect", str(path)])
    model, optimizer = fixture_run({})
    before = snapshot(model, optimizer)
    try:
        with warnings.catch_warnings(action="ignore"):
            mw.load(path, model, optimizer)
    except mw.CheckpointError as error:
        assert_identical(snapshot(model, optimizer), before)
        return str(error), code
    assert code in (0, 1)
    return "", code


@fewer
@given(st.binary() | mutated(MANIFEST))
def test_any_manifest(path, data):
    write(path, (FIXTURE / MANIFEST["save"] / "index.json").read_bytes(), data)
    error, code = outcome(path)
    assert code == (2 if error else 0)


@fewer
@given(mutated(INDEX) | st.binary())
def test_any_index(path, data):
    write(path, data)
    error, code = outcome(path)
    assert code in (0, 1, 2)
    assert "mw.load failed while" not in error


def edited(name, value, section="values"):
    first, second = INDEX["ranks"]
    if section == "tensors":
        value = first["tensors"][name] | value
    return json.dumps(INDEX | {"ranks": [first | {section: first[section] | {name: value}}, second]}).encode()


BAD = {
    "nested too deeply": b"[" * 100_000,
    "holds no JSON object": b"[]",
    '"own_batches" is missing, or is no bool': json.dumps(INDEX | {"own_batches": "no"}).encode(),
    "The depth of a value is 65": edited("extra/step", json.loads("[" * 80 + "]" * 80)),
    "{'tensor': 'gone'} is no known kind": edited("extra/step", {"tensor": "gone"}),
    "{'bytes': 'xy'} is no known kind": edited("extra/step", {"bytes": "xy"}),
    "{'dict': [[[], 1]]} is no known kind": edited("extra/step", {"dict": [[[], 1]]}),
    "{'float': '1', 'x': 1} is no known kind": edited("extra/step", {"float": "1", "x": 1}),
    "{'array': 'extra/grid'} is no known kind": edited("extra/step", {"array": "extra/grid"}),
    "True stands where a size": edited("model/count", {"shape": [True], "cuts": [[[[0, 1]]]]}, "tensors"),
    f"{2**63} stands where": edited("extra/grid", {"shape": [2**63], "cuts": [[[[0, 2**63]]]]}, "tensors"),
    '"files" is missing, or is no list': edited("model/count", {"files": "x"}, "tensors"),
    '"mesh" is missing': edited("model/count", {"layout": 3}, "tensors"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_fault_in_the_index_is_named(path, message):
    write(path, BAD[message])
    error, code = outcome(path)
    assert message in error
    assert code == 2


def optimizer_with(**fields):
    saved = dict(INDEX["ranks"][0]["values"]["optimizer/0"]["dict"])
    return edited("optimizer/0", {"dict": list((saved | fields).items())})


UNFIT = [
    ("optimizer is damaged", edited("optimizer/0", True)),
    ("optimizer is damaged", optimizer_with(groups=[{"dict": [["params", [1]]]}])),
    ("optimizer is damaged", optimizer_with(other=[])),
    ('has state for "gone"', optimizer_with(state={"dict": [["gone", {"dict": []}]]})),
    ("random state does not fit", edited("random/numpy", {"dict": []})),
    ("random state does not fit", edited("random/python", [3, "words", None])),
]


@pytest.mark.parametrize(("message", "index"), UNFIT, ids=range(len(UNFIT)))
def test_state_of_the_wrong_form_is_named_by_load(path, message, index):
    write(path, index)
    assert message in outcome(path)[0]


KEYS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()) | st.binary(),
    lambda inner: st.lists(inner, max_size=2).map(tuple),
    max_leaves=3,
)
VALUES = st.recursive(
    KEYS | st.sets(KEYS, max_size=2) | st.lists(KEYS, max_size=2).map(Counter),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@fewer
@given(st.dictionaries(st.text(st.characters()), VALUES, max_size=2))
def test_what_is_saved_loads(path, extra):
    mw.save(folder := path.with_name("saved"), holding(), extra=extra)
    assert mw.load(folder, holding()) == extra


@pytest.mark.parametrize("shape", [(1,) * 70, (2**62, 0, 2)])
def test_a_plain_tensor_of_any_shape_loads(shape, tmp_path):
    mw.save(tmp_path, holding(), extra={"x": torch.empty(shape)})
    assert mw.load(tmp_path, holding())["x"].shape == shape
