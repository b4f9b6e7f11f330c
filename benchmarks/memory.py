"""What `fused_loss` saves, and the longest sequence that fits in a fixed memory, beside FSDP2 with checkpointing.

python -m benchmarks.memory [fused] [longest]
"""

import sys
import time
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from benchmarks.training_step import RANKS, smollm, step, with_fsdp2

BUDGET = 8 * 2**30


def measured(model, ids):
    """Return the bytes that stay between steps, and a step's peak growth, received bytes and CPU seconds."""
    torch.set_num_threads(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    step(model, optimizer, ids[:, :16])
    kept = [*model.parameters(), *(x for state in optimizer.state.values() for x in state.values())]
    before, start = mw.counters(), time.process_time()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, optimizer, ids)
        seconds = time.process_time() - start
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    growth = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max().item()
    resident = sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in kept)
    return resident, growth, (mw.counters() - before).bytes_received, seconds


def tokens(length, vocabulary):
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0))


def with_and_without_fusing(axis):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    models = (LlamaForCausalLM(LlamaConfig(vocab_size=32000, **sizes)) for _ in range(2))
    wrap = partial(mw.parallelize, mesh=mw.Mesh({axis: RANKS}))
    return [measured(wrap(next(models), fused_loss=fused), tokens(4096, 32000))[1:] for fused in (False, True)]


def fsdp2_with_checkpointing():
    model = smollm()
    model.activation_checkpointing_enable({"use_reentrant": False})
    return with_fsdp2(model)


def leanest():
    return mw.parallelize(smollm(), mw.Mesh({"cp": RANKS}), fused_loss=True, recompute=True)


LENGTHS = {fsdp2_with_checkpointing: (512, 1024, 2048), leanest: (4096, 6144, 8192)}


def peak(build, length):
    return sum(measured(build(), tokens(length, 49152))[:2])


if __name__ == "__main__":
    parts = sys.argv[1:] or ["fused", "longest"]
    for axis in ("cp", "tp") if "fused" in parts else ():
        plain, fused = torch.tensor(mw.launch(with_and_without_fusing, RANKS, axis)).amax(0)
        growth, received, seconds = (fused / plain).tolist()
        print(
            f"fused_loss on {axis}=2: {growth:.3f}x the peak growth, {received:.2f}x the bytes, {seconds:.2f}x the time"
        )
    longest = []
    for build, lengths in LENGTHS.items() if "longest" in parts else ():
        peaks = [max(mw.launch(peak, RANKS, build, length)) for length in lengths]
        # The peak is the largest of several lines, so the last slope is the nearest to that at the limit.
        slope = (peaks[-1] - peaks[-2]) / (lengths[-1] - lengths[-2])
        longest.append(lengths[-1] + (BUDGET - peaks[-1]) / slope)
        found = ", ".join(f"{x / 2**20:.0f} MiB at {length}" for x, length in zip(peaks, lengths, strict=True))
        print(f"{build.__name__}: {found}; extrapolated to {longest[-1]:.0f} tokens in {BUDGET >> 30} GiB", flush=True)
    if longest:
        print(f"{longest[1] / longest[0]:.1f}x FSDP2's length")
