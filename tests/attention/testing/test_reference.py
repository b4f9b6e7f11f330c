import random
from itertools import pairwise, product
from math import exp, inf, log, nan, tanh

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from meshwright.attention.testing import (
    attention_ref,
    construct_chunk_mask,
    construct_local_mask,
    generate_qkv,
    generate_random_padding_mask,
)
from meshwright.base.errors import LayoutError


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def qkv(seq_q=5, seq_k=7, batch=2, heads=4, kv_heads=2, dim_v=2):
    return leaf(batch, seq_q, heads, 3), leaf(batch, seq_k, kv_heads, 3), leaf(batch, seq_k, kv_heads, dim_v)


def picture(mask):
    return " ".join("".join("x" if seen else "." for seen in row) for row in mask)


@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "additive"])
@pytest.mark.parametrize(("seq_q", "seq_k", "scale"), [(5, 7, None), (7, 5, 0.3)])
def test_outputs_and_gradients_match_torch(kind, seq_q, seq_k, scale):
    tensors, causal = qkv(seq_q, seq_k), kind == "causal"
    mask = {"boolean": torch.rand(2, 1, seq_q, seq_k) < 0.6, "additive": leaf(4, seq_q, seq_k)}.get(kind)
    out, _ = attention_ref(*tensors, causal=causal, attn_mask=mask, softmax_scale=scale, alignment="top-left")
    expected = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in tensors), mask, is_causal=causal, scale=scale, enable_gqa=True
    ).transpose(1, 2)
    leaves, grad = [*tensors, mask] if kind == "additive" else tensors, torch.randn_like(out)
    assert_close(out, expected)
    assert_close(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"causal": True}, "xxx... xxxx.. xxxxx. xxxxxx"),
        ({"causal": True, "alignment": "top-left"}, "x..... xx.... xxx... xxxx.."),
        ({"window_size": (1, None)}, ".xxxxx ..xxxx ...xxx ....xx"),
        ({"window_size": (0, 2), "causal": True}, "..x... ...x.. ....x. .....x"),
        ({"window_size": (0, 0), "sink_token_length": 4}, "xxx... xxxx.. xxxxx. xxxx.x"),
        ({"window_size": (0, 0), "sink_token_length": 1, "attention_chunk": 4}, "x.x... x..x.. ....x. .....x"),
        ({"attention_chunk": 2, "key_leftpad": torch.tensor([3])}, "...... ...xx. ...xx. .....x"),
        ({"causal": True, "key_padding_mask": torch.tensor([[1, 0, 1, 1, 1, 1]])}, "x..... x.x... x.xx.. x.xxx."),
        ({"causal": True, "query_padding_mask": torch.tensor([[1, 1, 0, 0]])}, "xxxxx. xxxxxx ...... ......"),
        ({"cu_seqlens": [0, 1, 1, 3]}, "x..... .xx... .xx... ......"),
        ({"causal": True, "cu_seqlens": [0, 2, 4], "cu_seqlens_k": [[0, 1, 5]]}, "...... x..... .xxx.. .xxxx."),
    ],
)
def test_queries_see_the_keys_in_the_picture(options, expected):
    _, probabilities = attention_ref(*qkv(4, 6, batch=1), **options)
    assert picture(probabilities[0, 0] > 0) == expected


def random_problem(seed):
    """Every option at once, on sizes small enough for scalar loops."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    seq_q, seq_k, count = draw.randint(3, 6), draw.randint(3, 9), draw.randint(1, 2)

    def boundaries(seq):
        return [[0, *sorted(draw.choices(range(seq), k=count - 1)), seq - draw.randint(0, 1)] for _ in range(2)]

    return dict(
        zip(("q", "k", "v"), qkv(seq_q, seq_k), strict=True),
        qv=leaf(2, seq_q, 4, 2),
        query_padding_mask=torch.rand(2, seq_q) < 0.85,
        key_padding_mask=torch.rand(2, seq_k) < 0.85,
        key_leftpad=torch.randint(3, (2,)),
        cu_seqlens_q=boundaries(seq_q),
        cu_seqlens_k=boundaries(seq_k),
        alignment=draw.choice(["bottom-right", "top-left"]),
        causal=draw.random() < 0.4,
        window_size=(draw.randint(-1, 2), draw.randint(-1, 2)),
        sink_token_length=draw.randint(0, 2),
        attention_chunk=draw.choice([0, 0, 3]),
        softcap=1.5,
        attn_bias=leaf(4, seq_q, seq_k),
        alibi_slopes=leaf(2, 4),
        learnable_sink=leaf(4) if seed % 2 else None,
        dropout_p=0.25,
        dropout_mask=torch.rand(2, 4, seq_q, seq_k) < 0.75,
        **{f"{name}_descale": leaf(2, 2) for name in "qkv"},
    )


def visible_keys(o, b, i):
    """Query i's keys, each with its distance."""
    for queries, keys in zip(pairwise(o["cu_seqlens_q"][b]), pairwise(o["cu_seqlens_k"][b]), strict=True):
        if i not in range(*queries) or not o["query_padding_mask"][b, i]:
            continue
        first = max(keys[0], int(o["key_leftpad"][b]))
        kept = [j for j in range(first, keys[1]) if o["key_padding_mask"][b, j]]
        p = i - queries[0]
        if o["alignment"] == "bottom-right":
            p += len(kept) - int(o["query_padding_mask"][b, slice(*queries)].sum())
        (left, right), chunk = o["window_size"], o["attention_chunk"]
        for j in kept:
            at = j - first
            too_early = left >= 0 and o["sink_token_length"] <= at < p - left
            too_late = (right >= 0 and at > p + right) or (o["causal"] and at > p)
            if not (too_early or too_late or (chunk and at // chunk != p // chunk)):
                yield j, abs(p - at)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_all_options_together_match_scalar_loops(seed):
    o = random_problem(seed)
    out, probabilities, lse = attention_ref(**o, reorder_ops=seed % 3 == 0, return_lse=True)
    want_out, want_probabilities, want_lse = map(torch.zeros_like, (out, probabilities, lse))
    for b, h, i in product(*map(range, lse.shape)):
        k, v = (o[name][b, :, h // 2] * o[f"{name}_descale"][b, h // 2] for name in "kv")
        q, qv = (o[name][b, i, h] * o["q_descale"][b, h // 2] for name in ("q", "qv"))
        weights = {}
        for j, distance in visible_keys(o, b, i):
            capped = 1.5 * tanh((q @ k[j] + qv @ v[j]) / 5**0.5 / 1.5)
            weights[j] = exp(capped + o["attn_bias"][h, i, j] - o["alibi_slopes"][b, h] * distance)
        total = sum(weights.values()) + (0 if o["learnable_sink"] is None else exp(o["learnable_sink"][h]))
        want_lse[b, h, i] = log(total) if total else -inf
        for j, weight in weights.items():
            want_probabilities[b, h, i, j] = weight / total
            want_out[b, i, h] += weight / total * v[j] * o["dropout_mask"][b, h, i, j] / 0.75
    assert_close((out, probabilities, lse), (want_out, want_probabilities, want_lse))


@pytest.mark.parametrize("seed", [0, 1])
def test_every_gradient_matches_finite_differences(seed):
    problem = random_problem(seed)
    leaves = {name: x for name, x in problem.items() if getattr(x, "requires_grad", False)}

    def attend(*values):
        out, _, lse = attention_ref(**problem | dict(zip(leaves, values, strict=True)), return_lse=True)
        return out, lse.clamp(min=-100)

    assert torch.autograd.gradcheck(attend, tuple(leaves.values()), fast_mode=True)


def test_nan_in_padding_changes_no_result_and_no_gradient():
    def run(filler):
        torch.manual_seed(1)
        q, k, v, qv, bias = leaves = *qkv(), leaf(2, 5, 4, 2), leaf(5, 7)
        with torch.no_grad():
            q[:, [1, 4]] = qv[:, [1, 4]] = k[:, [0, 3, 6]] = v[:, [0, 3, 6]] = bias[1] = bias[:, 3] = filler
        masks = (torch.arange(5) != 1).expand(2, 5), (torch.arange(7) != 3).expand(2, 7), torch.tensor([1, 1])
        out, probabilities, lse = attention_ref(
            q, k, v, *masks, bias, qv=qv, softcap=2.0, cu_seqlens_q=[0, 4], cu_seqlens_k=[0, 6], return_lse=True
        )
        grad = torch.randn_like(out)
        grad[:, [1, 4]] = filler
        return out, probabilities, lse, *torch.autograd.grad((out, lse), leaves, (grad, torch.ones_like(lse)))

    assert_close(run(nan), run(1.0), rtol=0, atol=0)


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize(("batch", "seq_q", "seq_k"), [(2, 3, 4), (2, 3, 0), (2, 0, 4), (2, 0, 0), (0, 3, 4)])
def test_queries_with_no_keys_give_zeros_and_zero_gradients(sink, batch, seq_q, seq_k):
    tensors, logits = qkv(seq_q, seq_k, batch), leaf(4)
    mask = torch.full((seq_q, seq_k), -inf, requires_grad=True)
    out, probabilities, lse = attention_ref(
        *tensors, attn_mask=mask, learnable_sink=logits if sink else None, return_lse=True
    )
    assert (out.shape, probabilities.shape) == ((batch, seq_q, 4, 2), (batch, 4, seq_q, seq_k))
    assert_close(lse, logits[:, None].expand(batch, 4, seq_q) if sink else lse.new_full((batch, 4, seq_q), -inf))
    grads = torch.autograd.grad((out, lse), (*tensors, mask), (torch.ones_like(out), torch.ones_like(lse)))
    assert not any(x.any() for x in (out, probabilities, *grads))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_each_low_precision_option_adds_a_small_error(dtype):
    tensors = [x.detach().to(dtype) for x in qkv(16, 16)]
    exact, _ = attention_ref(*(x.double() for x in tensors))
    rough = {"upcast": False}
    settings = [{}, rough, rough | {"reorder_ops": True}, {"intermediate_dtype": torch.float8_e4m3fn}]
    results = [attention_ref(*tensors, **options, return_lse=True) for options in settings]
    assert {tuple(x.dtype for x in result) for result in results} == {(torch.bfloat16, torch.bfloat16, torch.float32)}
    errors = [float((out - exact).abs().mean()) for out, _, _ in results]
    assert errors[0] == min(errors)
    assert len(set(errors)) == 4 and max(errors) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": torch.ones(2, 5, 3)}, r"q has shape \(2, 5, 3\)"),
        ({"q": torch.ones(2, 5, 3, 3)}, "q has 3 heads and k has 2"),
        ({"v": torch.ones(2, 6, 2, 2)}, r"v has shape \(2, 6, 2, 2\)"),
        ({"key_padding_mask": torch.ones(2, 5)}, r"key_padding_mask .* \(2, 7\)"),
        ({"key_leftpad": torch.tensor([0, -1])}, "key_leftpad"),
        ({"q_descale": torch.ones(2, 4)}, r"q_descale .* \(2, 2\)"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes"),
        ({"attn_bias": torch.ones(7, 5)}, "attn_bias .* broadcasts"),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.int64)}, "attn_mask has dtype"),
        ({"cu_seqlens": [0, 6]}, "cu_seqlens holds .* 5 tokens"),
        ({"cu_seqlens": [0, 3, 2]}, "never fall"),
        ({"cu_seqlens": [[0, 3], [0]]}, "as many for each"),
        ({"cu_seqlens_q": [0, 2, 5]}, "2 documents and cu_seqlens_k 1"),
        ({"window_size": 3}, "window_size"),
        ({"alignment": "left"}, "alignment"),
        ({"dropout_p": 0.5}, "dropout_mask"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(LayoutError, match=message):
        attention_ref(**dict(zip("qkv", qkv(), strict=True)) | options)


def test_constructed_masks_are_true_where_a_key_is_hidden():
    assert picture(~construct_local_mask(3, 5, (1, 0), 1)) == "xxx.. x.xx. x..xx"
    assert picture(~construct_local_mask(2, 3)) == "xxx xxx"
    assert picture(~construct_chunk_mask(4, 3, 2)) == "... xx. xx. ..x"
    padding = {"key_padding_mask": torch.arange(5) < torch.tensor([[5], [4]]), "key_leftpad": torch.tensor([0, 1])}
    local, chunk = construct_local_mask(2, 5, (-1, 0), **padding), construct_chunk_mask(2, 5, 2, **padding)
    assert local.shape == chunk.shape == (2, 1, 2, 5)
    assert [picture(~mask[0]) for mask in local] == ["xxxx. xxxxx", ".xx.. .xxx."]
    assert [picture(~mask[0]) for mask in chunk] == ["..xx. ....x", ".xx.. ...xx"]


@pytest.mark.parametrize(
    ("mode", "longest", "shortest"),
    [("full", 30, 30), ("random", 30, 10), ("random", 4, 1), ("random", 0, 0), ("third", 9, 3)],
)
def test_random_padding_keeps_a_prefix_of_each_allowed_length(mode, longest, shortest):
    mask = generate_random_padding_mask(longest, 400, "cpu", mode)
    assert torch.equal(mask, torch.arange(longest) < mask.sum(1, keepdim=True))
    assert set(mask.sum(1).tolist()) == set(range(shortest, longest + 1))


def test_zero_lengths_empties_every_fifth_row_and_the_last():
    mask = generate_random_padding_mask(2, 8, "cpu", "full", zero_lengths=True)
    assert mask.sum(1).tolist() == [0, 2, 2, 2, 2, 0, 2, 0]


@pytest.mark.parametrize("padded", [False, True])
def test_unpadded_inputs_give_the_padded_result_and_gradients(padded):
    masks = [generate_random_padding_mask(seq, 4, "cpu", "third", True) if padded else None for seq in (5, 7)]
    results = generate_qkv(*qkv(batch=4), *masks, leaf(4, 5, 4, 2))
    *unpadded, qv_unpad, cu_q, cu_k, used_q, used_k, max_q, max_k, q, k, v, qv, pad_out, pad_dq, pad_dk = results
    expected, _ = attention_ref(q, k, v, *masks, qv=qv, causal=True)
    out, _ = attention_ref(
        *(x[None] for x in unpadded), qv=qv_unpad[None], causal=True, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k
    )
    dq, dk, dv = torch.autograd.grad(out.square().sum(), unpadded)
    assert_close(pad_out(out[0]), expected)
    assert_close((pad_dq(dq), pad_dk(dk), pad_dk(dv)), torch.autograd.grad(expected.square().sum(), (q, k, v)))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert_close((used_q, used_k), (cu_q.diff(), cu_k.diff()) if padded else (None, None))


def test_packed_forms_stack_after_the_token_dim():
    q, k, v = qkv(3, 3, heads=2, dim_v=3)
    mask = torch.tensor([[True, False, False], [True, True, False]])
    tokens, cu_seqlens, longest, packed, pad_out, pad_grad = generate_qkv(q, k, v, mask, mask, qkvpacked=True)
    assert_close((packed.unbind(2), tokens), ((q, k, v), packed[mask]))
    assert_close((pad_out(tokens[:, 0])[mask], pad_grad(tokens)[mask]), (q[mask], tokens))
    assert (cu_seqlens.tolist(), longest, tokens.is_leaf, tokens.requires_grad) == ([0, 1, 3], 2, True, True)

    q_unpad, tokens, cu_q, cu_k, max_q, max_k, same_q, packed, pad_out, pad_dq, pad_dkv = generate_qkv(
        q, k, v, None, mask, kvpacked=True
    )
    assert_close((same_q, pad_out(q_unpad), pad_dq(q_unpad)), (q, q, q))
    assert_close((packed.unbind(2), tokens, pad_dkv(tokens)[mask]), ((k, v), packed[mask], tokens))
    assert (cu_q.tolist(), cu_k.tolist(), max_q, max_k) == ([0, 3, 6], [0, 1, 3], 3, 2)
    with pytest.raises(LayoutError, match="same mask"):
        generate_qkv(q, k, v, None, mask, qkvpacked=True)


def test_unused_keys_take_room_in_the_unpadded_inputs():
    mask = torch.arange(7) < torch.tensor([[2], [5]])
    results = generate_qkv(*qkv(), None, mask, key_unused_mask=(torch.arange(7) == 5).expand(2, 7))
    assert (len(results[1]), results[5].tolist(), results[7].tolist()) == (9, [0, 3, 9], [2, 5])
