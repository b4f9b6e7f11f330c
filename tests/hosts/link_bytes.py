"""Run by torchrun on two hosts. Prints what the kernel counted on the link for each piece of work, as JSON."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw

ELEMENTS = 2**22
LLAMA = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}


def counted():
    """Both directions, once all ranks are here, and before any goes on."""
    dist.barrier()
    statistics = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics")
    total = sum(int((statistics / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
    dist.barrier()
    return total


def inter_node_bytes(work):
    before, result = counted(), work()
    return counted() - before, result


def all_gather():
    whole = torch.arange(ELEMENTS, dtype=torch.float32)
    x = mw.from_local(whole.chunk(4)[mw.rank()], mw.Layout(mw.Mesh({"x": 4}), "x"), whole.shape)
    size, result = inter_node_bytes(x.full)
    assert torch.equal(result, whole)
    return size


def reduce_scatter():
    line = mw.Mesh({"x": 4})
    x = mw.from_local(torch.full((ELEMENTS,), 1.0 + mw.rank()), mw.Layout(line, "| sum(x)"), (ELEMENTS,))
    size, result = inter_node_bytes(lambda: x.reshard(mw.Layout(line, "x")))
    assert result.to_local().eq(1 + 2 + 3 + 4).all()
    return size


def training_step():
    """The second step of a model that is wrapped and trained as in examples/finetune.py."""

    def step(model, optimizer):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def after_one_step(wrap):
        torch.manual_seed(0)
        model = wrap(LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **LLAMA)))
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        return model, optimizer

    ids = torch.arange(2 * 15).view(2, 15)
    parallel = after_one_step(lambda model: mw.parallelize(model, mw.Mesh({"fsdp": 2, "cp": 2})))
    size, loss = inter_node_bytes(lambda: step(*parallel))
    torch.testing.assert_close(loss, step(*after_one_step(lambda model: model)), rtol=1e-5, atol=0)
    return size


if __name__ == "__main__":
    works = (all_gather, reduce_scatter, training_step)
    detected = {work.__name__: work() for work in works}
    mw.set_topology(None)
    flat = {work.__name__: work() for work in works}
    if mw.rank() == 0:
        print(json.dumps({"detected": detected, "flat": flat}))
