"""The `meshwright` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from meshwright.demo.job import DemoError
from meshwright.demo.report import run_demo
from meshwright.placement.errors import MeshwrightError
from meshwright.placement.mesh import Mesh


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 if the demo's losses differ, and 2 on bad input."""
    parser = argparse.ArgumentParser(prog="meshwright", description="Lay PyTorch tensors and models out on a mesh.")
    demo = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "demo",
        help="train a model across local processes, and compare it with one process",
        description="Train a model across local CPU processes, and check its losses against one process's.",
    )
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help="a causal LM of transformers (default: a built-in one)")
    demo.add_argument("--text", metavar="FILE", type=Path, help="the text to train on (default: a built-in one)")
    demo.add_argument(
        "--mesh", type=_mesh, default="fsdp=2,cp=2", help="sizes of dp, fsdp and cp (default: %(default)s)"
    )
    demo.add_argument("--seq-len", type=_positive, default=127, help="tokens per sequence (default: %(default)s)")
    demo.add_argument("--steps", type=_positive, help="AdamW steps (default: 10, or 3 with --model)")
    options = parser.parse_args(argv)
    try:
        steps = options.steps or (3 if options.model else 10)
        return 0 if run_demo(options.model, options.text, options.mesh, options.seq_len, steps) else 1
    except (DemoError, MeshwrightError) as error:
        print(f"meshwright: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _mesh(text: str) -> Mesh:
    sizes = {}
    for part in text.split(","):
        axis, equals, size = (word.strip() for word in part.partition("="))
        if not equals or axis not in ("dp", "fsdp", "cp") or axis in sizes:
            raise argparse.ArgumentTypeError(f"{text!r} must give dp, fsdp or cp, once each, as in fsdp=2,cp=2")
        sizes[axis] = _positive(size)
    return Mesh(sizes)
