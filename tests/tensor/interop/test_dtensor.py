"""To and from DTensor, on real processes."""

from itertools import product

import pytest
import torch
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import meshwright as mw
from tests.layouts import Drawn, numbered, on

PLACEMENTS = [(mw.Replicate(), dtensor.Replicate()), *((mw.Shard(d), dtensor.Shard(d)) for d in (0, 1))]
PLACEMENTS += [(mw.Partial(op), dtensor.Partial(op)) for op in ("sum", "avg")]


def round_trips():
    mesh = mw.Mesh({"x": 2, "y": 2})
    device_mesh = mw.to_device_mesh(mesh)
    assert (mw.from_device_mesh(device_mesh), mw.to_device_mesh(mesh) is device_mesh) == (mesh, True)
    assert mw.from_device_mesh(device_mesh["x"]) == mesh.submesh(y=mw.rank() % 2)
    for shape, first, second in product([(5, 7), (1, 3)], PLACEMENTS, PLACEMENTS):
        whole, (ours, theirs) = numbered(shape), zip(first, second, strict=True)
        if {type(p) for p in ours} == {mw.Partial} and ours[0] != ours[1]:
            continue  # DTensor mixes no reductions.
        x = Drawn(mw.Layout(mesh, ours)).tensor(whole).requires_grad_()
        peer = mw.to_dtensor(x)
        assert (peer.placements, peer.to_local().data_ptr()) == (theirs, x.to_local().data_ptr())
        assert torch.equal(peer.full_tensor(), whole)
        (peer.full_tensor() * whole).sum().backward()
        assert torch.equal(x.grad.full(), whole)
        leaf = peer.detach().requires_grad_()
        back = mw.from_dtensor(leaf)
        assert (back.layout, back.to_local().data_ptr()) == (x.layout, x.to_local().data_ptr())
        (back * whole).sum().backward()
        assert torch.equal(leaf.grad.full_tensor(), whole)
    return True


def test_both_ways_share_memory_and_pass_gradients(four_processes):
    assert all(four_processes(round_trips))


def other_layouts():
    whole = numbered((6, 4))
    for text in ("zigzag(x), y", "y*x", "_, y[1, 3] | sum(x)"):
        x = mw.distribute(whole, on({"x": 2, "y": 2}, text))
        assert torch.equal(mw.to_dtensor(x).full_tensor(), whole)
        assert torch.equal((mw.to_dtensor(x.T).reshape(-1) * 2).full_tensor(), whole.T.flatten() * 2)
    layer = torch.nn.Linear(4, 8)
    expected, device_mesh = layer.weight.detach().clone(), mw.to_device_mesh(mw.Mesh({"dp": 2, "tp": 2}))
    fully_shard(parallelize_module(layer, device_mesh["tp"], ColwiseParallel()), mesh=device_mesh["dp"])
    weight = mw.from_dtensor(layer.weight)
    weight.square().sum().backward()
    assert str(weight.layout) == "tp*dp"
    assert torch.equal(weight.full(), expected)
    assert torch.equal(layer.weight.grad.full_tensor(), 2 * expected)
    with pytest.raises(mw.LayoutError, match=r"met a DTensor.*from_dtensor"):
        weight + layer.weight
    with pytest.raises(mw.UnsupportedError, match="ascend along each axis"):
        mw.to_device_mesh(mw.Mesh({"x": 4}, [3, 2, 1, 0]))
    return True


def test_layouts_that_only_one_side_has(four_processes):
    assert all(four_processes(other_layouts))


def test_bad_conversions_are_named():
    with pytest.raises(mw.UnsupportedError, match=r"needs torch\.distributed"):
        mw.to_dtensor(mw.ones((2,), on({"x": 1}, "x")))
    for convert in (mw.to_dtensor, mw.from_dtensor, mw.to_device_mesh, mw.from_device_mesh):
        with pytest.raises(mw.LayoutError, match="not Tensor"):
            convert(torch.ones(2))
