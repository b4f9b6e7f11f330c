"""flash-attn's interface, used as its own tests use it."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright import attention as fa
from meshwright.attention.testing import attention_ref, generate_qkv, generate_random_padding_mask
from tests.attention.problems import sized
from tests.layouts import on

POSITIONAL = (0.0, 0.4, True, (5, -1), 2.0, torch.tensor([0.1, 0.2]).double(), True)
NAMED = dict(zip(["softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"], POSITIONAL[1:], strict=False))


def leaves(*sizes, **more):
    return [x.requires_grad_() for x in sized(*sizes, **more).arguments.values()]


def with_gradients(out, inputs):
    return [out, *torch.autograd.grad((out * out.detach().cos()).sum(), inputs)]


def test_every_form_takes_its_arguments_in_flash_attns_order():
    q, k, v = inputs = leaves(11, heads=2)
    expected = with_gradients(attention_ref(q, k, v, **NAMED)[0], inputs)
    qkv, kv, edges = torch.stack([q, k, v], 2), torch.stack([k, v], 2), torch.tensor([0, 11, 22], dtype=torch.int32)
    flat = [x.flatten(0, 1) for x in (q, k, v, qkv, kv)]
    for out in [
        fa.flash_attn_func(q, k, v, *POSITIONAL),
        fa.flash_attn_qkvpacked_func(qkv, *POSITIONAL),
        fa.flash_attn_kvpacked_func(q, kv, *POSITIONAL),
        fa.flash_attn_varlen_func(*flat[:3], edges, edges, 11, 11, *POSITIONAL),
        fa.flash_attn_varlen_qkvpacked_func(flat[3], edges, 11, *POSITIONAL),
        fa.flash_attn_varlen_kvpacked_func(flat[0], flat[4], edges, edges, 11, 11, *POSITIONAL),
    ]:
        assert_close(with_gradients(out.view_as(q), inputs), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("unused", [False, True])
def test_packed_sequences_equal_padded_ones(dropout, unused):
    q, k, v = inputs = leaves(140, 170, batch=5, heads=4)
    kept = [generate_random_padding_mask(n, 5, "cpu", "third", zero_lengths=True) for n in (140, 170)]
    extra = [mask.roll(3, 1) & ~mask & (torch.arange(mask.shape[1]) > 3) if unused else None for mask in kept]
    options = {
        "causal": True,
        "window_size": (60, 0),
        "sink_token_length": 2,
        "alibi_slopes": torch.rand(5, 4).double(),
    }
    options |= {f"{name}_descale": torch.rand(5, 2).double() for name in "qkv"}
    packed = generate_qkv(q, k, v, *kept, query_unused_mask=extra[0], key_unused_mask=extra[1])
    out, lse, weights = fa.flash_attn_varlen_func(
        *packed[:3],
        *packed[4:6],
        140,
        170,
        dropout,
        return_attn_probs=True,
        seqused_q=packed[6],
        seqused_k=packed[7],
        **options,
    )
    dropping = {"dropout_p": dropout, "dropout_mask": ~weights.signbit()} if dropout else {}
    expected, probabilities, expected_lse = attention_ref(q, k, v, *kept, **options, **dropping, return_lse=True)
    assert_close(weights.abs(), probabilities if dropout else probabilities.new_empty(0))
    assert_close(packed[14](lse.T)[kept[0]], expected_lse.mT[kept[0]])
    found = with_gradients(out, packed[:3])
    padded = [pad(x) for pad, x in zip([*packed[14:], packed[16]], found, strict=True)]
    assert_close(padded, with_gradients(expected, inputs))


def test_the_weights_of_a_batch_without_packing():
    q, k, v = leaves(9, 12)
    out, lse, weights = fa.flash_attn_func(q, k, v, 0.5, causal=True, return_attn_probs=True)
    expected = attention_ref(q, k, v, causal=True, dropout_p=0.5, dropout_mask=~weights.signbit(), return_lse=True)
    assert_close((out, weights.abs(), lse), expected)


def test_packed_sequences_on_a_ring():
    qkv, edges, slopes = torch.randn(23, 3, 2, 4).double(), torch.tensor([0, 9, 9, 23]), torch.rand(3, 2)

    def attention(x):
        return fa.flash_attn_varlen_qkvpacked_func(x, edges, 14, causal=True, alibi_slopes=slopes, return_lse=True)

    def program():
        return [x.full() for x in attention(mw.distribute(qkv, on({"cp": 3}, "zigzag(cp)")))]

    assert_close(mw.simulate(program, 3)[0], attention(qkv))


def test_bad_calls_are_named():
    x, edges = torch.zeros(8, 2, 4), torch.tensor([0, 3, 8])
    for call, message in [
        (lambda: fa.flash_attn_varlen_func(x, x, x, edges, edges, 4, 5), "max_seqlen_q is 4, but .* 5 tokens"),
        (lambda: fa.flash_attn_varlen_func(x, x, x, edges, edges[1:], 5, 5), "cu_seqlens_k must start at 0"),
        (lambda: fa.flash_attn_varlen_func(x, x, x, edges[None], edges, 5, 5), r"\(sequences \+ 1,\)"),
        (lambda: fa.flash_attn_varlen_func(x[None], x, x, edges, edges, 5, 5), r"\(tokens, heads, dim\)"),
        (lambda: fa.flash_attn_varlen_func(x, x, x, edges, edges, 5, 5, seqused_k=edges[1:]), "seqused_k"),
        (lambda: fa.flash_attn_varlen_func(x, x, x, edges, edges, 5, 5, block_table=edges), "paged"),
        (lambda: fa.flash_attn_qkvpacked_func(x[None, None]), r"\(batch, seq, 3, heads, dim\)"),
    ]:
        with pytest.raises(mw.MeshwrightError, match=message):
            call()
    with pytest.raises(TypeError, match="is_causal"):
        fa.flash_attn_func(x[None], x[None], x[None], is_causal=True)
