"""Runs the checks on all ranks, and brings them to one verdict even if some are stuck.

The checks run in a second thread. The main one only talks to the store, so it can always report and leave.
"""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.comm.settings import timeout_of
from meshwright.selftest import attention, collectives, machine, timings, training
from meshwright.selftest.check import Check, CheckResult, CheckSetup, attempt, severity
from meshwright.selftest.report import SelftestReport
from meshwright.selftest.store_channel import StoreChannel


def checks() -> dict[str, Check]:
    """Return all checks in order. Later ones rely on what earlier ones test."""
    return collectives.checks() | attention.checks() | training.checks() | timings.checks()


def selftest(folder: Path | None, show: Callable[[SelftestReport], None]) -> int:
    """Run every check, have rank 0 show the report, and return the exit status, which is the same on all ranks.

    After a failure in a job of several ranks, or with a check that is stuck, this ends the process with 1 instead:
    closing the connections could wait for ever.
    """
    # NCCL ends the process without a report when the whole timeout has passed.
    seconds = timeout_of(None).total_seconds() / 2
    with machine.connected() as device:
        assert dist.group.WORLD is not None
        if mw.rank():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would not run during a wait for rank 0.
        try:
            channel = StoreChannel(dist.group.WORLD.get_group_store(), seconds)
            with redirect_stdout(sys.stderr):
                report, stuck = _run(channel, device, folder)
        except KeyboardInterrupt:
            _leave(130)
        except dist.DistError as error:
            print(f"meshwright: rank {mw.rank()} has lost rank 0 or the job's store: {error}", file=sys.stderr)
            _leave(1)
        if must_leave := stuck or (not report.passed and mw.world_size() > 1):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun sends it as soon as one rank has exited with 1.
        if not mw.rank():
            show(report)
            sys.stdout.flush()
        # Nobody exits before the report is out, and rank 0, which may hold the store, not before all know the verdict.
        with suppress(dist.DistError):
            channel.post("end", None, alarm=True)
            channel.broadcast("end", partial(channel.collect, "end"))
        if must_leave:
            _leave(1)
    return 0 if report.passed else 1


def _run(channel: StoreChannel, device: torch.device, parent: Path | None) -> tuple[SelftestReport, bool]:
    """Run the checks. Return the report, and whether this rank is still stuck inside one."""
    torch.set_float32_matmul_precision("highest")
    # Each thread has a current GPU of its own.
    worker = ThreadPoolExecutor(1, initializer=partial(torch.cuda.set_device, device) if device.index else None)
    with _new_folder(channel, parent) as folder:
        tf32 = machine.uses_tf32(device)
        channel.post("start", [machine.host(), os.path.isdir(folder), machine.facts(device, tf32)])
        facts, shared = channel.broadcast("start", partial(_summary, channel))
        setup, todo = CheckSetup(device, folder if shared else None, tf32), checks()
        results = {name: CheckResult("not run") for name in todo}
        for number, (name, check) in enumerate(todo.items(), 1):
            if not mw.rank():  # If a check kills the process, only this says which.
                print(f"[{number}/{len(todo)}] {name}", flush=True)
            work = worker.submit(_attempt_and_post, channel, name, check, setup)
            result, goes_on = channel.broadcast(name, partial(_verdict, channel, name))
            results[name] = CheckResult(**result)
            if not goes_on:
                break
    worker.shutdown(wait=False)
    return SelftestReport(facts, results), not goes_on and not wait([work], timeout=1).done


@contextmanager
def _new_folder(channel: StoreChannel, parent: Path | None) -> Iterator[Path]:
    """Give all ranks a temporary folder, which rank 0 makes and removes."""

    def make() -> tuple[str, str]:
        try:
            return os.path.abspath(tempfile.mkdtemp(prefix="meshwright-selftest-", dir=parent)), ""
        except OSError as error:
            return (
                "",
                f"Cannot write in {parent or 'a temporary folder'}: {error.strerror}. Name another with --folder.",
            )

    path, problem = channel.broadcast("folder", make)
    if problem:
        raise mw.MeshwrightError(problem)
    try:
        yield Path(path)
    finally:
        if not mw.rank():
            shutil.rmtree(path, ignore_errors=True)


def _summary(channel: StoreChannel) -> tuple[dict[str, Any], bool]:
    """Return the job's facts, with every value that some rank has, and whether all ranks see the folder."""
    hosts, sees, facts = zip(*channel.collect("start").values(), strict=True)
    values = {name: " | ".join(dict.fromkeys(x[name] for x in facts if x[name])) or None for name in facts[0]}
    return {"ranks": mw.world_size(), "hosts": len(set(hosts)), **values}, all(sees)


def _attempt_and_post(channel: StoreChannel, name: str, check: Check, setup: CheckSetup) -> None:
    before = mw.counters()
    result, raised, fatal = attempt(check, setup)
    traffic = mw.counters() - before
    post = {"result": asdict(result), "raised": raised, "fatal": fatal}
    channel.post(name, post | {"surplus": traffic.bytes_sent - traffic.bytes_received}, alarm=bool(raised))


def _verdict(channel: StoreChannel, name: str) -> tuple[dict[str, Any], bool]:
    """Return the worst rank's result with the slowest rank's times, and whether the next check can run.

    After an exception it can only if all ranks raised in the same place, and left no message without a receiver.
    """
    posts = channel.collect(name)
    results = {rank: CheckResult(**post["result"]) for rank, post in posts.items()}
    missing = [rank for rank in range(mw.world_size()) if rank not in posts]
    raisers = [rank for rank, post in posts.items() if post["raised"]]
    if missing or len({post["raised"] for post in posts.values()}) > 1:
        # A rank that lost a peer only suffers from what that peer did.
        first = min(raisers, key=lambda rank: posts[rank]["fatal"], default=None)
        notes = [] if first is None else [f"rank {first}: {results[first].note}"]
        notes += [f"{_named(missing)} did not finish"] if missing else []
        notes += [] if raisers else [f"the limit is {channel.seconds:g} s, half of MESHWRIGHT_TIMEOUT"]
        return asdict(CheckResult("failed", note="; ".join(notes))), False
    if raisers:
        in_flight = sum(post["surplus"] for post in posts.values())
        safe = not in_flight and not any(post["fatal"] for post in posts.values())
        return asdict(results[0] if safe else replace(results[0], status="failed")), safe
    worst = max(results.values(), key=lambda result: severity(result.error or 0, result.tolerance or 0))
    if wrong := [rank for rank, result in results.items() if result.status == "failed"]:
        worst.note += f" on {_named(wrong)}"
    if worst.seconds is not None:
        worst.seconds = max(result.seconds or 0 for result in results.values())
        worst.torch_seconds = max(result.torch_seconds or 0 for result in results.values())
    return asdict(worst), True


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _leave(status: int) -> NoReturn:
    sys.stderr.flush()
    os._exit(status)
