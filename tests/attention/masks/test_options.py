"""Every mask and score, alone and together, against the dense float64 reference."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention import flash_attn_func
from meshwright.attention.testing import attention_ref
from meshwright.strategies import meshes
from tests.attention.problems import on_ring, sized, split_as
from tests.attention.strategies import problems
from tests.layouts import layouts, on

STRATEGIES = ["auto", "ring", "ring", "ulysses", "hybrid", "all-gather"]


@settings(max_examples=3 * settings.default.max_examples)
@given(problems(), st.sampled_from(["auto", "portable"]))
def test_one_device(problem, backend):
    assert_close(problem.solve(backend=backend), problem.expected())


@settings(max_examples=settings.default.max_examples // 2)
@given(problems(400), st.integers(1, 3), st.sampled_from(["cp", "zigzag(cp)", "striped(cp, 70)"]))
def test_sequences_longer_than_a_tile(problem, ranks, split):
    assert_close(on_ring(problem, ranks, split, strategy="ring"), problem.expected())


@given(
    problems(),
    st.integers(1, 8),
    st.sampled_from(["cp", "zigzag(cp)", "striped(cp)", "striped(cp, 3)"]),
    st.sampled_from(STRATEGIES),
)
def test_a_ring(problem, ranks, split, strategy):
    assert_close(on_ring(problem, ranks, split, strategy=strategy), problem.expected())


@given(st.data(), problems(10), meshes(8), st.sampled_from(STRATEGIES))
def test_any_layouts_of_any_arguments_and_the_result_is_laid_out_like_q(data, problem, mesh, strategy):
    tensors = {name: x for name, x in problem.arguments.items() if torch.is_tensor(x)}
    drawn = {
        name: data.draw(layouts(mesh, x.shape))
        for name, x in tensors.items()
        if name == "q" or data.draw(st.booleans())
    }

    def attention(q, v, return_lse, **arguments):
        found = mw.ring_attention(q, v=v, return_lse=return_lse, **arguments)
        expected = q.layout if q.shape[3] == v.shape[3] else q.layout.with_partition(3)
        assert (found[0] if return_lse else found).layout == expected
        return found

    def program():
        return problem.solve(
            attention, lambda name, x: drawn[name].tensor(x) if name in drawn else x, strategy=strategy
        )

    assert_close(mw.simulate(program, mesh.size)[-1], problem.expected())


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
def test_batch_and_heads_split_over_other_axes(strategy):
    options = {"window_size": (5, 0), "dropout_p": 0.2, "learnable_sink": torch.randn(6).double(), "with_lse": True}
    problem = sized(13, batch=3, cu_seqlens=[[0, 4, 13], [0, 0, 11], [0, 9, 13]], **options)
    layout = on({"dp": 2, "cp": 4, "tp": 2}, "dp, zigzag(cp), tp")
    found = mw.simulate(lambda: problem.solve(place=split_as(layout), strategy=strategy), 16)[3]
    assert_close(found, problem.expected())


def test_a_rank_outside_the_mesh_has_nothing_to_do():
    kept = torch.arange(9) < torch.tensor([[9], [4]])
    problem = sized(9, key_padding_mask=kept, attn_mask=torch.randn(9, 9).double(), dropout_p=0.1, with_lse=True)
    layout = on({"cp": 2}, "_, cp", [2, 0])

    def place(name, x):
        return mw.distribute(x, mw.Layout(layout.mesh, "_") if name == "attn_mask" else layout)

    found = mw.simulate(lambda: problem.solve(place=place), 3)
    assert_close(found[0], problem.expected())
    assert not any(x.numel() for x in found[1].values())


@pytest.mark.parametrize("backend", ["fused", "portable"])
def test_a_wide_window_with_sink_tokens(backend):
    problem = sized(1700, batch=1, heads=1, kv_heads=1, causal=True, window_size=(1300, 0), sink_token_length=4)
    assert_close(problem.solve(backend=backend), problem.expected())


@pytest.mark.parametrize("backend", ["fused", "portable"])
@pytest.mark.parametrize("option", ["cu_seqlens", "masks"])
def test_a_document_of_7_tokens_padded_to_10_is_not_touched_by_nan_in_the_padding(option, backend):
    kept = (torch.arange(10) < 7).expand(2, 10)
    masks = {"cu_seqlens": [0, 7]} if option == "cu_seqlens" else {"query_padding_mask": kept, "key_padding_mask": kept}
    problem, short = sized(10, causal=True, **masks), sized(7, causal=True)
    for name in "qkv":
        problem.arguments[name][:, :7], problem.arguments[name][:, 7:] = short.arguments[name], torch.nan
    problem.seeds[0][:, :7], problem.seeds[0][:, 7:] = short.seeds[0], torch.nan
    found = on_ring(problem, 2, "cp", backend=backend, strategy="ring")
    assert_close({name: x[:, :7] for name, x in found.items()}, short.expected())
    assert not any(x[:, 7:].any() for x in found.values())


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("backend", ["fused", "portable"])
def test_a_query_that_sees_no_key_gives_zero_and_an_lse_of_minus_infinity(backend, ranks):
    seen = torch.rand(9, 9) < 0.5
    seen[4] = False
    found = on_ring(sized(9, attn_mask=seen, with_lse=True), ranks, backend=backend, strategy="ring")
    assert found["lse"][:, :, 4].isneginf().all()
    assert not found["out"][:, 4].any() and not found["q"][:, 4].any()
    assert all(found[name].isfinite().all() for name in ("out", "q", "k", "v"))


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e4])
def test_rows_whose_visible_bias_is_all_huge(lowest, sink):
    """Left padding in transformers' additive form. The padded queries see only keys at `finfo.min`."""
    bias = torch.zeros(2, 1, 1, 11).double().masked_fill(torch.arange(11) < 6, lowest)
    options = {"learnable_sink": torch.randn(6).double()} if sink else {}
    problem = sized(11, causal=True, attn_mask=bias, with_lse=True, **options)
    assert_close(on_ring(problem, 3, strategy="ring"), problem.expected())
    constant = problem.with_constant_bias()
    assert_close(on_ring(constant, 3, strategy="ring", backend="fused"), constant.expected())


def test_a_float32_bias_with_float64_inputs_and_any_strides():
    q, k, v = sized(40).arguments.values()
    bias = torch.randn(2, 6, 40, 40).mT
    assert_close(mw.ring_attention(q, k, v, attn_mask=bias, backend="fused"), attention_ref(q, k, v, attn_bias=bias)[0])


@pytest.mark.parametrize("ranks", [1, 3])
def test_fp8_inputs_with_descale_factors(ranks):
    arguments = sized(33, dtype=torch.float8_e4m3fn, causal=True).arguments
    arguments |= {f"{name}_descale": torch.rand(2, 2) + 0.5 for name in "qkv"}
    exact = attention_ref(**{k: x.double() if torch.is_tensor(x) else x for k, x in arguments.items()})[0]
    yardstick = attention_ref(**arguments, upcast=False)[0]

    def program():
        place = split_as(on({"cp": ranks}, "_, zigzag(cp)"))
        return mw.ring_attention(**{name: place(name, x) for name, x in arguments.items()}).full()

    found = mw.simulate(program, ranks)[0]
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() <= 2 * (yardstick - exact).norm()


def test_dropout_is_unbiased_and_independent_along_every_dim():
    q = torch.zeros(4, 256, 4, 2)
    dropped = flash_attn_func(q, q, q, 0.25, return_attn_probs=True)[2].signbit().double()
    noise = (dropped - 0.25) / (0.25 * 0.75) ** 0.5
    products = [noise, *(noise * noise.roll(1, dim) for dim in range(4))]
    products.append(products[3] * products[3].roll(1, 3))
    # Five standard deviations of a mean of this many.
    assert all(x.mean().abs() < 5 / noise.numel() ** 0.5 for x in products)
    assert all(0.8 < noise.mean(dim).var() * 256 < 1.2 for dim in (2, 3))


def test_dropout_follows_the_seed_and_may_drop_everything():
    q = torch.randn(1, 9, 2, 4)
    torch.manual_seed(1)
    first, second = (mw.ring_attention(q, q, q, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(mw.ring_attention(q, q, q, dropout_p=0.5), first)
    assert not mw.ring_attention(q, q, q, dropout_p=1.0).any()


def test_a_key_mask_alone_in_self_attention_warns_that_it_moves_the_diagonal():
    q, kept = torch.randn(1, 5, 1, 4), torch.tensor([[1, 1, 1, 0, 0]])
    with pytest.warns(UserWarning, match="pass the mask as both") as caught:
        mw.ring_attention(q, q, q, causal=True, key_padding_mask=kept)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        mw.ring_attention(q, q, q, key_padding_mask=kept)
        mw.ring_attention(q, q, q, causal=True, key_padding_mask=kept, alignment="top-left")


def test_a_mask_first_met_in_inference_mode_still_trains():
    problem = sized(9, cu_seqlens=[0, 3, 8], window_size=(2, 1))
    with torch.inference_mode():
        mw.ring_attention(**problem.arguments)
    assert_close(problem.solve(), problem.expected())


def test_bad_calls_are_named_on_every_rank_before_anything_is_sent():
    def program():
        q, k, v = (mw.distribute(x, on({"cp": 2}, "_, cp")) for x in sized(8, kv_heads=3).arguments.values())
        for options, message in [
            ({"q": q[:, :, :4]}, "4 query heads are not a multiple of the 3"),
            ({"v": v[:, :4]}, r"v is \(2, 4, 3, 8\)"),
            ({"q": q[0]}, "4 dims"),
            ({"q": q.float()}, "one float dtype"),
            ({"qv": k}, r"qv must be .* \(2, 8, 6, 8\)"),
            ({"cu_seqlens": [1, 8]}, "cu_seqlens must start at 0, not at 1"),
            ({"cu_seqlens": torch.tensor([0, 5, 3, 8])}, "3 follows 5"),
            ({"cu_seqlens_k": [0, 16]}, "cu_seqlens_k ends at 16, but a row of the batch has 8 keys"),
            ({"cu_seqlens_q": [0, 4, 8]}, "the queries 2 documents, but the keys 1"),
            ({"cu_seqlens": torch.tensor([0.0, 8])}, "must hold integers"),
            ({"cu_seqlens": [[0, 8], [0]]}, "tensor or list of integers"),
            ({"cu_seqlens": [[0, 8]] * 3}, r"not \(3, 2\)"),
            ({"window_size": 4}, "a pair"),
            ({"window_size": (0.5, 0)}, "must be an integer"),
            ({"attention_chunk": -1}, "attention_chunk"),
            ({"key_padding_mask": torch.ones(2, 7, dtype=torch.bool)}, r"here \(2, 8\)"),
            ({"key_padding_mask": torch.full((2, 8), 2)}, "only True or 1"),
            ({"query_padding_mask": torch.zeros(2, 8)}, "integers or bools"),
            ({"key_leftpad": torch.tensor([0, 9])}, "from 0 to 8"),
            ({"attn_mask": torch.ones(3, 8, 8)}, "must broadcast"),
            ({"attn_mask": torch.ones(8, 8).int()}, "bool"),
            ({"attn_mask": torch.ones(8, 8, device="meta")}, "attn_mask is on meta"),
            ({"learnable_sink": mw.zeros(6, layout=on({"x": 2}, "_"))}, "one mesh"),
            ({"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
            ({"alibi_slopes": torch.ones(6, requires_grad=True)}, "no gradient"),
            ({"k_descale": torch.ones(2, 6)}, "KV heads"),
            ({"dropout_p": 1.5}, "from 0 to 1"),
            ({"softmax_scale": float("nan")}, "finite"),
            ({"alignment": "left"}, "top-left"),
            ({"strategy": "star"}, "ulysses"),
            ({"backend": "xformers"}, "portable"),
            ({"backend": "fused", "softcap": 3.0}, "it has no softcap"),
        ]:
            with pytest.raises(mw.MeshwrightError, match=message):
                mw.ring_attention(**({"q": q, "k": k, "v": v} | options))
        return mw.counters().bytes_sent

    assert mw.simulate(program, 2) == [0, 0]
