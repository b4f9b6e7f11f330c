"""`meshwright selftest`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from meshwright.selftest.report import SelftestReport
from meshwright.selftest.run import selftest


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", type=Path, help="one that all hosts share, for the checkpoint (default: the temporary folder)")
    add("--json", action="store_true", help="print JSON in place of the table")
    parser.set_defaults(run=_run)


def _run(options: Namespace) -> int:
    if options.json and sys.stdout is sys.__stdout__:
        # NCCL and gloo log to file descriptor 1, at exit too. From now on only Python's stdout leads where that did.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    return selftest(options.folder, SelftestReport.print_json if options.json else SelftestReport.print_table)
