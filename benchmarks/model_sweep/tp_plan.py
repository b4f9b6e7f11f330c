"""The same step under transformers' own tensor parallelism, on 2 processes: the peer of the sweep's tp column."""

import os
import tempfile
import warnings
from dataclasses import asdict
from datetime import timedelta
from multiprocessing import get_context
from pathlib import Path
from queue import Empty

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.tensor import DTensor

from benchmarks.model_sweep.measure import Outcome, on_one_device
from benchmarks.model_sweep.step import difference, run_step

NO_PLAN = "no plan"
_SECONDS = 120


def with_tp_plan(kinds):
    """Yield each type with its outcome. After an error the processes are replaced, as one may be waiting."""
    left, context = list(kinds), get_context("forkserver")
    context.set_forkserver_preload([__name__])
    while left:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = context.Queue()
            ranks = [context.Process(target=_rank, args=(i, left, folder, outcomes)) for i in range(2)]
            for rank in ranks:
                rank.start()
            goes_on = True
            while left and goes_on:
                try:
                    outcome, goes_on = outcomes.get(timeout=_SECONDS)
                except Empty:
                    outcome, goes_on = asdict(Outcome(f"no result in {_SECONDS} s")), False
                yield left.pop(0), outcome
            for rank in ranks:
                rank.kill()
                rank.join()


def _rank(rank, kinds, folder, outcomes):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    store = Path(folder, "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=_SECONDS))
    report = outcomes.put if rank == 0 else lambda _: None
    for kind in kinds:
        try:
            report((asdict(_measure(kind, Path(folder, kind))), True))
        except Exception as error:
            return report((asdict(Outcome(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")), False))


def _measure(kind, folder):
    model, batch, expected = on_one_device(kind)
    # Many have a plan for their head, and for none of their blocks.
    if not any("*" in name for name in getattr(model, "tp_plan", None) or ()):
        return Outcome(NO_PLAN)
    model.save_pretrained(folder)
    dist.barrier()
    options = {"distributed_config": hf.DistributedConfig(tp_size=2), "dtype": torch.float32}
    split = type(model).from_pretrained(folder, **options).train(model.training)
    step = run_step(split, batch, _whole)
    return Outcome(difference(step.tensors, expected.tensors), step.flops / expected.flops)


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x
