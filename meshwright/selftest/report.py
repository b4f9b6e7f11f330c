"""Prints the results as a table, or as JSON."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from meshwright.base.terminal import Terminal
from meshwright.selftest.check import CheckResult

_COLOURS = {"passed": "green", "failed": "bold red"}


@dataclass(frozen=True)
class SelftestReport:
    machine: dict[str, Any]
    results: dict[str, CheckResult]

    @property
    def passed(self) -> bool:
        return all(result.status in ("passed", "skipped") for result in self.results.values())

    def print_json(self) -> None:
        checks = [{"name": name, **asdict(result)} for name, result in self.results.items()]
        for check in checks:
            if check["error"] == math.inf:  # JSON has no such number.
                check["error"] = None
        print(json.dumps({"passed": self.passed, "machine": self.machine, "checks": checks}, indent=2))

    def print_table(self) -> None:
        numbers = (Column(name, justify="right", no_wrap=True) for name in ("error", "limit", "time", "torch's"))
        columns = Column("check", no_wrap=True), Column("result", no_wrap=True), *numbers, Column("", overflow="fold")
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name, x in self.results.items():
            errors = ("" if error is None else f"{error:.1e}" if error else "0" for error in (x.error, x.tolerance))
            times = ("" if seconds is None else f"{seconds * 1e3:,.2f} ms" for seconds in (x.seconds, x.torch_seconds))
            table.add_row(name, Text(x.status, _COLOURS.get(x.status, "dim")), *errors, *times, x.note)
        console = Terminal(width=max(Terminal().width, 120) if Terminal().is_terminal else 170)
        for name, value in self.machine.items():
            console.print(f"{name:>12}: {'none' if value is None else value}")
        console.print(table)
        counts = Counter(result.status for result in self.results.values())
        console.print(", ".join(f"{count} {status}" for status, count in counts.items()))
