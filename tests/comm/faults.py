"""A job of three ranks whose last one fails. Rank 0 waits for rank 1, which waits for rank 2. torchrun can run it."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import meshwright as mw


def pass_on(source):
    here, there = (mw.Layout(mw.Mesh({"x": 1}, [rank]), "_") for rank in (source, source - 1))
    shard = torch.ones(4 * (mw.rank() == source))
    return mw.from_local(shard, here, (4,)).reshard(there)


def load_batch(how):
    if how.endswith("raise"):
        raise ValueError("bad batch")
    if how.endswith("die"):
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "crash":
        ctypes.string_at(0)
    if how == "slow":
        time.sleep(float(os.environ["MESHWRIGHT_TIMEOUT"]) + 1)
        pass_on(2)
    if how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if how.endswith("stall"):
        time.sleep(600)


def job(how):
    if how == "restart":
        time.sleep(2 * (mw.rank() == int(os.environ["TORCHELASTIC_RESTART_COUNT"])))
        total = mw.ones(3, mw.Layout(mw.Mesh({"x": 3}), "x")).sum().item()
        return load_batch("raise") if os.environ["TORCHELASTIC_RESTART_COUNT"] != "2" else print(f"{total};", end="")
    if how not in ("late stall", "early raise"):
        mw.distribute(torch.ones(3), mw.Layout(mw.Mesh({"x": 3}), "x")).full()
    if mw.rank() == 2:
        return load_batch(how)
    if how.startswith("barrier"):
        return dist.barrier()
    if not how.startswith("unawaited"):
        if mw.rank() == 1:
            pass_on(2)
        pass_on(1)
    return None


if __name__ == "__main__":
    job(sys.argv[1])
