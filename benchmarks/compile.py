"""Compiled training steps against eager ones, against plain torch's host time, and against torch's compiled ones."""

import os
import statistics
import sys
import tempfile
import time
from functools import partial

import torch

import meshwright as mw
from benchmarks.timing import race
from benchmarks.training_step import (
    FSDP,
    RANKS,
    TP,
    even_llama,
    small_llama,
    smollm,
    step,
    step_of,
    with_fsdp2,
    with_torchs_tp,
)
from meshwright.comm.communicator import Communicator
from meshwright.comm.world import this_thread

REPLAY = {"backend": "aot_eager", "fullgraph": True}


def forward_and_backward(model, ids):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


def small_seconds():
    models, ids = [mw.parallelize(small_llama(), TP, compile=on) for on in (False, REPLAY)], torch.randint(256, (2, 16))
    steps = [partial(step, model, torch.optim.AdamW(model.parameters()), ids) for model in models]
    return race([*steps, *(partial(forward_and_backward, model, ids) for model in models)], 50, 5)


class NoTransport(Communicator):
    """Rank 0 of a job in which every message arrives at once, as zeros."""

    def share_text(self, text, ranks, tag):
        return {text: list(ranks)}

    def _start(self, sends, receives, tag, group):
        for _, data in receives:
            data.zero_()
        return lambda: None

    def _start_collective(self, call, tag, group, nbytes):
        raise NotImplementedError


HOST_CASES = {
    "tp=2": partial(mw.parallelize, mesh=TP),
    "fsdp=2": partial(mw.parallelize, mesh=FSDP),
    "cp=2": partial(mw.parallelize, mesh=mw.Mesh({"cp": RANKS})),
    "fully_shard": partial(mw.fully_shard, mesh=FSDP),
}


def host_seconds(wraps, repeats=30):
    """The CPU time that one more layer adds to forward and backward, from models of 2 and of 8 layers."""
    torch.set_num_threads(1)
    this_thread.simulated, ids = NoTransport(0, RANKS), torch.randint(256, (2, 16))
    try:
        models = [wrap(small_llama(layers)) for wrap in wraps for layers in (2, 8)]
        seconds = [[] for _ in models]
        for _ in range(4 + repeats):
            for model, found in zip(models, seconds, strict=True):
                start = time.thread_time()
                forward_and_backward(model, ids)
                found.append(time.thread_time() - start)
    finally:
        this_thread.simulated = None
    medians = [statistics.median(found[4:]) for found in seconds]
    return [(deep - shallow) / 6 for shallow, deep in zip(medians[::2], medians[1::2], strict=True)]


def with_compiled_layers(model):
    for layer in model.model.layers:
        layer.compile()
    return model


def with_torchs_compiled_tp(model):
    """The copy waits for the embedding's all-reduce. Given a pending one, a compiled layer fails in backward."""
    with_torchs_tp(model).model.embed_tokens.register_forward_hook(lambda layer, args, out: out.clone())
    return with_compiled_layers(model)


CONTENDERS = {
    "FSDP2": (lambda: with_fsdp2(with_compiled_layers(smollm())), True),
    "fully_shard": (lambda: mw.fully_shard(smollm(), FSDP, compile=True), True),
    "parallelize": (lambda: mw.parallelize(smollm(), FSDP, compile=True), False),
    "torch's tensor parallel": (lambda: with_torchs_compiled_tp(even_llama()), False),
    "parallelize, tp": (lambda: mw.parallelize(even_llama(), TP, compile=True), False),
}


def inductor_seconds(names, repeats, warmups):
    return race([step_of(name, CONTENDERS) for name in names], repeats, warmups)


def with_empty_cache(*args):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        return mw.launch(inductor_seconds, RANKS, *args, timeout=1800)[0]


if __name__ == "__main__":
    parts = sys.argv[1:] or ["small", "host", "sharded", "tp"]
    if "small" in parts:
        times = mw.launch(small_seconds, RANKS)[0]
        for name, eager, compiled in [("A step", *times[:2]), ("Forward and backward", *times[2:])]:
            print(
                f"{name} at tp=2, compiled: {compiled / eager:.2f}x the eager time ({eager * 1000:.0f} ms)", flush=True
            )
    if "host" in parts:
        wraps = [partial(wrap, compile=on) for wrap in HOST_CASES.values() for on in (False, REPLAY)]
        plain, *times = host_seconds([lambda model: model, *wraps])
        print(f"Host time per layer, as a multiple of plain torch's {plain * 1000:.2f} ms")
        for name, eager, compiled in zip(HOST_CASES, times[::2], times[1::2], strict=True):
            print(f"  {name}: {eager / plain:.1f}x eager, {compiled / plain:.1f}x compiled", flush=True)
    for part, names in [("sharded", [*CONTENDERS][:3]), ("tp", [*CONTENDERS][3:])]:
        times = with_empty_cache(names, 9, 2) if part in parts else ()
        for name, later in zip(names, times, strict=False):
            first = 2 * with_empty_cache([name], 2, 0)[0]  # Alone, so that none profits from another's compiling.
            ratio = times[0] / later
            print(f"{name} with Inductor: {ratio:.2f}x ({later:.2f} s), first two steps {first:.0f} s", flush=True)
