"""Kills a rank at chosen lines of a save, or fills its disk, and then loads what is there.

It runs as a program of its own, which forks every rank, so that torch is imported once. The surviving rank waits for
seconds before it gives its peer up, so many trials run side by side, each series in a folder of its own.
"""

import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.checkpoint import commit, save, storage
from tests.checkpoint.runs import holding

WATCHED = {module.__file__ for module in (commit, save, storage)}
SERIES = 32
"""This many series of trials run at once."""
CASES = [(0, False), (1, False), (0, True), (1, True)]
"""Each case names the rank that fails, and says whether the save runs in the background."""
ROWS = torch.arange(8000.0).view(8, 1000)


def save_with_fault(folder, number, rank, victim, background, line, room, survives):
    store = dist.FileStore(str(folder / f"store-{number}"), 2)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=store, timeout=timedelta(seconds=60))
    layout = mw.Layout(mw.Mesh({"x": 2}), "x")
    model = holding(a=mw.distribute(ROWS + number, layout), b=mw.distribute(-ROWS - number, layout))
    seen, manifest = set(), folder / "run" / "meshwright.json"
    old = manifest.read_bytes() if line == "commit" else None

    def trace(frame, event, _):
        if frame.f_code.co_filename not in WATCHED:
            return None
        seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno))
        if len(seen) == line or (old and manifest.read_bytes() != old):
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if rank == victim and room:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN if survives else signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    elif rank == victim:
        sys.settrace(trace)
        threading.settrace(trace)
    try:
        mw.save(folder / "run", model, extra={"number": number}, background=background).wait()
    except mw.CommunicationError:
        return 3
    except mw.CheckpointError as error:
        return 4 if "Cannot write" in str(error) and "File too large" in str(error) else 5
    if rank == victim and not line:
        (folder / "lines").write_text(json.dumps([code.co_filename for code, *_ in seen]))
    return 0


class Trials:
    def __init__(self, folder):
        self.folder, self.number, self.stored = folder, 0, None
        folder.mkdir()
        self.run(0)

    def run(self, victim, background=False, line=None, room=None, survives=False):
        """Return the exit codes of the victim and the other rank, and whether the old or the new save is there."""
        self.number += 1
        children = []
        for rank in (victim, 1 - victim):
            if not (child := os.fork()):
                code = 1
                try:
                    code = save_with_fault(self.folder, self.number, rank, victim, background, line, room, survives)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(code)
            children.append(child)
        codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        model = holding(a=torch.zeros_like(ROWS), b=torch.zeros_like(ROWS))
        found = mw.load(self.folder / "run", model)["number"]
        assert found in (self.stored, self.number) and (0 not in codes or found == self.number), (codes, line)
        assert model.a.equal(ROWS + found) and model.b.equal(-ROWS - found)
        self.stored = found
        return codes, "new" if found == self.number else "old"


def count_lines(folder, victim, background):
    """Return how many lines of the watched files a save runs on the victim."""
    assert Trials(folder).run(victim, background) == ([0, 0], "new")
    files = json.loads((folder / "lines").read_text())
    assert set(files) == WATCHED, f"A save runs no line of {WATCHED - set(files)}, so no rank would be killed there."
    return len(files)


def kill_at(folder, victim, background, lines):
    trials, outcomes = Trials(folder), Counter()
    for line in lines:
        codes, outcome = trials.run(victim, background, line)
        # Which rank commits is a race, so a run may have fewer lines than the one that was counted.
        assert codes[0] in (-signal.SIGKILL, 0) and codes[1] in (0, 3), (codes, line)
        outcomes[f"{'killed' if codes[0] else 'spared'}, {outcome}"] += 1
    assert trials.run(victim, background) == ([0, 0], "new")
    assert len(os.listdir(folder / "run")) == 2, "What killed saves leave is removed."
    return outcomes


def fill_the_disk(folder, victim, background):
    trials = Trials(folder)
    codes, killed = trials.run(victim, background, room=20_000)
    assert codes == [-signal.SIGXFSZ, 3], codes
    codes, survived = trials.run(victim, background, room=20_000 if background else 100, survives=True)
    assert codes == [4, 4], codes
    assert len(os.listdir(folder / "run")) == 2, "A failed save gives its room back."
    return Counter([f"killed in a write, {killed}", f"full, {survived}"])


def main(folder, points):
    assert all(map(os.path.isfile, WATCHED)), WATCHED
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    series, stride = [], SERIES // len(CASES)
    for number, case in enumerate(CASES):
        count = count_lines(folder / f"count-{number}", *case)
        lines = [*sorted({1 + count * i // points for i in range(points)}), "commit"]
        series += [(kill_at, *case, lines[first::stride]) for first in range(stride)]
    series += [(fill_the_disk, *case) for case in CASES]
    with ProcessPoolExecutor(SERIES, multiprocessing.get_context("fork")) as pool:
        running = [pool.submit(run, folder / str(number), *rest) for number, (run, *rest) in enumerate(series)]
        print(json.dumps(sum((each.result() for each in running), Counter())))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
