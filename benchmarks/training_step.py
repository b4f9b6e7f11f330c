"""A training step (forward, backward, AdamW) against FSDP2 and torch's tensor parallelism, and its peak memory."""

import ctypes
import os
import sys
from functools import partial
from pathlib import Path

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, parallel
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, logging

import meshwright as mw
from benchmarks.timing import race

MODEL, RANKS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 256
FSDP, TP = mw.Mesh({"fsdp": RANKS}), mw.Mesh({"tp": RANKS})


def smollm():
    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()


def even_llama():
    """SmolLM2's shape with head counts that torch can split, and an untied head."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 72, "tie_word_embeddings": False}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **sizes), dtype=torch.float32).train()


def small_llama(layers=8):
    """So small that Python sets the pace, as it does on a fast GPU."""
    sizes = {"hidden_size": 48, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes)).train()


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def with_torchs_tp(model):
    columns = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
    plan = {f"model.layers.*.{name}_proj": parallel.ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}_proj": parallel.RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan["model.embed_tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = parallel.ColwiseParallel(output_layouts=Replicate())
    return parallel.parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)


CONTENDERS = {
    "FSDP2": (lambda: with_fsdp2(smollm()), True),
    "fully_shard": (lambda: mw.fully_shard(smollm(), FSDP), True),
    "parallelize": (lambda: mw.parallelize(smollm(), FSDP), False),
    "torch's tensor parallel": (lambda: with_torchs_tp(even_llama()), False),
    "parallelize, tp": (lambda: mw.parallelize(even_llama(), TP), False),
}


def step(model, optimizer, ids):
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def step_of(name, contenders=CONTENDERS):
    build, own = contenders[name]
    batch, model = torch.randint(49152, (RANKS, TOKENS), generator=torch.Generator().manual_seed(0)), build()
    ids = batch[mw.rank()].unsqueeze(0) if own else batch
    return partial(step, model, torch.optim.AdamW(model.parameters(), lr=1e-5), ids)


def seconds(*names):
    return dict(zip(names, race([step_of(name) for name in names], repeats=5), strict=True))


def small_seconds():
    models, ids = (with_fsdp2(small_llama()), mw.fully_shard(small_llama(), FSDP)), torch.randint(256, (1, 16))
    return race([partial(step, model, torch.optim.AdamW(model.parameters()), ids) for model in models], 100, 5)


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_bytes(name):
    """The most resident memory in a second step. Loading the model and the first step's set-up do not count."""
    run = step_of(name)
    run()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return status("VmHWM")


def growth(wrap):
    """Resident memory after 20 steps of a small model, and after 200."""
    config = AutoConfig.from_pretrained(
        MODEL, hidden_size=36, intermediate_size=64, num_hidden_layers=2, vocab_size=256
    )
    model, found = wrap(AutoModelForCausalLM.from_config(config, dtype=torch.float32), FSDP), []
    optimizer = torch.optim.AdamW(model.parameters())
    for steps in (20, 180):
        for _ in range(steps):
            step(model, optimizer, torch.randint(256, (2, 16)))
        found.append(status("VmRSS"))
    return found


def growths():
    return {wrap.__name__: growth(wrap) for wrap in (mw.fully_shard, mw.parallelize)}


if __name__ == "__main__":
    parts = sys.argv[1:] or ["small", "sharded", "tp", "memory"]
    if "small" in parts:
        theirs, ours = mw.launch(small_seconds, RANKS)[0]
        print(
            f"A Llama of 8 layers and width 48 on {RANKS} x 16 tokens: fully_shard takes {ours / theirs:.2f}x", end=""
        )
        print(f" FSDP2's time ({ours * 1000:.0f} ms against {theirs * 1000:.0f})", flush=True)
    if {"sharded", "tp"} & set(parts):
        print(f"A step of {MODEL} on {RANKS} x {TOKENS} tokens: the peer's time over each (higher is better)")
    for names in [
        names for part, names in [("sharded", [*CONTENDERS][:3]), ("tp", [*CONTENDERS][3:])] if part in parts
    ]:
        times = mw.launch(seconds, RANKS, *names)[0]
        for name, time in times.items():
            print(f"  {name}: {times[names[0]] / time:.2f}x ({time:.2f} s)", flush=True)
    if "memory" in parts:
        # Freed blocks go back to the system at once, so the figures are those of live memory.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
        for name in [*CONTENDERS][:2]:
            print(
                f"Peak memory of a rank, {name}: {max(mw.launch(peak_bytes, RANKS, name)) / 2**20:.0f} MiB", flush=True
            )
        for name, (early, late) in mw.launch(growths, RANKS)[0].items():
            print(f"A small model under {name}: {early / 2**20:.1f} MiB after 20 steps, {late / 2**20:.1f} after 200")
