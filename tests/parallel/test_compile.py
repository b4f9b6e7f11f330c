"""With `compile`, each unit runs as one graph. It gives the eager result, and sends the same messages."""

import pickle
import re
import warnings
from math import prod

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.parallel.families import assert_same_step, batch_for, build, step
from tests.parallel.stacks import PAIR, Stack, mlp
from tests.parallel.training import gradients, whole

WHOLE = {"backend": "aot_eager", "fullgraph": True}


def graphs():
    return counters["stats"]["unique_graphs"]


def padded(batch, amount):
    rows, length = batch["input_ids"].shape
    return batch | {
        "attention_mask": (torch.arange(length) < length - (torch.arange(rows)[:, None] + amount) % 3).long()
    }


def packed(batch):
    length = batch["input_ids"].shape[1]
    return batch | {"position_ids": torch.arange(length)[None] % 4, "use_cache": False}


def steps(model, sizes, batches, options, wrap=mw.parallelize):
    """Each step's results, and all that was sent."""
    torch.manual_seed(0)
    wrap(model, mw.Mesh(sizes), **options)
    found = []
    with mw.trace() as trace:
        for batch in batches:
            model.zero_grad()
            found.append(step(model, batch))
    return (
        found,
        [(re.sub(r" in \w+Backward\d?", "", event.operator), event.bytes_received) for event in trace.events],
        mw.counters(),
    )


def compare(model, sizes, batches, wrap=mw.parallelize, compile=WHOLE, **options):
    compiled, eager = (
        mw.simulate(steps, prod(sizes.values()), model, sizes, batches, options | {"compile": on}, wrap)
        for on in (compile, False)
    )
    for ours, theirs in zip(compiled, eager, strict=True):
        if "compute_dtype" in options:
            torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
        assert_same_step(ours[0], theirs[0])
        assert ours[1] == theirs[1]
        assert ours[2] == theirs[2]
    return compiled[0][0]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("Llama", {"fsdp": 2, "cp": 2}, {}),
        slow("Llama", {"tp": 3}, {"sequence_parallel": True}),
        slow("Qwen3-MoE", {"ep": 2}, {}),
        slow("Llama", {"tp": 2, "cp": 2}, {"recompute": True}),
        slow("Gemma2", {"tp": 2, "cp": 2}, {}),
        slow("GPT-2", {"dp": 2, "tp": 2}, {}),
        slow("GptOss", {"ep": 2, "tp": 2}, {}),
        slow("BERT", {"cp": 2}, {}),
    ],
    ids=str,
)
def test_families_give_one_devices_step_and_the_eager_messages(family, sizes, options):
    model, batch = build(family), batch_for(family)
    batches = [batch, batch, padded(batch, 0), padded(batch, 1)]
    found = compare(model, sizes, batches, **options)
    assert_same_step(found[-1], step(model, batches[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
def test_new_lengths_and_masks_make_no_new_graphs(wrap):
    batches = [padded(batch_for("Qwen3", length=5 + 2 * (i % 5)), i) for i in range(10)]
    before = graphs()
    compare(build("Qwen3", num_hidden_layers=3), {"cp" if wrap is mw.parallelize else "fsdp": 2}, batches, wrap)
    assert 1 <= graphs() - before <= 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Qwen3-MoE", "GptOss"])
def test_under_fully_shard_the_parts_around_the_experts_are_compiled(family):
    model, batches = build(family), [batch_for(family, length=length) for length in (6, 6, 9)]
    batches[1] = {name: x.flip(1) for name, x in batches[1].items()}
    found = compare(model, {"fsdp": 2}, batches, mw.fully_shard)
    assert_same_step(found[-1], step(model, batches[-1]))


@pytest.mark.slow
def test_dropout_packing_and_a_compute_dtype():
    model = build("GPT-2", resid_pdrop=0.2, attn_pdrop=0.1).float().train()
    batch = packed(batch_for("GPT-2"))
    first, second, _ = compare(model, {"cp": 2, "tp": 2}, [batch] * 3, compute_dtype=torch.bfloat16)
    assert first["loss"] != second["loss"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_several_compiled_blocks(reentrant):
    def program(model, wrap):
        wrap(model)
        for _ in range(2):
            checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant).square().sum().backward()
        return gradients(model)

    model, x = Stack(mlp(), mlp()), torch.randn(3, 4)
    found = mw.simulate(program, 2, model, lambda model: mw.parallelize(model, mw.Mesh({"tp": 2}), compile=WHOLE))
    torch.testing.assert_close(found, [program(model, lambda model: model)] * 2)


def one_rank_compiles(model, batch):
    mw.parallelize(model, mw.Mesh({"tp": 2, "cp": 2}), compile=mw.rank() == 1 and WHOLE)
    for _ in range(3):
        model.zero_grad()
        found = step(model, batch)
    return found


@pytest.mark.slow
def test_on_real_processes_a_rank_that_replays_works_with_eager_ones(four_processes):
    model, batch = build("Llama"), batch_for("Llama")
    assert_same_step(four_processes(one_rank_compiles, model, batch), [step(model, batch)] * 4)


def test_generate_makes_no_graph_and_a_compiled_forward_fills_the_cache():
    def program(model, wrap):
        before, tokens = graphs(), wrap(model).generate(ids, max_new_tokens=3)
        assert mw.rank() or graphs() == before
        cache = model(ids).past_key_values
        return tokens, whole(model(ids[:, :1], past_key_values=cache).logits)

    model, ids = build("Llama").eval(), batch_for("Llama", 2, 4)["input_ids"]
    found = mw.simulate(program, 2, model, lambda model: mw.parallelize(model, mw.Mesh({"tp": 2}), compile=WHOLE))
    assert_same_step(found[0], program(model, lambda model: model))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm, self.scale, self.calls = mlp(), nn.BatchNorm1d(4), 1.0, []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.calls.append(None)
        self.count += 1
        return x + self.scale * self.norm(self.layers(x))


@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"tp": 2}], ids=str)
def test_attributes_hooks_buffers_and_side_effects_act_as_they_do_eagerly(sizes):
    def program(model, wrap):
        model = pickle.loads(pickle.dumps(wrap(model)))
        for number in range(4):
            model.blocks[1].scale = 2.0 if number > 1 else 1.0
            if number == 3:
                model.blocks[0].layers[0].register_forward_hook(lambda layer, args, out: out * 3)
            model(x + number).square().mean().backward()
        return gradients(model), list(map(whole, model.buffers())), len(model.blocks[0].calls)

    model, x = Stack(Scaled(), Scaled()).double(), torch.randn(5, 4).double()
    model.blocks[1].layers[0].weight = model.blocks[0].layers[0].weight
    found = mw.simulate(program, 2, model, lambda model: mw.parallelize(model, mw.Mesh(sizes), compile=WHOLE))
    torch.testing.assert_close(found, [program(model, lambda model: model)] * 2)


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head, self.side = mlp(), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return (hidden := self.layers(x)), self.head(hidden), self.side(x)


@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
def test_a_parameter_that_only_unused_results_come_from_gets_no_gradient(wrap):
    def program(model, wrap):
        wrap(model)
        found = []
        for used in (0, 1, 2, 0):
            model.zero_grad()
            model.call = lambda block, x, used=used: block(x)[used]
            model(x).square().mean().backward()
            found.append({name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None})
        return found

    model, x = Stack(Auxiliary(), Auxiliary()), torch.randn(4, 4)
    found = mw.simulate(program, 2, model, lambda model: wrap(model, PAIR, compile=WHOLE))
    torch.testing.assert_close(found, [program(model, lambda model: model)] * 2)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def test_a_write_to_a_parameters_data_reaches_the_shards():
    def program(model, wrap):
        wrap(model)(x).square().mean().backward()
        return gradients(model), list(map(whole, model.parameters()))

    model, x = Stack(Clamping(4, 4), Clamping(4, 4)), torch.randn(4, 4)
    with pytest.warns(match="runs eagerly.*`.data`"):
        found = mw.simulate(program, 2, model, lambda model: mw.parallelize(model, PAIR, compile={"backend": "eager"}))
    torch.testing.assert_close(found, [program(model, lambda model: model)] * 2)


class Branching(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        return out if out.sum() > 0 else -out  # The line that the warning names.


@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
def test_what_cannot_be_captured_runs_eagerly_with_one_warning(wrap):
    def program(model, **options):
        wrap(model, mw.Mesh({"fsdp": 1}), compile={"backend": "aot_eager", **options})
        return [whole(model(x)) for _ in range(2)]

    model, x = Stack(Branching(4, 4), Branching(4, 4)), torch.randn(3, 4)
    line = rf"test_compile.py:{Branching.forward.__code__.co_firstlineno + 2}: Data-dependent"
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(mw.simulate(program, 1, model)[0], [model(x)] * 2)
    [warning] = caught
    with pytest.warns(match=f"Branching runs eagerly.*{line}"):
        warnings.warn(warning.message, stacklevel=1)
    with pytest.raises(mw.UnsupportedError, match=f"fullgraph=True.*{line}"):
        mw.simulate(lambda model: program(model, fullgraph=True), 1, model)


def compiled_in_place(model):
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model, wrap: torch.compile(wrap(model), backend="aot_eager"),
        lambda model, wrap: wrap(torch.compile(model, backend="aot_eager")),
        lambda model, wrap: compiled_in_place(wrap(model)),
        lambda model, wrap: wrap(compiled_in_place(model)),
        lambda model, wrap: (compiled_in_place(wrap(model).blocks[0]), model)[1],
    ],
)
@pytest.mark.parametrize("wrap", [mw.parallelize, mw.fully_shard])
def test_the_users_own_torch_compile_is_right_and_gets_a_warning(prepare, wrap):
    def program(model, call=None):
        call = call or prepare(model, lambda model: wrap(model, PAIR))
        for _ in range(2):
            call(x).square().mean().backward()
        return gradients(model)

    model, x = Stack(mlp(), mlp()), torch.randn(4, 4)
    with pytest.warns(match="compile=True"):
        found = mw.simulate(program, 2, model)
    torch.testing.assert_close(found, [program(model, model)] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("yes", "True, False or a dict"),
        ({"backed": "eager"}, "not backed"),
        ({"mode": "reduce-overhead"}, "CUDA graphs"),
        ({"backend": "cudagraphs"}, "CUDA graphs"),
        ({"options": {"triton.cudagraphs": True}}, "CUDA graphs"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(mw.LayoutError, match=message):
        mw.simulate(lambda: mw.fully_shard(mlp(), PAIR, compile=options), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "axis"), [(mw.parallelize, "tp"), (mw.fully_shard, "fsdp")])
def test_inductor(wrap, axis):
    model, before = Stack(*(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)) for _ in range(2))), graphs()

    def program(model, wrap):
        wrap(model)
        for rows in (3, 3, 5, 6, 9):
            model(torch.arange(rows * 4.0).view(rows, 4).sin().requires_grad_()).square().mean().backward()
        return gradients(model)

    found = mw.simulate(program, 2, model, lambda model: wrap(model, mw.Mesh({axis: 2}), compile={"fullgraph": True}))
    torch.testing.assert_close(found, [program(model, lambda model: model)] * 2)
    assert graphs() - before <= 8
