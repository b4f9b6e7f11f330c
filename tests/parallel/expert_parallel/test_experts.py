"""Token dispatch against every token's experts applied in a loop on one process."""

import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.layouts import on
from tests.parallel.families import assert_same_step, batch_for, build, compare, step


def mixture(tokens, choices, weights, matrices, mesh):
    routed = mw.dispatch_tokens(tokens, choices, len(matrices), mesh)
    own = routed.local(matrices)
    assert len(own) == len(routed.experts) == len(routed.counts)
    # A rank without tokens computes nothing at all.
    parts = [(part @ own[i]).tanh() for i, part in enumerate(routed.tokens.split(routed.counts)) if len(part)]
    return routed.combine(torch.cat(parts) if parts else torch.zeros_like(routed.tokens), weights)


def in_a_loop(tokens, choices, weights, matrices):
    return ((tokens[:, None, None] @ matrices[choices]).squeeze(2).tanh() * weights[..., None]).sum(1)


def with_gradients(function, tokens, choices, weights, matrices):
    leaves = [x.detach().requires_grad_() for x in (tokens, weights, matrices)]
    out = function(leaves[0], choices, *leaves[1:])
    out.square().sum().backward()
    return [x.full() if isinstance(x, mw.DistTensor) else x for x in (out, *(leaf.grad for leaf in leaves))]


@given(
    st.sampled_from([({"ep": 3}, "ep"), ({"ep": 2, "dp": 2}, "zigzag(dp)"), ({"ep": 4}, "_"), ({"ep": 1}, "ep")]),
    st.integers(0, 9),
    st.integers(1, 5).flatmap(lambda total: st.tuples(st.just(total), st.integers(1, total))),
    st.booleans(),
)
def test_any_routing_also_where_experts_and_ranks_get_nothing(mesh, count, experts, checkpointed):
    layout, (total, popular), generator = on(*mesh), experts, torch.Generator().manual_seed(count)
    tokens, weights, matrices = (
        torch.randn(*shape, generator=generator).double() for shape in [(count, 3), (count, 2), (total, 3, 3)]
    )
    choices = torch.randint(popular, (count, 2), generator=generator)

    def function(*inputs):
        return (
            checkpoint(mixture, *inputs, layout.mesh, use_reentrant=False)
            if checkpointed
            else mixture(*inputs, layout.mesh)
        )

    def program():
        split = [mw.distribute(x, layout) for x in (tokens, choices, weights)]
        return with_gradients(function, *split, mw.distribute(matrices, mw.Layout(layout.mesh, "ep")))

    expected = with_gradients(in_a_loop, tokens, choices, weights, matrices)
    torch.testing.assert_close(mw.simulate(program, layout.mesh.size)[-1], expected)


def test_plain_tokens_are_each_ranks_own():
    tokens, weights, matrices = torch.randn(7, 3), torch.randn(7, 2), torch.randn(4, 3, 3)
    choices, rows = torch.randint(4, (7, 2)), [slice(0, 5), slice(5, 5), slice(5, 7)]

    def program():
        own = (x[rows[mw.rank()]] for x in (tokens, choices, weights))
        return with_gradients(lambda *x: mixture(*x, mw.Mesh({"ep": 3})), *own, matrices)

    *by_token, by_expert = zip(*mw.simulate(program, 3), strict=True)
    found = [*map(torch.cat, by_token), sum(grad for grad in by_expert if grad is not None)]
    torch.testing.assert_close(found, with_gradients(in_a_loop, tokens, choices, weights, matrices))


def test_a_bad_choice_on_one_rank_is_named_on_all():
    def program():
        with pytest.raises(mw.LayoutError, match=r"Ranks \[1\] chose experts outside the 4"):
            mw.dispatch_tokens(torch.ones(1, 3), torch.tensor([4 * mw.rank()]), 4, mw.Mesh({"ep": 2}))
        with pytest.raises(mw.LayoutError, match=r"not \(2, 3\) and \(1,\)"):
            mw.dispatch_tokens(torch.ones(2, 3), torch.tensor([0]), 4, mw.Mesh({"ep": 2}))

    mw.simulate(program, 2)


def test_a_rank_holds_and_gathers_only_its_own_experts():
    def program(model):
        mw.parallelize(model, mw.Mesh({"ep": 2}))
        with mw.trace() as trace:
            model(**batch_for("Qwen3-MoE")).loss.backward()
        experts = model.model.layers[0].mlp.experts
        assert not any(event.shape == experts.down_proj.shape for event in trace.events)
        return len(experts.down_proj.to_local()), len(experts.down_proj.grad.to_local())

    assert mw.simulate(program, 2, build("Qwen3-MoE")) == [(3, 3), (2, 2)]


def test_experts_on_another_mesh_with_more_ranks_than_tokens_and_checkpointing():
    model = build("GptOss", use_cache=False)
    model.activation_checkpointing_enable({"use_reentrant": False})
    compare(model, {"fsdp": 4}, batch_for("GptOss", 1, 3), expert_mesh=mw.Mesh({"fsdp": 2, "ep": 2}))


def test_the_load_balancing_loss_and_transformers_default_experts():
    model = build(
        "Qwen3-MoE",
        output_router_logits=True,
        router_aux_loss_coef=1.0,
        experts_implementation=None,
        moe_intermediate_size=8,
    )
    compare(model.float(), {"ep": 2}, batch_for("Qwen3-MoE"))


@pytest.mark.parametrize("axis", ["ep", "cp"])
def test_the_load_balancing_loss_of_a_padded_batch_gathers_no_choices(axis):
    def program(model):
        mw.parallelize(model, mw.Mesh({axis: 2}))
        with mw.trace() as trace:
            found = step(model, batch)
        assert not [x for x in trace.events if "scatter_add" in x.operator and x.src.split_axes]
        return found

    model, batch = build("Qwen3-MoE", output_router_logits=True, router_aux_loss_coef=1.0), batch_for("Qwen3-MoE")
    batch["attention_mask"] = (torch.arange(11) < torch.tensor([[11], [7], [9]])).long()
    assert_same_step(mw.simulate(program, 2, model)[0], step(model, batch))


def test_choices_are_counted_where_they_are():
    def program():
        split = mw.distribute(choices, on({"ep": 4}, "ep"))
        with mw.strict(), pytest.raises(RuntimeError, match="negative"):
            (split - 1).bincount()
        with mw.strict():
            return [split.bincount(minlength=least).tolist() for least in (0, 6)]

    choices = torch.tensor([3, 0, 3, 1, 3])
    assert mw.simulate(program, 4) == [[[1, 1, 0, 3], [1, 1, 0, 3, 0, 0]]] * 4


def test_a_module_that_only_looks_like_fused_experts_keeps_its_meaning():
    class Alike(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.num_experts, self.matrices = 4, torch.nn.Parameter(torch.randn(4, 3, 3))

        def forward(self, tokens, choices, weights):
            return tokens + in_a_loop(tokens, choices, weights.softmax(-1), self.matrices)

    model, inputs = Alike(), (torch.randn(5, 3), torch.randint(4, (5, 2)), torch.randn(5, 2))
    found = mw.simulate(lambda m: mw.parallelize(m, mw.Mesh({"dp": 2}))(*inputs).full(), 2, model)[0]
    torch.testing.assert_close(found, model(*inputs))


def test_an_ep_axis_without_experts_warns():
    with pytest.warns(UserWarning, match="no experts"):
        mw.simulate(lambda: mw.parallelize(torch.nn.Linear(2, 2), mw.Mesh({"ep": 2})), 2)


def the_example():
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / "moe.py"))["train"](3)


@pytest.mark.usefixtures("both_ways")
def test_the_example_on_real_processes(four_processes):
    torch.testing.assert_close(four_processes(the_example), [the_example()] * 4, rtol=1e-5, atol=0)
