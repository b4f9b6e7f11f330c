"""`x.data = y`, for each mix of plain tensor and DistTensor."""

import pytest
import torch

import meshwright as mw
from tests.layouts import numbered, on


@pytest.mark.parametrize("notation", ["x", "_, zigzag(x)", "_", "| sum(x)"])
@pytest.mark.parametrize("parameter", [False, True])
def test_a_plain_tensor_gets_the_whole_value(notation, parameter):
    def program():
        plain = torch.nn.Parameter(torch.zeros(4)) if parameter else torch.zeros(4)
        plain.data = mw.distribute(numbered((3, 4)), on({"x": 2}, notation)).requires_grad_()
        assert not isinstance(plain, mw.DistTensor)
        assert plain.requires_grad == parameter
        return (plain * 2).detach()

    torch.testing.assert_close(mw.simulate(program, 2), [numbered((3, 4)) * 2] * 2)


@pytest.mark.parametrize("source", [None, "x", "_", "| sum(x)"])
@pytest.mark.parametrize(
    ("old", "shape", "new"),
    [
        ("x[1, 2]", (3, 4), "x[1, 2]"),
        ("x[1, 2]", (3, 7), "x[1, 2]"),
        ("x[1, 2]", (5, 4), "x"),
        ("_, zigzag(x)", (2, 9), "_, zigzag(x)"),
        ("_, x", (5,), "_"),
    ],
)
def test_a_parameter_keeps_its_layout_where_that_fits(source, old, shape, new):
    def program():
        weight = torch.nn.Parameter(mw.ones((3, 4), on({"x": 2}, old)))
        weight.data = mw.distribute(numbered(shape), on({"x": 2}, source)) if source else numbered(shape)
        assert (weight.shape, weight.dtype, weight.layout) == (shape, torch.float64, on({"x": 2}, new))
        weight.square().sum().backward()
        torch.optim.SGD([weight], lr=0.25).step()
        return weight.detach().full()

    torch.testing.assert_close(mw.simulate(program, 2), [numbered(shape) / 2] * 2)


def test_a_parameter_of_fully_shard_still_refuses_each_ranks_own_batch():
    def program():
        weight = mw.fully_shard(torch.nn.Linear(4, 4), mw.Mesh({"fsdp": 2})).weight
        weight.data = torch.ones(6, 4)
        with pytest.raises(mw.LayoutError, match="may differ by rank"):
            weight @ torch.ones(4)

    mw.simulate(program, 2)


def test_plain_tensors_are_assigned_as_torch_does_it():
    x, y = torch.zeros(2), torch.ones(3)
    x.data = y
    assert (x.data.data_ptr(), x.shape) == (y.data_ptr(), (3,))
    assert torch.Tensor.data is torch._C.TensorBase.data
    with pytest.raises(TypeError, match="has to be a tensor"):
        x.data = 3

    def doubled(x):
        x.data = x.data * 2
        return x + 1

    assert torch.compile(doubled, backend="eager", fullgraph=True)(x).tolist() == [3] * 3
