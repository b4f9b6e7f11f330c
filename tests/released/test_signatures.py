"""Every call that worked with commit 735d672 still binds its arguments in the same way. New options may be added."""

import importlib
import inspect
import json
import re

import pytest
from hypothesis.strategies import SearchStrategy

from meshwright import cli
from tests.released.test_pickles import RELEASE
from tests.test_api import objects  # noqa: F401

RELEASED = json.loads((RELEASE / "signatures.json").read_text())


def breaks(released, function):
    """List the ways in which `function` would break a call that was written for the `released` parameters."""
    now = inspect.signature(function).parameters
    found = []
    for position, (name, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            found += [] if any(x.kind.name == kind for x in now.values()) else [f"{name} is gone"]
        elif name not in now:
            found.append(f"{name} is gone")
        elif now[name].kind.name not in (kind, "POSITIONAL_OR_KEYWORD"):
            found.append(f"{name} is now {now[name].kind.name}")
        elif kind.startswith("POSITIONAL") and list(now).index(name) != position:
            found.append(f"{name} has moved")
        elif isinstance(now[name].default, SearchStrategy):
            continue  # Its text depends on the version of Hypothesis.
        elif default and [repr(now[name].default)] != default:
            found.append(f"{name} has another default")
    known = {name for name, *_ in released}
    added = [x for name, x in now.items() if name not in known and not x.kind.name.startswith("VAR_")]
    return found + [f"{x.name} is required" for x in added if x.default is x.empty]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, new=2, *, c=None, **more: 0, []),
        (lambda a, *, c=None: 0, ["b is gone"]),
        (lambda a, new=2, b=1, *, c=None: 0, ["b has moved"]),
        (lambda a, *, b=1, c=None: 0, ["b is now KEYWORD_ONLY"]),
        (lambda a, b=2, *, c: 0, ["b has another default", "c has another default"]),
        (lambda a, b=1, *, c=None, new: 0, ["new is required"]),
    ],
)
def test_the_comparison_allows_additions_and_nothing_else(function, expected):
    released = [["a", "POSITIONAL_OR_KEYWORD"], ["b", "POSITIONAL_OR_KEYWORD", "1"], ["c", "KEYWORD_ONLY", "None"]]
    assert breaks(released, function) == expected


def all_breaks(owner, released):
    members = {name: getattr(owner, name) for name in released}
    found = {name: breaks(old, members[name]) for name, old in released.items() if old is not None}
    return {name: texts for name, texts in found.items() if texts}


@pytest.mark.parametrize("path", RELEASED["modules"])
def test_functions_and_classes(path):
    module = importlib.import_module(path)
    assert set(RELEASED["modules"][path]) <= set(module.__all__)
    assert all_breaks(module, RELEASED["modules"][path]) == {}


def test_members(objects):  # noqa: F811
    found = {owner: all_breaks(objects[owner], members) for owner, members in RELEASED["members"].items()}
    assert found == {owner: {} for owner in found}


@pytest.mark.parametrize("usage", RELEASED["commands"])
def test_commands(usage, capsys, monkeypatch):
    command, *arguments = usage.split()
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    text = capsys.readouterr().out
    assert len(re.findall(r"(?m)^  \w+", text)) == len(arguments)
    assert set(RELEASED["commands"][usage]) <= set(re.findall(r"(?m)^  (--[\w-]+)", text))
