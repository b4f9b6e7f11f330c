"""The note on an allocator's error. It counts a whole process, so each case has a real one."""

import gc
import re
from functools import partial

import pytest
import torch
from torch import nn

import meshwright as mw

WIDTH, CLASSES, TOKENS, BLOCKS = 256, 2000, 512, 4


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Tanh()) for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES, False)
        self.fails_in, self.fail = None, exhaust

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        if self.fails_in == "blocks":
            self.fail()
        logits = self.head(x)
        if self.fails_in == "loss":
            self.fail()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.fails_in == "backward":
            loss.register_hook(self.fail)
        return loss


def sizes_in(note):
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    found = re.findall(r"(?m)^  (\w+(?: \w+)?) +([\d.]+) (\w+)", note)
    found += [("logits", *re.search(r"with ([\d.]+) (\w+) of logits", note).groups())]
    return {name: float(number) * units[unit] for name, number, unit in found}


def note_of(wrapper, where, **options):
    """Fail in a second step, on the first two ranks. Then train on, as a search for the batch size does."""
    if mw.rank() >= 2:
        return None
    gc.collect()
    gc.freeze()  # That hides what earlier tests have left in this process.
    try:
        model = wrapper(Model(), mw.Mesh({"fsdp": 2}), **options)
        optimizer = torch.optim.AdamW(model.parameters())
        ids = torch.zeros(2 if wrapper is mw.parallelize else 1, TOKENS, dtype=torch.long)

        def step():
            optimizer.zero_grad()
            model(ids, ids).backward()
            optimizer.step(exhaust if model.fails_in == "step" else None)

        step()
        model.fails_in = where
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as error:
            step()
        model.fails_in = None
        step()
        [note] = error.value.__notes__
        return note
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("wrapper", [mw.parallelize, mw.fully_shard])
@pytest.mark.parametrize("where", ["blocks", "loss", "backward", "step"])
def test_the_note_says_what_the_memory_held_and_what_would_help(wrapper, where, four_processes):
    note = four_processes(note_of, wrapper, where)[0]
    sizes, ends, logits = sizes_in(note), 2 * 4 * CLASSES * WIDTH, 4 * TOKENS * CLASSES
    shards = (ends + 4 * BLOCKS * WIDTH**2) / 2
    during, option = {
        "blocks": ("forward", "recompute=True"),
        "loss": ("forward", "fused_loss=True"),
        "backward": ("backward", "fused_loss=True"),
        "step": ("the optimizer's step", "an optimizer with less state"),
    }[where]
    assert f"ran out in {during}." in note and f"would help most is {option}" in note
    expected = {
        "parameters": shards,
        "gradients": shards * (where == "step"),
        "optimizer state": 2 * shards,
        "logits": logits * (where in ("loss", "backward")),
    }
    assert {name: sizes[name] for name in expected} == pytest.approx(expected, rel=0.03)
    if where == "step":
        assert sizes["gathered parameters"] == 0 and sizes["activations"] < 2**16
    else:
        assert 0.97 * ends / (2 if where == "backward" else 1) <= sizes["gathered parameters"] <= 2 * shards
        assert sizes["activations"] - sizes["logits"] >= 0.95 * 4 * TOKENS * WIDTH * (BLOCKS + 1)


def test_an_option_that_is_on_is_not_advised(four_processes):
    note = four_processes(partial(note_of, mw.parallelize, "blocks", recompute=True, fused_loss=True))[0]
    assert "recompute" not in note and "fused_loss" not in note


def test_only_an_allocators_error_gets_the_note_and_nothing_is_sent():
    def program(error):
        def fail():
            nonlocal before
            before = mw.counters()
            raise error

        model, ids, before = mw.parallelize(Model(), mw.Mesh({"fsdp": 2})), torch.zeros(2, 1, dtype=torch.long), None
        model.fails_in, model.fail = "loss", fail
        with pytest.raises(RuntimeError) as caught:
            model.forward(ids, ids)
        assert caught.value is error and (mw.counters() - before).messages_sent == 0
        return len(getattr(error, "__notes__", ()))

    text = "CUDA out of memory. Tried to allocate 2.00 GiB."
    assert mw.simulate(lambda: program(torch.OutOfMemoryError(text)), 2) == [1, 1]
    assert mw.simulate(lambda: program(RuntimeError("another fault")), 2) == [0, 0]


@pytest.mark.long
def test_an_optimizers_step_still_compiles():
    graphs = []
    mw.simulate(lambda: mw.parallelize(nn.Linear(2, 2), mw.Mesh({"dp": 1}))(torch.ones(1, 2)).shape, 1)
    optimizer = torch.optim.SGD([x := nn.Parameter(torch.ones(2))], 0.5)
    x.grad = torch.ones(2)
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)()
    assert graphs and x.tolist() == [0.5, 0.5]
