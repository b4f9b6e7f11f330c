"""Refuses to build from a clone that has lost its symlinks. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

LAYERS = ("base", "placement", "comm", "reshard", "tensor", "attention", "parallel", "checkpoint")

# setuptools would pass over them, and build a package that cannot be imported.
if lost := [name for layer in LAYERS if not Path(name := f"meshwright/{layer}").is_dir()]:
    raise SystemExit(
        f"Cannot build Meshwright: {', '.join(lost)} must be symlinks to folders, and are not in this copy. "
        "Clone it with `git clone -c core.symlinks=true` (on Windows, turn on Developer Mode first), "
        "or install from a wheel or an sdist."
    )

setup()
