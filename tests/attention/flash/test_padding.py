import pytest
import torch

from meshwright.attention.flash.padding import index_first_axis, index_put_first_axis, pad_input, unpad_input
from meshwright.base.errors import LayoutError

MASK = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.uint8])
@pytest.mark.parametrize("trailing", [(), (3,), (2, 3), (0,)])
def test_unpadding_lists_the_kept_tokens_and_padding_puts_them_back(mask_dtype, trailing):
    x = torch.randn(3, 4, *trailing)
    tokens, indices, cu_seqlens, longest, seqused = unpad_input(x, (MASK * 7).to(mask_dtype))
    assert torch.equal(tokens, x[MASK.bool()])
    assert (indices.tolist(), cu_seqlens.tolist(), seqused.tolist()) == ([0, 2, 8, 9, 10], [0, 2, 2, 5], [2, 0, 3])
    assert (type(longest), longest, cu_seqlens.dtype, seqused.dtype) == (int, 3, torch.int32, torch.int32)
    x[MASK == 0] = 0
    assert torch.equal(pad_input(tokens, indices, 3, 4), x)


def test_unused_slots_take_room_once_and_are_not_counted_as_used():
    unused = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]])
    tokens, _, cu_seqlens, longest, seqused = unpad_input(torch.arange(12).view(3, 4), MASK, unused)
    assert tokens.tolist() == [0, 2, 4, 8, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest, seqused.tolist()) == ([0, 2, 3, 7], 4, [2, 0, 3])


@pytest.mark.parametrize(("batch", "seqlen"), [(0, 4), (2, 0), (0, 0), (2, 3)])
def test_a_batch_with_no_tokens_makes_the_round_trip(batch, seqlen):
    x = torch.randn(batch, seqlen, 5)
    tokens, indices, cu_seqlens, longest, _ = unpad_input(x, torch.zeros(batch, seqlen, dtype=torch.bool))
    assert (tokens.shape, cu_seqlens.tolist(), longest) == ((0, 5), [0] * (batch + 1), 0)
    assert torch.equal(pad_input(tokens, indices, batch, seqlen), torch.zeros_like(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_round_trip_masks_values_and_gradients_in_their_own_dtype(dtype):
    x, grad = torch.randn(2, 3, 4, 2).to(dtype)
    tokens, indices, *_ = unpad_input(x.requires_grad_(), MASK)
    padded = pad_input(tokens, indices, 3, 4)
    padded.backward(grad)
    assert tokens.dtype == padded.dtype == dtype
    assert torch.equal(padded.double(), x.double() * MASK[..., None])
    assert torch.equal(x.grad.double(), grad.double() * MASK[..., None])


def test_indexing_takes_any_order_and_adds_the_gradients_of_repeats():
    x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    picked = index_first_axis(x, torch.tensor([2, 0, 2], dtype=torch.int32))
    picked.sum().backward()
    assert (picked.tolist(), x.grad.tolist()) == ([3, 1, 3], [1, 0, 2])
    assert index_put_first_axis(x, torch.tensor([3, 0, 1], dtype=torch.int32), 5).tolist() == [2, 3, 0, 1, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unpad_input(torch.ones(4, 3), MASK), r"attention_mask has shape \(3, 4\)"),
        (lambda: unpad_input(torch.ones(3, 4), MASK, MASK[:1]), r"unused_mask has shape \(1, 4\)"),
        (lambda: pad_input(torch.ones(3), torch.arange(2), 2, 2), "hidden_states .* 2 indices"),
        (lambda: pad_input(torch.ones(5), torch.arange(5), 2, 2), "from 0 to 4, but there are 4 rows"),
        (lambda: index_first_axis(torch.ones(2), torch.tensor([True, False])), "indices .* torch.bool"),
        (lambda: index_put_first_axis(torch.ones(1), torch.tensor([0]), -1), "first_axis_dim"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(LayoutError, match=message):
        call()
