"""Other people's optimizers give one device's updates under both wrappers, after backward or inside it."""

import weakref
from contextlib import nullcontext
from functools import partial
from math import prod

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.integrations.optimizers.runs import start, state_bytes, stepped, tensors_in
from tests.parallel.stacks import Stack, mlp
from tests.parallel.training import tiny_llama, whole

KINDS = {
    "fused": partial(torch.optim.AdamW, lr=0.01, fused=True, amsgrad=True),
    "muon": partial(torch.optim.Muon, lr=0.01),
    "adafactor": partial(torch.optim.Adafactor, weight_decay=0.1),
    "foreach adafactor": partial(torch.optim.Adafactor, foreach=True),
    "transformers": partial(transformers.Adafactor, beta1=0.9, weight_decay=0.1),
    "trainer's": partial(transformers.Adafactor, lr=0.01, scale_parameter=False, relative_step=False),
}
SHAPES = [(12, 12), (7, 9), (1, 6), (6, 1), (2, 5, 4), (3, 4, 6), (5,), ()]
FIRST = {"x": 3, "y": 2}, ["x, y", "y*x", "x", "x, y", "x, y", "y, _, x", "x", "_"]
SECOND = {"z": 2}, ["_, z", "z", "z", "z", "z", "_, z", "z", "_"]


def run(kind, place, steps, load=None, save=None, dtype=torch.float32):
    count = 4 if kind == "muon" else None
    model = start(SHAPES[:count], place[0], place[1] and place[1][:count], dtype)
    optimizer = KINDS[kind](model)
    if load:
        mw.load(load, model, optimizer)
    loaded = state_bytes(optimizer)
    found = stepped(model, optimizer, steps)
    if save:
        mw.save(save, model, optimizer)
    if place == FIRST:  # It splits both dims of the first parameter.
        assert all(x.to_local().numel() <= x.numel() / 2 for x in tensors_in(optimizer.state[model[0]]) if x.ndim)
    assert not load or loaded == state_bytes(optimizer)
    return found, state_bytes(optimizer)


@pytest.mark.parametrize("kind", KINDS)
def test_any_layout_and_a_checkpoint_on_another_mesh(kind, tmp_path):
    mw.simulate(run, 2, kind, SECOND, range(2), None, tmp_path / "a")
    resumed = mw.simulate(run, 6, kind, FIRST, range(2, 3), tmp_path / "a", tmp_path / "b")
    assert max(held for _, held in resumed) < 0.6 * run(kind, ({}, None), range(1))[1]
    torch.testing.assert_close(resumed[-1][0], run(kind, ({}, None), range(3))[0])
    torch.testing.assert_close(*(run(kind, ({}, None), *way)[0] for way in [([3], tmp_path / "b"), (range(4),)]))


@pytest.mark.parametrize("kind", ["adafactor", "foreach adafactor", "transformers"])
def test_adafactor_sends_only_its_statistics(kind):
    def program():
        model = start([(256, 256), (256, 256), (2, 256, 256)], {"x": 2, "y": 2}, ["x, y", "y*x", "x, _, y"])
        optimizer = KINDS[kind](model)
        for x in model:
            x.grad = torch.ones_like(x)
        before = mw.counters()
        optimizer.step(lambda: 0)
        return (mw.counters() - before).bytes_received

    assert max(mw.simulate(program, 4)) < 4 * 256 * 8


def trained(model, kind, inside, sizes=None, wrapper=None, options=None):
    """Return the parameters after three steps. `inside` says how the optimizer steps in backward, if it does."""
    batches = torch.randint(101, (3, 4, 6), generator=torch.Generator().manual_seed(0))
    if sizes:
        model = wrapper(model, mw.Mesh(sizes), **options)
        batches = batches.chunk(prod(sizes.values()), 1)[mw.rank()] if wrapper is mw.fully_shard else batches
    parameters = [x for x in model.parameters() if kind != "muon" or x.ndim == 2]
    optimizers = {x: KINDS[kind]([x]) for x in parameters} if inside == "hook" else {}

    def step(x):
        optimizers[x].step()
        optimizers[x].zero_grad()

    for x in optimizers:
        x.register_post_accumulate_grad_hook(step)
    if inside == "torch":
        _apply_optimizer_in_backward(KINDS[kind], parameters, {})
    optimizer = None if inside else KINDS[kind](parameters)
    for ids in batches:

        @torch.enable_grad()
        def closure(ids=ids):
            model.zero_grad()
            model(ids, use_cache=False).logits.sin().mean().backward()

        optimizer.step(closure) if optimizer else closure()
        assert not inside or all(x.grad is None for x in parameters)
    return [whole(x) for x in parameters]


def small_llama():
    return tiny_llama(hidden_size=12, num_attention_heads=3, num_key_value_heads=3, intermediate_size=10).double()


def assert_same_updates(found, model, kind):
    first = [x.detach().clone() for x in model.parameters() if kind != "muon" or x.ndim == 2]
    for x, expected, before in zip(found, trained(model, kind, None), first, strict=True):
        # The model's norms compute in float32, and Muon rounds the gradient to bfloat16.
        assert (x - expected).norm() <= (0.03 if kind == "muon" else 1e-4) * (expected - before).norm()


LONG = pytest.mark.long
WAYS = [
    ({"fsdp": 2}, mw.fully_shard, {}),
    ({"fsdp": 2}, mw.parallelize, {"recompute": True}),
    ({"dp": 2, "fsdp": 2}, mw.fully_shard, {"reshard_after_forward": False}),
    ({"tp": 2}, mw.parallelize, {}),
    ({"dp": 2}, mw.parallelize, {"recompute": True}),
    ({"cp": 2, "tp": 2}, mw.parallelize, {}),
]
QUICK = {("transformers", None, 0), ("muon", "hook", 0), ("fused", "torch", 1)}
CASES = [(kind, inside, way) for kind in KINDS for inside in (None, "hook", "torch") for way in range(len(WAYS))]


@pytest.mark.filterwarnings("ignore:.*_apply_optimizer_in_backward")
@pytest.mark.parametrize(("kind", "inside", "way"), [x if x in QUICK else pytest.param(*x, marks=LONG) for x in CASES])
def test_a_model_with_tied_weights(kind, inside, way):
    model = small_llama()
    found = mw.simulate(trained, prod(WAYS[way][0].values()), model, kind, inside, *WAYS[way])
    assert_same_updates(found[-1], model, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "inside"), [("muon", None), pytest.param("transformers", "hook", marks=LONG)])
def test_real_processes(kind, inside, four_processes):
    model = small_llama()
    found = four_processes(trained, model, kind, inside, {"dp": 2, "fsdp": 2}, mw.fully_shard, {})
    assert_same_updates(found[-1], model, kind)


@pytest.mark.parametrize(
    ("wrapper", "options"), [(mw.fully_shard, {}), (mw.parallelize, {}), (mw.parallelize, {"recompute": True})]
)
def test_stepping_inside_backward_frees_each_gradient_while_other_units_run(wrapper, options):
    def program(model):
        model, events, memory = wrapper(model, mw.Mesh({"fsdp": 2}), **options), [], []

        def step(x):
            assert all(ref() is None for ref in memory)
            memory.append(weakref.ref(x.grad.to_local().untyped_storage()))
            torch.optim.SGD([x], 0.1).step()
            x.grad = None
            events.append("step")

        def note(module, args, out):
            out.register_hook(lambda _: events.append("backward"))

        for block in model.blocks:
            block.weight.register_post_accumulate_grad_hook(step)
            block.register_forward_hook(note)
        for _ in range(2):  # The second pass prefetches.
            events.clear()
            model(torch.ones(4, 8)).sum().backward()
        return events

    for events in mw.simulate(program, 2, Stack(*(nn.Linear(8, 8, bias=False) for _ in range(6)))):
        assert events.count("step") == 6
        assert max(events[:i].count("backward") - events[:i].count("step") for i in range(len(events))) <= 2


@pytest.mark.filterwarnings("ignore:.*_apply_optimizer_in_backward")
def test_torchs_optimizer_in_backward_must_come_after_wrapping():
    def program(model):
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {})
        mw.fully_shard(model, mw.Mesh({"fsdp": 2}))

    with pytest.raises(mw.UnsupportedError, match="after wrapping"):
        mw.simulate(program, 2, nn.Linear(2, 2))


@pytest.mark.parametrize("around", [nullcontext, mw.defer_reduction, mw.uneven_calls])
@pytest.mark.parametrize("options", [{}, pytest.param({"compile": {"backend": "aot_eager"}}, marks=LONG)])
def test_hooks_from_before_wrapping_step_a_shared_block_and_a_weight_tied_across_units(around, options):
    def program(model, sharded):
        def step(x):
            torch.optim.SGD([x], 0.1).step()
            x.grad = None

        for x in model.parameters():
            x.register_post_accumulate_grad_hook(step)
        model = mw.fully_shard(model, mw.Mesh({"fsdp": 2}), **options) if sharded else model
        for x in batches:
            with around(model) if sharded else nullcontext():
                model(x[mw.rank()] if sharded else x).square().mean().backward()
        return [whole(x) for x in model.parameters()]

    first, second, third, batches = mlp(), mlp(), mlp(), torch.randn(3, 2, 5, 4)
    third[2].weight = second[2].weight
    model = Stack(first, second, first, third, call=partial(checkpoint, use_reentrant=False))
    torch.testing.assert_close(mw.simulate(program, 2, model, True), [program(model, False)] * 2)
