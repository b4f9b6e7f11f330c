"""The adapter for Ascend NPUs, with the CPU posing as one, against a mock for what the operator's docs specify."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.attention import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from meshwright.attention.backends import ascend
from meshwright.attention.testing import attention_ref
from tests.attention.problems import on_ring, sized

TRIANGLE = torch.arange(2048) > torch.arange(2048)[:, None]


def scores_of(q, k, scale, atten_mask, sparse_mode):
    scores = torch.einsum("...qnd,...knd->...nqk", q, k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)) * scale
    if atten_mask is None:
        assert sparse_mode == 0
        return scores
    assert sparse_mode in (2, 3) and atten_mask.dtype == torch.bool and not atten_mask.is_inference()
    assert torch.equal(atten_mask, TRIANGLE)
    queries, keys = scores.shape[-2:]
    hidden = torch.arange(keys) > torch.arange(queries)[:, None] + (keys - queries if sparse_mode == 3 else 0)
    assert not hidden.all(1).any()
    return scores.masked_fill(hidden, -torch.inf)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    found = []

    def npu_fusion_attention(
        query,
        key,
        value,
        head_num,
        input_layout,
        *,
        atten_mask=None,
        scale=1.0,
        keep_prob=1.0,
        actual_seq_qlen=None,
        actual_seq_kvlen=None,
        sparse_mode=0,
    ):
        found.append(SimpleNamespace(**locals()))
        assert query.ndim == len(input_layout) and query.shape[-2] == head_num and key.shape == value.shape
        assert 0 < keep_prob <= 1

        def sequence(q, k, v):
            weights = torch.dropout(scores_of(q, k, scale, atten_mask, sparse_mode).softmax(2), 1 - keep_prob, True)
            return torch.einsum("nqk,knd->qnd", weights, v.repeat_interleave(head_num // v.shape[1], 1))

        if input_layout == "BSND":
            scores = scores_of(query, key, scale, atten_mask, sparse_mode)
            largest = scores.amax(3, keepdim=True)
            statistics = (x.repeat(1, 1, 1, 8) for x in (largest, (scores - largest).exp().sum(3, keepdim=True)))
            return torch.stack(list(map(sequence, query, key, value))), *statistics, *[None] * 4
        assert input_layout == "TND" and actual_seq_qlen[0] > 0 and actual_seq_qlen[-1] == len(query)
        parts = [x.tensor_split(ends[:-1]) for x, ends in [(query, actual_seq_qlen), (key, actual_seq_kvlen)]]
        return torch.cat(list(map(sequence, *parts, value.tensor_split(actual_seq_kvlen[:-1])))), *[None] * 6

    def npu_fusion_attention_grad(
        query,
        key,
        value,
        dy,
        head_num,
        input_layout,
        *,
        atten_mask=None,
        softmax_max=None,
        softmax_sum=None,
        attention_in=None,
        scale_value=1.0,
        sparse_mode=0,
    ):
        found.append(SimpleNamespace(input_layout="gradient", sparse_mode=sparse_mode))
        assert input_layout == "BSND" and key.shape == value.shape and query.shape == dy.shape == attention_in.shape
        for x in (softmax_max, softmax_sum):
            assert x.shape == (len(query), head_num, query.shape[1], 8) and x.dtype == torch.float32
            assert x.is_contiguous() and (x == x[..., :1]).all()
        scores, group = scores_of(query, key, scale_value, atten_mask, sparse_mode), head_num // key.shape[2]
        weights = (scores - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
        q, k, v, grad, out = (x.transpose(1, 2) for x in (query, key, value, dy, attention_in))
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        dscores = scale_value * weights * (grad @ v.mT - (grad * out).sum(3, keepdim=True))
        dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dscores.mT @ q, weights.mT @ grad))
        return *(x.transpose(1, 2) for x in (dscores @ k, dk, dv)), None

    operators = {x.__name__: x for x in (npu_fusion_attention, npu_fusion_attention_grad)}
    monkeypatch.setattr(ascend, "DEVICE", "cpu")
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(**operators))
    monkeypatch.delenv("NPU_FA2_SPARSE_MODE", raising=False)
    return found


def problem_of(*sizes, **options):
    return sized(*sizes, dtype=torch.float32, **options)


def assert_right(found, problem):
    assert_close(found, {name: x.float() for name, x in problem.expected().items()})


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    edges = torch.tensor(cu_seqlens_q), torch.tensor(cu_seqlens_k)
    return flash_attn_varlen_func(q[0], k[0], v[0], *edges, 99, 99, **options)[None]


@pytest.mark.parametrize(
    ("options", "mode"),
    [({"softmax_scale": 0.2}, 0), ({"causal": True}, 3), ({"causal": True, "alignment": "top-left"}, 2)],
)
def test_a_batch_and_packed_sequences(options, mode, calls):
    batch = problem_of(7, 11, **options)
    assert_right(batch.solve(flash_attn_func), batch)
    sequences = problem_of(7, 11, batch=1, cu_seqlens_q=[0, 0, 3, 3, 7], cu_seqlens_k=[0, 0, 5, 5, 11], **options)
    assert_right(sequences.solve(packed, backend="ascend"), sequences)
    assert [(call.input_layout, call.sparse_mode) for call in calls] == [("BSND", mode), ("TND", mode)]
    assert (calls[1].actual_seq_qlen, calls[1].actual_seq_kvlen) == ([3, 7], [5, 11])


def test_dropout_becomes_the_share_that_is_kept(calls):
    qkv = torch.randn(1, 5, 3, 2, 4)
    assert flash_attn_qkvpacked_func(qkv, 0.25).any() and calls[0].keep_prob == 0.75
    assert not flash_attn_qkvpacked_func(qkv, 1.0).any()


def test_the_causal_mask_is_made_once_for_each_device(calls):
    ascend._compressed_mask.cache_clear()
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            flash_attn_func(**problem_of(3).arguments, causal=True)
    assert calls[0].atten_mask is calls[1].atten_mask
    assert ascend._compressed_mask(torch.device("meta")).is_meta


@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_the_environment_sets_the_default_alignment(backend, monkeypatch):
    arguments = problem_of(4, 9, causal=True).arguments
    for (mode, default), (_, other) in pairwise([("2", "top-left"), ("3", "bottom-right"), ("2", "top-left")]):
        monkeypatch.setenv("NPU_FA2_SPARSE_MODE", mode)
        for given, meant in [(None, default), (other, other)]:
            found = flash_attn_func(**arguments, alignment=given, backend=backend)
            assert_close(found, attention_ref(**arguments, alignment=meant)[0])
    monkeypatch.setenv("NPU_FA2_SPARSE_MODE", "4")
    with pytest.raises(mw.LayoutError, match=r"NPU_FA2_SPARSE_MODE must be 2 .* or 3 .* not '4'"):
        flash_attn_func(**arguments, backend=backend)
    monkeypatch.setattr(ascend, "DEVICE", "npu")
    assert_close(flash_attn_func(**arguments, backend=backend), attention_ref(**arguments)[0])


MISFITS = {
    "window": problem_of(6, window_size=(2, 0)),
    "lse": problem_of(6, with_lse=True),
    "value dim": problem_of(6, v_dim=4),
    "a query without keys": problem_of(6, 4, causal=True),
    "no keys": problem_of(6, 0),
    "257 heads": problem_of(2, heads=257, kv_heads=1),
    "packed rows": problem_of(6, cu_seqlens=[0, 2, 6]),
    "tokens after the last sequence": problem_of(6, batch=1, cu_seqlens=[0, 2, 5]),
    "a sequence without keys": problem_of(6, batch=1, cu_seqlens_q=[0, 2, 6], cu_seqlens_k=[0, 0, 6]),
    "1025 sequences": problem_of(1025, batch=1, heads=1, kv_heads=1, cu_seqlens=list(range(1026))),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_call_beyond_the_operators_limits_is_cut_into_tiles_within_them(name, calls):
    assert_right(MISFITS[name].solve(flash_attn_func), MISFITS[name])
    assert all(
        call.input_layout == "gradient" or (call.input_layout == "BSND" and call.head_num <= 256) for call in calls
    )


@pytest.mark.parametrize("option", [{"softcap": 2.0}, {"dropout_p": 0.3}])
def test_what_changes_the_scores_of_a_ring_runs_on_another_kernel_or_says_why(option, calls):
    problem = problem_of(6, **option)
    assert_right(on_ring(problem, 2), problem)
    with pytest.raises(mw.UnsupportedError, match=f"no {min(option)}"):
        on_ring(problem, 2, backend="ascend")
    assert not calls


@pytest.mark.parametrize("backend", ["auto", "ascend"])
@pytest.mark.parametrize(
    "options",
    [{}, {"with_lse": True, "v_dim": 5, "learnable_sink": torch.linspace(-1, 1, 6)}, {"cu_seqlens": [0, 3, 190, 210]}],
)
def test_the_operator_serves_a_rings_blocks(options, backend, calls):
    problem = problem_of(210, batch=1, causal=True, **options)
    assert_right(on_ring(problem, 3, strategy="ring", backend=backend), problem)
    kinds = {(call.input_layout, call.sparse_mode) for call in calls}
    assert kinds >= {("BSND", 0), ("gradient", 0)} and ("cu_seqlens" in options or len(kinds) == 4)


def test_a_deterministic_ring_keeps_to_the_portable_kernel(calls):
    problem = problem_of(9, causal=True)
    assert_right(on_ring(problem, 3, attention=flash_attn_func, deterministic=True), problem)
    assert not calls
