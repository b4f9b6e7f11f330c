"""When parameters and gradients travel, in what precision, and what that leaves in memory."""

import copy
import gc
import weakref
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import meshwright as mw
from meshwright.comm.world import communicator
from tests.layouts import bytes_moved
from tests.parallel.families import batch_for, build
from tests.parallel.stacks import PAIR, Ordered, Stack, compare, mlp
from tests.parallel.training import gradients


def logged(model, mesh=PAIR, **options):
    """The last step's starts and ends of messages, and computations of blocks, on rank 0."""

    def program(model):
        here, log = communicator(), []

        def start(sends, receives, tag, group):
            wait = type(here).start(here, sends, receives, tag, group)
            verb, *_, name = tag[0].replace('"', "").split()
            assert len({peer for peer, _ in sends}) == len(sends)
            log.append(f"{verb} {name[-1]}")
            return lambda: (log.append(f"{verb} {name[-1]} done"), wait())

        def watch(number, module, args, out):
            log.append(f"forward {number}")
            out.register_hook(lambda _: log.append(f"backward {number}"))

        for number, block in enumerate(mw.fully_shard(model, mesh, **options).blocks):
            block[0].register_forward_hook(partial(watch, number))
        here.start = start
        for _ in range(2):
            log.clear()
            model(torch.ones(1, 4)).sum().backward()
        return log

    return mw.simulate(program, mesh.size, model)[0]


def test_every_round_of_a_hybrid_reduction_has_a_backward_to_hide_behind():
    log = logged(Stack(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(5))), mw.Mesh({"dp": 2, "fsdp": 2}))
    own = [line for line in log if line.startswith(("reducing 4", "backward"))]
    assert own.count("reducing 4") > 1
    assert all(after.startswith("backward") for line, after in pairwise(own) if line == "reducing 4")


def test_a_unit_is_one_message_that_travels_while_its_neighbour_computes():
    assert ", ".join(logged(Stack(mlp(), mlp(), mlp()))) == (
        "gathering 0, gathering 0 done, gathering 1, forward 0, gathering 1 done, gathering 2, forward 1, "
        "gathering 2 done, forward 2, "
        "gathering 2, gathering 2 done, gathering 1, backward 2, reducing 2, "
        "gathering 1 done, gathering 0, backward 1, reducing 2 done, reducing 1, "
        "gathering 0 done, backward 0, reducing 1 done, reducing 0, reducing 0 done"
    )


def test_prefetching_follows_the_order_that_was_observed():
    log = logged(Ordered([2, 0, 2, 1]))
    forward = [line for line in log[: log.index("forward 1")] if "done" not in line]
    assert forward == [
        "gathering 2",
        "gathering 0",
        "forward 2",
        "gathering 2",
        "forward 0",
        "gathering 1",
        "forward 2",
    ]


@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"dp": 2, "fsdp": 2}], ids=str)
@pytest.mark.parametrize("second", [[0, 2, 1], [0], [0, 1, 2, 1]])
def test_an_order_that_changes_on_all_ranks(sizes, second):
    compare(Ordered([0, 1, 2], second), sizes)


@pytest.mark.parametrize(("wrap", "axis"), [(mw.fully_shard, "fsdp"), (mw.parallelize, "fsdp"), (mw.parallelize, "dp")])
@pytest.mark.parametrize("second", [[0, 2], [0, 1], [0, 1, 2, 0]])
def test_a_rank_that_leaves_the_recorded_order_is_named_on_all(wrap, axis, second):
    def program():
        model = wrap(Ordered([0, 1, 2], second if mw.rank() else [0, 1, 2]), mw.Mesh({axis: 3}))
        model(torch.ones(3, 4)).sum().backward()
        for _ in range(2):
            with pytest.raises(mw.CommunicationError, match=r"ranks \[0\] have '.+'; ranks \[1, 2\] have '.+'"):
                model(torch.ones(3, 4))

    mw.simulate(program, 3)


def test_a_shard_that_changes_after_its_prefetch_is_gathered_again():
    def outputs(model):
        def halve(*_):
            model.blocks[1][0].weight.detach().mul_(0.5)

        model.blocks[0][0].register_forward_hook(halve)
        return [model(torch.ones(1, 4)) for _ in range(2)]

    model = Stack(mlp(), mlp())
    torch.testing.assert_close(mw.simulate(lambda m: outputs(mw.fully_shard(m, PAIR)), 2, model)[0], outputs(model))


def test_without_reshard_after_forward_backward_gathers_nothing():
    log = logged(Stack(mlp(), mlp()), reshard_after_forward=False)
    assert [line for line in log if line.startswith("gathering") and "done" not in line] == [
        "gathering 0",
        "gathering 1",
    ]
    compare(Stack(mlp(), mlp()), wrap=partial(mw.fully_shard, reshard_after_forward=False))


@pytest.mark.parametrize(
    ("units", "count"), [(None, 2), ("blocks.*", 2), (["*.0.0", "*.0.2"], 3), (nn.Linear, 4), (["Linear"], 4), ([], 1)]
)
def test_units_by_pattern_or_class(units, count):
    assert sum(line.startswith("reducing") for line in logged(Stack(mlp(), mlp()), units=units)) == 2 * count
    compare(Stack(mlp(), mlp()), wrap=partial(mw.fully_shard, units=units))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("releases", [False, True])
def test_checkpointing_inside_a_unit_costs_no_more_bytes(reentrant, releases):
    def program(model, checkpointed):
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        mw.fully_shard(model, PAIR, reshard_after_forward=releases)
        with mw.trace() as trace:
            model(**batch_for("Llama")).loss.backward()
        return sum(event.bytes_received for event in trace.events if "gathering" in event.operator), gradients(model)

    torch.testing.assert_close(
        *(mw.simulate(program, 2, build("Llama", use_cache=False), on)[0] for on in (True, False))
    )


def test_buffers_are_reused_within_a_pass_and_gone_after_it():
    def program(model):
        storages = []
        for block in mw.fully_shard(model, PAIR).blocks:
            block[0].register_forward_hook(
                lambda layer, *_: storages.append(weakref.ref(layer.weight.untyped_storage()))
            )
        model.blocks[-1][2].register_forward_hook(lambda *_: live.append({x() and id(x()) for x in storages[-8:]}))
        live = []
        for _ in range(2):
            loss = model(torch.ones(1, 4)).sum()
            assert not any(storage() for storage in storages)
            loss.backward()
        return live, len(storages)

    live, calls = mw.simulate(
        program, 2, Stack(*(nn.Sequential(nn.Linear(4, 9000), nn.Tanh(), nn.Linear(9000, 4)) for _ in range(8)))
    )[0]
    # A block has two weights of this size. None stands for memory that was freed, and so not used again.
    assert calls == 16 and all(None not in found and len(found) <= 2 for found in live)


@pytest.mark.parametrize("wrap", [pytest.param(mw.fully_shard, marks=pytest.mark.long), mw.parallelize])
@pytest.mark.slow
def test_memory_is_flat_over_200_steps(wrap):
    def program(model):
        optimizer, sizes = torch.optim.AdamW(wrap(model, PAIR).parameters()), []
        for step in range(200):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (9, 199) and not mw.rank():
                gc.collect()
                everything = gc.get_objects()
                sizes.append((sum(type(x) is torch.Tensor for x in everything), len(everything)))
                del everything
            mw.ones(2, layout=mw.Layout(PAIR, "fsdp")).sum()  # Both ranks are at one place for each count.
        return sizes

    (tensors, objects), (later_tensors, later_objects) = mw.simulate(
        program, 2, Stack(*(nn.Linear(4, 4, bias=False) for _ in range(2)))
    )[0]
    assert later_tensors <= tensors and later_objects - objects < 190


@pytest.mark.parametrize("sizes", [{"fsdp": 3}, {"dp": 2, "fsdp": 2}], ids=str)
def test_two_micro_batches_with_deferred_reduction(sizes):
    compare(Ordered([0, 1], [0, 2]), sizes, around=mw.defer_reduction)


@pytest.mark.parametrize("wrap", [mw.fully_shard, mw.parallelize])
def test_deferred_gradients_travel_once_and_add_to_earlier_ones(wrap):
    def program(model, x):
        model = wrap(model, mw.Mesh({"dp": 2, "fsdp": 1}))
        model(x).sum().backward()
        once, received = gradients(model), bytes_moved(lambda: model(x).sum().backward())[1]

        def deferred():
            with mw.defer_reduction(model):
                for _ in range(3):
                    model(x).sum().backward()
                torch.testing.assert_close(gradients(model), {name: 2 * grad for name, grad in once.items()})

        assert bytes_moved(deferred)[1] < 1.1 * received
        torch.testing.assert_close(gradients(model), {name: 5 * grad for name, grad in once.items()})

    mw.simulate(program, 2, Stack(nn.Linear(4, 200), nn.Linear(200, 40)), torch.randn(2, 4))


def test_a_backward_for_some_parameters_is_not_deferred():
    def program(model):
        weight = mw.fully_shard(model, PAIR).blocks[0][0].weight
        with mw.defer_reduction(model):
            [grad] = torch.autograd.grad(model(torch.ones(1, 4)).sum(), [weight])
            model(torch.ones(1, 4)).sum().backward(inputs=[weight])
        assert torch.equal(weight.grad, grad)
        return [name for name, p in model.named_parameters() if p.grad is not None]

    assert mw.simulate(program, 2, Stack(mlp())) == [["blocks.0.0.weight"]] * 2


def test_autograd_grad_and_hooks_see_reduced_gradients():
    def program(model, wrap):
        seen = []
        for parameter in wrap(model).parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad))
        found = torch.autograd.grad(model(torch.ones(1, 4)).sum(), list(model.parameters()))
        assert not seen and all(p.grad is None for p in model.parameters())
        model(torch.ones(1, 4)).sum().backward()
        assert len(seen) == len(found)
        return [torch.tensor(grad.tolist()) for grad in found]

    model = Stack(mlp(), mlp())
    torch.testing.assert_close(
        mw.simulate(program, 2, model, partial(mw.fully_shard, mesh=PAIR))[0], program(model, lambda m: m)
    )


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("call", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
def test_bfloat16_compute_with_float32_shards_reduction_and_accumulation(call, deferred):
    def float_inputs(block, x):
        return block(x.float()) if call is None else checkpoint(block, x.float(), use_reentrant=call)

    model, batches = (
        Stack(mlp(), mlp(), call=float_inputs),
        torch.randn(2, 3, 5, 4) * torch.logspace(0, 3, 3).view(3, 1, 1),
    )

    def program(model):
        mw.fully_shard(model, PAIR, compute_dtype=torch.bfloat16)
        with mw.defer_reduction(model) if deferred else torch.enable_grad():
            for x in batches[mw.rank()]:
                out = model(x.clone().requires_grad_())
                out.sum().backward()
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step()
        for p, state in optimizer.state.items():
            assert (out.dtype, p.dtype, state["exp_avg"].dtype) == (torch.bfloat16, torch.float32, torch.float32)
            assert state["exp_avg"].layout == p.layout and type(state["step"]) is torch.Tensor
        return list(gradients(model).values())

    low = Stack(*copy.deepcopy(model.blocks)).bfloat16()
    terms = [torch.autograd.grad(low(x.bfloat16()).sum(), list(low.parameters())) for x in batches.flatten(0, 1)]
    expected = [(sum(term.double() for term in each) / 2).float() for each in zip(*terms, strict=True)]
    torch.testing.assert_close(mw.simulate(program, 2, model)[0], expected, rtol=1e-6, atol=1e-6)


def test_a_bfloat16_model_gets_float32_masters_under_parallelize():
    model, batch = build("Llama").bfloat16(), batch_for("Llama")

    def program(model):
        out = mw.parallelize(model, mw.Mesh({"fsdp": 2, "tp": 2}), compute_dtype=torch.bfloat16)(**batch)
        out.loss.backward()
        assert out.logits.dtype == torch.bfloat16
        assert {x.dtype for p in model.parameters() for x in (p, p.grad)} == {torch.float32}
        return gradients(model)

    found, exact = mw.simulate(program, 4, model)[0], copy.deepcopy(model).double()
    for each in (model, exact):
        each(**batch).loss.backward()
    ours, theirs = (
        sum((grads[n] - p.grad).square().sum() for n, p in exact.named_parameters()) ** 0.5
        for grads in (found, gradients(model))
    )
    assert ours <= 2 * theirs


def generated(model, prompts, lengths):
    with mw.uneven_calls(mw.fully_shard(model, mw.Mesh({"fsdp": mw.world_size()}))):
        for _ in range(mw.rank()):
            model.generate(prompts[0], max_new_tokens=1)
    return [model.generate(prompts[mw.rank()], max_new_tokens=n).tolist() for n in (lengths[mw.rank()], 2)]


@pytest.mark.usefixtures("both_ways")
def test_generate_where_some_ranks_sequences_end_first(four_processes):
    model, prompts, lengths = build("Llama").eval(), batch_for("Llama", 4, 3)["input_ids"].split(1), [5, 1, 3, 5]
    expected = [
        [model.generate(x, max_new_tokens=n).tolist() for n in (own, 2)]
        for x, own in zip(prompts, lengths, strict=True)
    ]
    assert all(len(a[0][0]) != len(b[0][0]) for a, b in pairwise(expected))
    assert mw.simulate(generated, 4, model, prompts, lengths) == expected
    assert four_processes(generated, model, prompts, lengths) == expected


def tanh_layers():
    return nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 4)


def assert_three_steps_match(model, wrapper, axis):
    def steps(model):
        for _ in range(3):
            model(x).square().sum().backward()
        return gradients(model)

    model, x = model.double(), torch.randn(5, 4).double()
    found = mw.simulate(lambda model: steps(wrapper(model, mw.Mesh({axis: 3}))), 3, model)
    torch.testing.assert_close(found, [steps(model)] * 3)


@pytest.mark.parametrize(
    ("wrapper", "axis"), [(mw.fully_shard, "fsdp"), (mw.parallelize, "fsdp"), (mw.parallelize, "tp")]
)
def test_a_selective_checkpoint_around_units(wrapper, axis):
    class Selective(nn.Sequential):
        def forward(self, x):
            policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            for block in self:
                x = checkpoint(block, x, use_reentrant=False, context_fn=policy)
            return x

    assert_three_steps_match(Selective(*(nn.Sequential(*tanh_layers()) for _ in range(2))), wrapper, axis)


@pytest.mark.filterwarnings("ignore:A saved_tensors_hooks context")
@pytest.mark.parametrize(
    ("wrapper", "axis"), [(mw.fully_shard, "fsdp"), (mw.parallelize, "fsdp"), (mw.parallelize, "tp")]
)
def test_a_selective_checkpoint_inside_units(wrapper, axis):
    class Selective(nn.Sequential):
        def forward(self, x):
            policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            return checkpoint(super().forward, x, use_reentrant=False, context_fn=policy)

    assert_three_steps_match(Stack(*(Selective(*tanh_layers()) for _ in range(2))), wrapper, axis)


def test_uneven_calls_after_a_backward_that_raised():
    def fail(_):
        raise ValueError

    def program(model):
        mw.fully_shard(model, mw.Mesh({"dp": 2, "fsdp": 2}))
        with model.blocks[0].register_forward_hook(lambda *call: call[2].register_hook(fail) and None):
            loss = model(torch.ones(1, 4)).sum()
        with pytest.raises(ValueError):
            loss.backward()
        with torch.no_grad(), mw.uneven_calls(model):
            return [model(torch.ones(1, 4)) for _ in range(mw.rank())]

    model = Stack(mlp(), mlp(), mlp())
    torch.testing.assert_close(mw.simulate(program, 4, model)[2], [model(torch.ones(1, 4))] * 2)
