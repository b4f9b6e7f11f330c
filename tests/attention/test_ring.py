import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.attention import kernels, ring
from meshwright.strategies import meshes
from tests.attention.dense import dense_attention, needs_redispatch, problem, with_gradients
from tests.layouts import layouts, on


def on_ring(inputs, split="zigzag(cp)"):
    return [mw.distribute(x, on({"cp": mw.world_size()}, f"_, {split}")) for x in inputs]


@given(
    ranks=st.integers(1, 6),
    split=st.sampled_from(["cp", "zigzag(cp)"]),
    causal=st.booleans(),
    q_len=st.integers(0, 40),
    k_len=st.none() | st.integers(0, 40),
    kv_heads=st.sampled_from([1, 2, 6]),
    v_dim=st.sampled_from([8, 5]),
    scale=st.sampled_from([None, 0.7]),
)
def test_a_ring_equals_dense_attention(ranks, split, causal, q_len, k_len, kv_heads, v_dim, scale):
    inputs, grad = problem(q_len, k_len, kv_heads=kv_heads, v_dim=v_dim)
    expected = with_gradients(partial(dense_attention, causal=causal, scale=scale), inputs, grad)
    attention = partial(mw.ring_attention, causal=causal, softmax_scale=scale)
    for found in mw.simulate(lambda: with_gradients(attention, on_ring(inputs, split), grad), ranks):
        torch.testing.assert_close(found, expected)


@given(st.data(), meshes(12), st.booleans(), st.sampled_from([7, 10]))
def test_any_layouts_work_and_the_result_is_laid_out_like_q(data, mesh, causal, k_len):
    inputs, grad = problem(7, k_len)
    drawn = [data.draw(layouts(mesh, x.shape)) for x in inputs]
    expected = with_gradients(partial(dense_attention, causal=causal), inputs, grad)

    def attention(q, k, v):
        out = mw.ring_attention(q, k, v, causal=causal)
        assert out.layout == q.layout
        return out

    def program():
        return with_gradients(attention, [d.tensor(x) for d, x in zip(drawn, inputs, strict=True)], grad)

    torch.testing.assert_close(mw.simulate(program, mesh.size)[-1], expected)


def causal_on_both_layouts(inputs, grad):
    attention = partial(mw.ring_attention, causal=True)
    return [with_gradients(attention, on_ring(inputs, split), grad) for split in ("cp", "zigzag(cp)")]


def test_a_ring_of_real_processes():
    inputs, grad = problem(1201, batch=1, dim=64)
    expected = with_gradients(partial(dense_attention, causal=True), inputs, grad)
    torch.testing.assert_close(mw.launch(causal_on_both_layouts, 3, inputs, grad), [[expected] * 2] * 3)


@pytest.mark.parametrize("v_dim", [8, 3], ids=["fused", "portable"])
@pytest.mark.parametrize("causal", [False, True])
def test_plain_strided_tensors_longer_than_a_tile(v_dim, causal):
    inputs, grad = problem(600, 530, v_dim=v_dim)
    strided = [x.transpose(1, 3).contiguous().transpose(1, 3) for x in inputs]
    found = with_gradients(partial(mw.ring_attention, causal=causal), strided, grad)
    torch.testing.assert_close(found, with_gradients(partial(dense_attention, causal=causal), inputs, grad))


@pytest.mark.parametrize("ranks", [1, 4, 8])
def test_bfloat16_is_within_twice_the_error_of_one_fused_call(ranks):
    def fused(*inputs):
        heads_first = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)

    inputs, grad = problem(257, dim=32, dtype=torch.bfloat16)
    exact = with_gradients(partial(dense_attention, causal=True), [x.double() for x in inputs], grad)
    attention = partial(mw.ring_attention, causal=True)
    found = mw.simulate(lambda: with_gradients(attention, on_ring(inputs), grad), ranks)[0]
    for ours, theirs, truth in zip(found, with_gradients(fused, inputs, grad), exact, strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


@pytest.mark.parametrize("reentrant", [False, True])
@needs_redispatch
def test_checkpointing_repeats_the_ring(reentrant):
    inputs, grad = problem(9, kv_heads=6)

    def attention(*inputs):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), is_causal=True).transpose(1, 2)

    wrapped = partial(checkpoint, attention, use_reentrant=reentrant)
    found = mw.simulate(lambda: with_gradients(wrapped, on_ring(inputs), grad), 2)[0]
    torch.testing.assert_close(found, with_gradients(partial(dense_attention, causal=True), inputs, grad))


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_rank_holds_all_keys_and_the_next_ones_arrive_during_compute(ranks, monkeypatch):
    inputs, grad = problem(72)
    alive, peak, overlapped = ([[] for _ in range(ranks)] for _ in range(3))
    in_flight = [False] * ranks
    post = ring.post

    def watched_post(sends, receives, purpose):
        wait, rank = post(sends, receives, purpose), mw.rank()
        if "gradients" in purpose[0]:
            return wait
        alive[rank].append((weakref.ref(receives[0][1].untyped_storage()), receives[0][1].shape[1]))
        peak[rank].append(72 // ranks + sum(tokens for storage, tokens in alive[rank] if storage() is not None))
        in_flight[rank] = True
        return lambda: (wait(), in_flight.__setitem__(rank, False))

    def watched(kernel):
        def run(*args, **kwargs):
            overlapped[mw.rank()].append(in_flight[mw.rank()])
            return kernel(*args, **kwargs)

        return run

    monkeypatch.setattr(ring, "post", watched_post)
    for name in ("forward", "backward"):
        monkeypatch.setattr(kernels.FusedKernel, name, watched(getattr(kernels.FusedKernel, name)))
    mw.simulate(lambda: with_gradients(mw.ring_attention, on_ring(inputs), grad), ranks)
    assert all(max(held) < 72 for held in peak)
    # Only the last block of forward, and of backward, has nothing left to wait for.
    assert all(calls.count(False) == 2 < len(calls) for calls in overlapped)


@pytest.mark.parametrize(
    ("which", "rows", "value"), [(1, slice(4, None), -torch.inf), (0, 2, torch.nan), (2, 5, torch.inf)]
)
def test_values_that_are_not_finite_come_out_as_on_one_device(which, rows, value):
    inputs = [x.abs() for x in problem(9, dtype=torch.float32)[0]]
    inputs[which][:, rows] = value
    found = mw.simulate(lambda: mw.ring_attention(*on_ring(inputs)).full(), 2)[0]
    torch.testing.assert_close(found, dense_attention(*inputs).float(), equal_nan=True)


def test_keys_go_only_to_ranks_that_see_them():
    inputs, _ = problem(8)

    def program():
        mw.ring_attention(*on_ring(inputs, "cp"), causal=True)
        return mw.counters().bytes_received

    shard = (inputs[1].nbytes + inputs[2].nbytes) // 4
    assert mw.simulate(program, 4) == [0, shard, 2 * shard, 3 * shard]


def test_bad_calls_are_named_before_anything_is_sent():
    def program():
        q, k, v = on_ring(problem(8, kv_heads=3)[0])
        for arguments, options, kind, message in [
            ((q[:, :, :4], k, v), {}, mw.LayoutError, "4 query heads are not a multiple of the 3"),
            ((q, k, v[:, :4]), {}, mw.LayoutError, r"v is \(2, 4, 3, 8\)"),
            ((q[0], k, v), {}, mw.LayoutError, "4 dims"),
            ((q.float(), k, v), {}, mw.LayoutError, "one float dtype"),
            ((q, k, v), {"dropout_p": 0.1}, mw.UnsupportedError, "dropout_p"),
            ((q, k, v), {"window_size": (4, 0)}, mw.UnsupportedError, "window_size"),
            ((q, k, v), {"cu_seqlens": torch.tensor([0, 8])}, mw.UnsupportedError, "cu_seqlens"),
            ((q, k, v), {"is_causal": True}, TypeError, "is_causal"),
        ]:
            with pytest.raises(kind, match=message):
                mw.ring_attention(*arguments, **options)
        return mw.counters().bytes_sent

    assert mw.simulate(program, 2) == [0, 0]
