"""A training step (forward, backward, AdamW) against FSDP2."""

from functools import partial

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, logging

import meshwright as mw
from benchmarks.timing import race

MODEL, RANKS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 256


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def step(model, optimizer, ids):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def measure():
    logging.disable_progress_bar()
    batch, mesh = torch.randint(49152, (RANKS, TOKENS)), mw.Mesh({"fsdp": RANKS})
    own = batch[mw.rank()].unsqueeze(0)
    contenders = {
        "FSDP2": (with_fsdp2, own),
        "fully_shard": (partial(mw.fully_shard, mesh=mesh), own),
        "parallelize": (partial(mw.parallelize, mesh=mesh), batch),
    }
    steps = []
    for wrap, ids in contenders.values():
        model = wrap(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train())
        steps.append(partial(step, model, torch.optim.AdamW(model.parameters(), lr=1e-5), ids))
    return dict(zip(contenders, race(steps, repeats=5), strict=True))


if __name__ == "__main__":
    print(f"A step of {MODEL}, {TOKENS} tokens on each of {RANKS} ranks: FSDP2's time over each (higher is better)")
    seconds = mw.launch(measure, RANKS)[0]
    for name, time in seconds.items():
        print(f"  {name}: {seconds['FSDP2'] / time:.2f}x ({time:.2f} s)")
