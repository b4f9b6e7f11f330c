"""Writes a command's output file, or says why it cannot."""

from pathlib import Path

from meshwright.base.errors import MeshwrightError


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise MeshwrightError(f"Cannot write {path}: {error.strerror}.") from None
