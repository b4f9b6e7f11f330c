"""`flash_attn_with_kvcache`, against dense attention on each sequence alone."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention import flash_attn_with_kvcache
from tests.attention.dense import dense_attention, problem
from tests.layouts import on

ANGLES = torch.linspace(0, 50, 24, dtype=torch.float64).view(12, 2)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def turned(x, positions, interleaved):
    """The rotary embedding of the first four dims of (seq, heads, dim), as a product of complex numbers."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    product = torch.complex(x[..., real], x[..., imaginary]) * (1j * ANGLES[positions, None]).exp()
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (True, False), (False, True)])
def test_each_sequence_gets_its_own_place_in_the_cache(causal, interleaved):
    (q, k, v), _ = problem(3, batch=3)
    caches = torch.randn(2, 5, 12, 2, 8).double()
    starts, rows, leftpads = [9, 0, 4], [4, 1, 2], [2, 0, 3]
    written, expected = caches.clone(), []
    for i, (start, row, leftpad) in enumerate(zip(starts, rows, leftpads, strict=True)):
        new = start + torch.arange(3)
        written[0, row, new], written[1, row, new] = turned(k[i], new, interleaved), v[i]
        query = turned(q[i], new if causal else [start] * 3, interleaved)
        expected.append(dense_attention(query[None], *written[:, row, None, leftpad : start + 3], causal))
    places = [torch.tensor(x, dtype=torch.int32) for x in (starts, rows, leftpads)]
    out = flash_attn_with_kvcache(
        q, *caches, k, v, *ROTARY.values(), *places, causal=causal, rotary_interleaved=interleaved, num_splits=2
    )
    assert_close((out, caches), (torch.cat(expected), written))


@pytest.mark.parametrize("layout", [None, "_, _, x", "_, x"])
def test_decoding_in_steps_equals_one_causal_call(layout):
    inputs, _ = problem(6)

    def decode():
        caches = [x.new_full((2, 9, 2, 8), torch.nan) for x in inputs[1:]]
        caches = [mw.distribute(x, on({"x": 2}, layout)) if layout else x for x in caches]
        outs = []
        for start, stop in [(0, 4), (4, 5), (5, 6)]:
            q, k, v = (x[:, start:stop] for x in inputs)
            outs.append(flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=start, causal=True))
        return torch.cat([x.full() if layout else x for x in outs], 1)

    assert_close(mw.simulate(decode, 2)[0] if layout else decode(), dense_attention(*inputs, causal=True))


def test_a_full_cache_is_only_read():
    (q, k, v), _ = problem(2, 7, heads=2)
    out, lse = flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    assert_close((out, lse), (dense_attention(q, k, v), (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5).logsumexp(3)))


def test_bad_calls_are_named_and_write_nothing():
    (q, k, v), _ = problem(3)
    caches = torch.zeros(2, 2, 20, 2, 8).double()
    for options, message in [
        ({"k": k, "v": v}, "cache_seqlens must say where"),
        ({"k": k, "v": v, "cache_seqlens": 18}, "3 new tokens fit in a cache of 20"),
        ({"k": k, "cache_seqlens": 0}, "NoneType"),
        ({"k": k[:, :, :1], "v": v[:, :, :1], "cache_seqlens": 0}, "k must be a tensor of"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "the cache has 2 rows"),
        ({"k": k, "v": v, "cache_seqlens": 10, **ROTARY}, "at least 13 by at most 4"),
        (ROTARY, "new keys and values"),
        ({"block_table": torch.zeros(2, 1)}, "paged"),
    ]:
        with pytest.raises(mw.MeshwrightError, match=message):
            flash_attn_with_kvcache(q, *caches, **options)
    assert not caches.any()
