"""The forms in which callers of flash-attn 2, 3 and 4, and of transformers' Ascend adapter, pass their arguments."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright import attention as fa
from meshwright.attention import testing
from tests.attention.dense import dense_attention, problem, with_gradients
from tests.layouts import on


def where_visible(q, k, v, visible, scale=None):
    """Dense attention under a mask that broadcasts to (batch, heads, queries, keys)."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[3] ** -0.5)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -1e300).softmax(-1) * visible, v)


def band(queries, keys, left, right):
    offsets = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return (offsets >= -left) & (offsets <= right)


WIDE = 10**6
WINDOWS = [
    (torch.tensor([5, 2]), 5, 2),
    (torch.tensor([-1, 3], dtype=torch.int32), WIDE, 3),
    (tuple(torch.tensor([0, 4])), 0, 4),
    (np.array([7, -1]), 7, WIDE),
    ([None, 2], WIDE, 2),
    ((None, -3), WIDE, -3),
    ((-4, None), -4, WIDE),
    ((9, -2), 9, -2),
    ((-2, 6), -2, 6),
    ((-5, 2), -5, 2),
    ((-(10**30), None), -WIDE, WIDE),
]


@pytest.mark.parametrize(("window", "left", "right"), WINDOWS, ids=str)
def test_a_window_in_any_form(window, left, right):
    inputs, grad = problem(140, 150, heads=2, kv_heads=1)
    expected = with_gradients(lambda *x: where_visible(*x, band(140, 150, left, right)), inputs, grad)

    def packed(*x):
        edges = [torch.arange(3) * n for n in (140, 150)]
        return fa.flash_attn_varlen_func(*(y.flatten(0, 1) for y in x), *edges, window_size=window).view_as(x[0])

    def on_ring():
        shards = [mw.distribute(x, on({"cp": 3}, "_, zigzag(cp)")) for x in inputs]
        return with_gradients(lambda *x: mw.ring_attention(*x, window_size=window), shards, grad)

    assert_close(with_gradients(lambda *x: fa.flash_attn_func(*x, window_size=window), inputs, grad), expected)
    assert_close(with_gradients(packed, inputs, grad), expected)
    assert_close(mw.simulate(on_ring, 3)[0], expected)
    if left != -WIDE:
        assert_close(testing.attention_ref(*inputs, window_size=window)[0], expected[0])
        assert torch.equal(testing.construct_local_mask(140, 150, window), ~band(140, 150, left, right))


def test_causal_replaces_the_right_side_of_a_window():
    inputs, _ = problem(9)
    expected = where_visible(*inputs, band(9, 9, 4, 0))
    assert_close(fa.flash_attn_func(*inputs, causal=True, window_size=(4, -2)), expected)
    assert_close(testing.attention_ref(*inputs, causal=True, window_size=(4, -2))[0], expected)


@pytest.mark.parametrize("window", [torch.tensor([1.0, 2.0]), torch.tensor([1, 2, 3]), torch.tensor(3), (True, 2)])
def test_a_window_that_is_no_pair_of_integers_is_refused(window):
    with pytest.raises(mw.LayoutError, match="window_size"):
        fa.flash_attn_func(*problem(3)[0], window_size=window)


def test_the_longest_length_may_be_left_out():
    qkv, edges = torch.randn(9, 3, 2, 4).double(), torch.tensor([0, 2, 9])
    q, k, v = qkv.unbind(1)
    expected = torch.cat([dense_attention(*part[None].unbind(2), causal=True)[0] for part in qkv.split([2, 7])])
    for out in [
        fa.flash_attn_varlen_func(q, k, v, edges, edges, causal=True),
        fa.flash_attn_varlen_func(q, k, v, edges, edges, None, None, 0.0, None, True),
        fa.flash_attn_varlen_func(q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges, max_seqlen_k=edges[2], causal=True),
        fa.flash_attn_varlen_qkvpacked_func(qkv, edges, causal=True),
        fa.flash_attn_varlen_kvpacked_func(q, qkv[:, 1:], edges, edges, causal=True),
    ]:
        assert_close(out, expected)
    assert fa.flash_attn_varlen_qkvpacked_func(qkv, edges, dropout_p=0.5, return_attn_probs=True)[2].shape == (
        2,
        2,
        7,
        7,
    )


USED = {"seqused_q": torch.tensor([7, 0, 3, 4]), "seqused_k": torch.tensor([9, 5, 2, 0], dtype=torch.int32)}


def each_row_alone(q, k, v):
    rows = []
    for row, (queries, keys) in enumerate(zip(*USED.values(), strict=True)):
        out = dense_attention(q[row, None, :queries], k[row, None, :keys], v[row, None, :keys], causal=True)
        rows.append(torch.cat([out, out.new_zeros(1, q.shape[1] - queries, *out.shape[2:])], 1))
    return torch.cat(rows)


@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
@pytest.mark.parametrize("layout", [None, "_, zigzag(x)", "x"])
def test_either_side_of_a_varlen_call_may_be_a_padded_batch(packed, layout):
    inputs, grad = problem(7, 11, batch=4)
    lse = []

    def attention(q, k, v):
        edges = {f"cu_seqlens_{side}": torch.arange(5) * {"q": 7, "k": 11}[side] for side in packed}
        x = [y.flatten(0, 1) if side in packed else y for y, side in zip((q, k, v), "qkk", strict=True)]
        out, found = fa.flash_attn_varlen_func(*x, **edges, **USED, causal=True, return_lse=True)
        lse.append(found.shape)
        return out.unflatten(0, (4, 7)) if "q" in packed else out

    def program():
        return with_gradients(attention, [mw.distribute(x, on({"x": 2}, layout)) for x in inputs], grad)

    found = mw.simulate(program, 2)[0] if layout else with_gradients(attention, inputs, grad)
    assert_close(found, with_gradients(each_row_alone, inputs, grad))
    assert lse[0] == ((6, 28) if "q" in packed else (4, 6, 7))


def test_keywords_that_only_tune_a_kernel_are_ignored_and_others_are_named():
    inputs, _ = problem(5)
    harmless = {"num_splits": 3, "pack_gqa": True, "sm_margin": 8, "score_mod": None, "gather_kv_indices": None}
    assert_close(fa.flash_attn_func(*inputs, **harmless), dense_attention(*inputs))
    assert_close(fa.flash_attn_varlen_func(*inputs, page_table=None, min_seqlen_k=2), dense_attention(*inputs))
    for name, remedy in [("page_table", "Gather the pages"), ("mask_mod", "attn_mask")]:
        with pytest.raises(mw.UnsupportedError, match=f"{name}.*{remedy}"):
            fa.flash_attn_varlen_func(*inputs, **{name: 1})
    with pytest.raises(mw.LayoutError, match="seqused_k must hold a count for each sequence"):
        fa.flash_attn_varlen_func(*inputs, seqused_k=torch.tensor([1, 6]))


def test_qv_alone_attends_to_the_listed_keys():
    (qv, _, v), grad = problem(5, 8)
    listed = torch.rand(2, 5, 8).argsort()[..., :3].int()
    listed[0, 0], listed[1, :, 0], listed[1, 2, 1] = -1, -1, 11
    visible = (listed[..., None] == torch.arange(8)).any(2)[:, None]
    expected = with_gradients(lambda qv, v: where_visible(qv, v, v, visible), [qv, v], grad)

    def packed(qv, v):
        options = {"qv": qv.flatten(0, 1), "gather_kv_indices": listed.flatten(0, 1)}
        return fa.flash_attn_varlen_func(None, None, v.flatten(0, 1), [0, 5, 10], [0, 8, 16], **options).view_as(qv)

    for attention in [
        lambda qv, v: fa.flash_attn_func(None, None, v, qv=qv, gather_kv_indices=listed),
        lambda qv, v: testing.attention_ref(None, None, v, qv=qv, gather_kv_indices=listed)[0],
        packed,
    ]:
        assert_close(with_gradients(attention, [qv, v], grad), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("queries", "keys", "heads"), [(128, 217, 16), (2048, 32, 1)])
def test_half_precision_errs_at_most_twice_as_much_as_plain_attention_in_it(dtype, queries, keys, heads):
    inputs, grad = problem(queries, keys, batch=1, heads=heads, kv_heads=1, dim=32, dtype=dtype)

    def plain(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return ((q @ (k * 32**-0.5).mT).softmax(-1) @ v).transpose(1, 2)

    exact = with_gradients(dense_attention, [x.double() for x in inputs], grad.double())
    ours, theirs = (with_gradients(attention, inputs, grad) for attention in (fa.flash_attn_func, plain))
    for found, baseline, expected in zip(ours, theirs, exact, strict=True):
        assert (found - expected).abs().max() <= 2 * (baseline - expected).abs().max()


def test_a_lone_key_has_a_weight_of_exactly_one():
    inputs, grad = problem(339, 1, heads=4, kv_heads=4, dim=111, dtype=torch.float16)
    grad, slopes = (4 * grad).round(), torch.linspace(0.1, 0.3, 4)
    grad[:, 0] -= grad.sum(1)
    out, _, _, dv = with_gradients(lambda *x: fa.flash_attn_func(*x, alibi_slopes=slopes), inputs, grad)
    assert torch.equal(out, inputs[2].expand_as(out))
    assert not dv.any()


def test_the_testing_module_has_flash_attns_helpers():
    for mode in ("random", "third"):
        lengths = testing.generate_random_padding_mask(12, 200, "cpu", mode, False, 10).sum(1)
        assert set(lengths.tolist()) == {10, 11, 12}
    assert testing.generate_random_padding_mask(2, 50, "cpu", "third")[:, 0].all()
    with pytest.raises(mw.LayoutError, match="min_seqlen is 5"):
        testing.generate_random_padding_mask(4, 2, "cpu", min_seqlen=5)
    x, mask = torch.randn(2, 3, 4), torch.tensor([[True, False, True], [False, True, True]])
    tokens, indices, *_ = testing.unpad_input(x, mask)
    assert torch.equal(testing.pad_input(tokens, indices, 2, 3), x * mask[..., None])


def test_rows_of_several_sequences_are_unpadded():
    x, lengths = torch.randn(3, 4, 2), torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    tokens, indices, edges, longest = fa.unpad_input_for_concatenated_sequences(x, lengths)
    assert torch.equal(tokens, torch.cat([x[0, :3], x[2]]))
    assert (indices.tolist(), edges.tolist(), edges.dtype, longest) == (
        [0, 1, 2, 8, 9, 10, 11],
        [0, 1, 3, 7],
        torch.int32,
        4,
    )
    with pytest.raises(mw.LayoutError, match="at most 4 in each row"):
        fa.unpad_input_for_concatenated_sequences(x, lengths + 1)
