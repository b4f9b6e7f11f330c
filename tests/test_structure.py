"""Rules of the code base that the import check in pyproject.toml cannot state."""

import ast
import importlib
import subprocess
import sys
from collections import defaultdict

from tests.pages import ROOT

LAYERS = [path.resolve() for path in (ROOT / "meshwright").iterdir() if path.is_symlink()]


def sources(*folders):
    return {file: file.read_text(encoding="utf-8") for folder in folders for file in folder.rglob("*.py")}


def test_a_class_name_means_one_thing():
    files = defaultdict(set)
    for file, text in sources(ROOT / "meshwright", *LAYERS).items():
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].add(file.resolve())
    assert {"Mesh", "Candidate"} <= files.keys()
    assert {name: places for name, places in files.items() if len(places) > 1} == {}


def test_no_layer_speaks_of_transformers():
    """A lookup in `sys.modules`, or a check of a class's name, would pass the import check."""
    assert len(LAYERS) == 8
    assert [file for file, text in sources(*LAYERS).items() if "transformers" in text] == []


def test_every_folder_of_tests_is_a_folder_of_the_code_or_a_kind_of_machine():
    folders = {file.parent.relative_to(ROOT / "tests") for file in (ROOT / "tests").rglob("test_*.py")}
    others = {str(folder) for folder in folders if not (ROOT / "meshwright" / folder).is_dir()}
    assert others == {"accelerator", "gpu", "hosts", "released"}


def test_importing_a_private_module_hides_no_public_function_of_its_name():
    """`meshwright.advise` and `meshwright.check` are both modules and functions. It needs a fresh interpreter."""
    program = (
        "import meshwright.advise.calibrate, meshwright.check, meshwright.cli, inspect, meshwright as mw\n"
        "assert [name for name in mw.__all__ if inspect.ismodule(getattr(mw, name))] == []"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_every_benchmark_imports():
    names = [file.stem for file in (ROOT / "benchmarks").glob("[a-z]*.py")]
    assert "operators" in names and all(importlib.import_module(f"benchmarks.{name}") for name in names)
