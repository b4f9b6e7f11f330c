import pytest
import torch

from meshwright import LayoutError
from meshwright.attention import from_zigzag, to_zigzag


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_rank_i_has_chunk_i_from_each_end_at_any_length(ranks):
    for length in range(35):
        x = torch.randn(2, length, 3)
        chunks = x.tensor_split(2 * ranks, dim=1)
        expected = torch.cat([chunk for i in range(ranks) for chunk in (chunks[i], chunks[-1 - i])], dim=1)
        assert torch.equal(to_zigzag(x, ranks), expected)
        assert torch.equal(from_zigzag(expected, ranks), x)


@pytest.mark.parametrize(("there", "back"), [(to_zigzag, from_zigzag), (from_zigzag, to_zigzag)])
def test_the_gradient_is_the_opposite_order(there, back):
    x, grad = torch.randn(2, 2, 3, 11)
    there(x.requires_grad_(), 3, dim=-1).backward(grad)
    assert torch.equal(x.grad, back(grad, 3, dim=2))


@pytest.mark.parametrize("reorder", [to_zigzag, from_zigzag])
@pytest.mark.parametrize(("ranks", "dim", "message"), [(0, 0, "ranks"), (2.0, 0, "ranks"), (2, 1, r"dim is 1.*\(4,\)")])
def test_bad_input_is_named(reorder, ranks, dim, message):
    with pytest.raises(LayoutError, match=message):
        reorder(torch.ones(4), ranks, dim)
