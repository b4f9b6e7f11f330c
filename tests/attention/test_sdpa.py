"""torch's own attention function on DistTensors, against the same call on plain tensors."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.attention.dense import needs_redispatch, problem, with_gradients
from tests.layouts import bytes_moved, on

sdpa = F.scaled_dot_product_attention


def compare(attention, notation, inputs, grad, *plain):
    inputs, grad = [x.transpose(1, 2) for x in inputs], grad.transpose(1, 2)

    def program():
        return with_gradients(attention, [*(mw.distribute(x, on({"x": 3}, notation)) for x in inputs), *plain], grad)

    for found in mw.simulate(program, 3):
        torch.testing.assert_close(found, with_gradients(attention, [*inputs, *plain], grad))


@pytest.mark.parametrize("notation", ["_, _, zigzag(x)", "x", "_, x", "_"])
@pytest.mark.parametrize("k_len", [4, 7, 11])
def test_is_causal_keeps_torchs_top_left_meaning(notation, k_len):
    compare(partial(sdpa, is_causal=True, enable_gqa=True, scale=0.3), notation, *problem(7, k_len))


@pytest.mark.parametrize("notation", ["x", "_, x", "_, _, zigzag(x)"])
@pytest.mark.parametrize("shape", [(7, 7), (2, 1, 7, 7), (1, 6, 1, 7)])
def test_a_mask_and_its_gradient(notation, shape):
    compare(partial(sdpa, enable_gqa=True), notation, *problem(7), torch.randn(shape, dtype=torch.float64))


def test_k_and_v_with_different_heads():
    (q, k, _), grad = problem(7, heads=6, kv_heads=2)
    compare(partial(sdpa, enable_gqa=True), "_, _, x", [q, k, problem(7, kv_heads=3)[0][2]], grad)


@needs_redispatch
def test_a_rank_with_an_empty_shard_repeats_a_checkpoint_and_refuses_a_bad_mask_too():
    inputs = [torch.randn(1, 2, 6, 8, dtype=torch.float64) for _ in range(3)]

    def program():
        split = [
            mw.distribute(x, on({"dp": 2}, text)) for x, text in zip(inputs, ["dp", "_, dp", "_, dp"], strict=True)
        ]
        with pytest.raises(mw.LayoutError, match="attn_mask must be bool, float32"):
            sdpa(*split, torch.zeros(6, 6).half())
        return with_gradients(partial(checkpoint, sdpa, use_reentrant=False), split, 1)

    torch.testing.assert_close(mw.simulate(program, 2)[1], with_gradients(sdpa, inputs, 1))


def test_fewer_kv_heads_than_ranks_need_no_message_and_leave_no_rank_idle():
    inputs, grad = problem(7, heads=8, kv_heads=2)
    inputs, grad = [x.transpose(1, 2) for x in inputs], grad.transpose(1, 2)

    def attention(q, k, v):
        out, received = bytes_moved(lambda: sdpa(q, k, v, enable_gqa=True))
        assert (received, out.to_local().shape[1]) == (0, 2)
        return out

    def program():
        split = [mw.distribute(x, on({"tp": 4}, text)) for x, text in zip(inputs, ["_, tp", "_", "_"], strict=True)]
        return with_gradients(attention, split, grad)

    torch.testing.assert_close(mw.simulate(program, 4)[3], with_gradients(partial(sdpa, enable_gqa=True), inputs, grad))


def test_three_dims():
    compare(lambda *x: sdpa(*(t[:, 0] for t in x), is_causal=True).unsqueeze(1), "_, _, x", *problem(7, 7, 2, 1, 1))


def test_autocast_applies():
    def program():
        x = mw.distribute(torch.randn(1, 2, 6, 8), on({"x": 2}, "_, _, x"))
        with torch.autocast("cpu"):
            return sdpa(x, x, x.bfloat16()).dtype

    assert mw.simulate(program, 2) == [torch.bfloat16] * 2


@needs_redispatch
def test_attention_is_caught_inside_multihead_attention():
    def program(layer, x):
        x = x if mw.world_size() == 1 else mw.distribute(x, on({"x": 2}, "_, zigzag(x)"))
        return layer(x, x, x, need_weights=False)[0].tolist()

    layer, x = torch.nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 7, 8)
    torch.testing.assert_close(torch.tensor(mw.simulate(program, 2, layer, x)[0]), torch.tensor(program(layer, x)))


@pytest.mark.parametrize("notation", ["_, _, zigzag(x)", "_, x"])
def test_torchs_lower_right_bias(notation):
    from torch.nn.attention.bias import causal_lower_right

    compare(partial(sdpa, attn_mask=causal_lower_right(5, 8)), notation, *problem(5, 8, kv_heads=6))


@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 4), (5, 4), (5, 3), (7, 5)],
        [(2, 3, 7, 4), (1, 3, 5, 4), (3, 5, 4), (5,)],
        [(2, 1, 7, 4), (2, 3, 5, 4), (2, 1, 5, 4), (3, 7, 1)],
        [(2, 3, 2, 7, 4), (3, 1, 5, 4), (2, 1, 1, 5, 4), (3, 1, 7, 5)],
    ],
)
def test_any_number_of_dims_that_broadcast(shapes):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    grad = torch.randn_like(sdpa(*inputs))

    def program():
        split = [mw.distribute(x, mw.Layout(mw.Mesh({"x": 2}), [mw.Shard(-2)])) for x in inputs[:3]]
        return with_gradients(sdpa, [*split, inputs[3]], grad)

    torch.testing.assert_close(mw.simulate(program, 2)[0], with_gradients(sdpa, inputs, grad))


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.arange(5) < torch.arange(5)[:, None]}])
def test_dropout_drops_weights_of_torchs_attention_alike_in_every_layout(options):
    q, k = torch.randn(2, 4, 5, 3, dtype=torch.float64), torch.randn(2, 2, 5, 3, dtype=torch.float64)
    # With these values, the result is the weights themselves.
    v = torch.eye(5, dtype=torch.float64).expand(2, 2, 5, 5)

    def program(notation):
        inputs = [mw.distribute(x, on({"x": 2}, notation)) for x in (q, k, v)]
        return sdpa(*inputs, dropout_p=0.25, enable_gqa=True, **options).full()

    found, weights = mw.simulate(program, 2, "x")[0], sdpa(q, k, v, enable_gqa=True, **options)
    for notation in ("_, x", "_, _, x"):
        torch.testing.assert_close(mw.simulate(program, 2, notation)[1], found)
    torch.testing.assert_close(found, weights * (found != 0) / 0.75)
    assert 0.1 < (found[weights != 0] == 0).double().mean() < 0.4


def test_a_sequence_that_one_rank_holds_sends_nothing():
    """A vision tower that is split by whole images calls attention once for each."""
    q = torch.randn(1, 4, 64, 8, dtype=torch.float64, requires_grad=True)

    def program(q):
        x = mw.distribute(q.detach(), mw.Layout(mw.Mesh({"fsdp": 2}), "_, _, fsdp[0, 64]")).requires_grad_()
        with mw.trace() as trace:
            out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
            (out + mw.ring_attention(*[x.transpose(1, 2)] * 3, causal=True).transpose(1, 2)).backward(x.detach())
        return out.full(), x.grad.full(), sum(event.bytes_received for event in trace.events if event.shape)

    out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    expected = out, *torch.autograd.grad(2 * out, q, q), 0
    torch.testing.assert_close(mw.simulate(program, 2, q), [expected] * 2)


def test_a_mask_that_is_split_by_queries_stays_so():
    q, mask = torch.randn(2, 4, 13, 8), torch.randn(2, 1, 13, 13)

    def program():
        x, bias = (mw.distribute(x, mw.Layout(mw.Mesh({"cp": 2}), "_, _, zigzag(cp)")) for x in (q, mask))
        with mw.trace() as trace:
            out = F.scaled_dot_product_attention(x, x, x, bias)
        return out.full(), sum(event.shape is not None for event in trace.events)

    torch.testing.assert_close(mw.simulate(program, 2)[0], (F.scaled_dot_product_attention(q, q, q, mask), 0))
