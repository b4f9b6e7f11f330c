"""Operators that address storage or change a shape in place. tests/tensor/test_programs.py draws chains of them."""

import copy

import pytest
import torch
import transformers as hf

import meshwright as mw
from tests.layouts import bytes_moved, numbered, on
from tests.tensor.test_behaviour import ROWS, on_two_ranks, same_on_two_ranks


def test_a_write_after_a_view_changed_its_shape_reaches_the_right_gradient():
    def program(place):
        x = place(numbered((3, 4))).requires_grad_()
        y = x.clone()
        view = y[None]
        view.squeeze_(0)
        view[0] = 0
        y.sum().backward()
        return [x.grad]

    same_on_two_ranks(program)


def test_a_base_that_changed_its_shape_keeps_its_views_and_can_be_detached():
    def program(place):
        x = place(numbered((3, 3))).requires_grad_()
        y = x.clone()
        row = y[0]
        y.note = "kept"
        assert y.t_() is y
        row.mul_(2)
        (y * numbered((3, 3))).sum().backward()
        assert (y.detach_().requires_grad, y.note) == (False, "kept")
        return x.grad, y

    same_on_two_ranks(program)


@pytest.mark.parametrize("part", [slice(2), slice(1, 4), slice(None, None, 2)])
@pytest.mark.parametrize("trains", [False, True])
def test_as_strided_outside_its_view_gives_torchs_gradient(part, trains):
    def program(place):
        x = place(numbered((2, 6))).requires_grad_()
        base = x * 1 if trains else x.detach() * 1
        view = base[0, part].as_strided((4,), (1,), 0)
        if not trains:
            base.mul_(x)
        (view * view).sum().backward()
        return [x.grad]

    same_on_two_ranks(program)


def test_a_view_that_resize_has_enlarged_gets_the_gradient_of_a_later_write():
    def program(place):
        x = place(numbered((4, 3))).requires_grad_()
        base = x.detach() * 1
        view = base[:1].resize_(6)
        base.mul_(x)
        (view * view).sum().backward()
        return [x.grad]

    same_on_two_ranks(program)


@on_two_ranks
def test_a_write_under_as_strided_outside_its_view_is_refused(x):
    base = x.requires_grad_() * 1
    outside = base[0].as_strided((6,), (1,)), torch.as_strided(input=base[:, 0], size=(3,), stride=(1,))
    inside = base[:, :2].as_strided((2,), (4,), 1)
    changed = base[0].as_strided_((6,), (1,))
    base.mul_(2)
    for view in (*outside, changed):
        with pytest.raises(mw.UnsupportedError, match="as_strided on the view's base"):
            view.sum()
    inside.sum().backward()
    assert x.grad.flatten().tolist() == [0, 2, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0]


def test_views_keep_their_offsets_through_detach_deepcopy_and_other_dtypes():
    def program(place):
        x = place(numbered((4, 4)))
        parts = [x[1:].detach(), x[::2, 1], x[1:].view(torch.int32)[:, 2:], torch.view_as_complex(x.view(4, 2, 2))[2]]
        twin, *twins = copy.deepcopy([x, *parts])
        twin.add_(1)
        twins[1].mul_(3)
        return twin, *twins, *(part.storage_offset() for part in parts), *(t.as_strided((3,), (2,), 1) for t in twins)

    same_on_two_ranks(program)


def test_assigned_data_is_shared_in_any_layout():
    def program(place):
        x, y, plain, z = place(numbered((4, 4))), place(numbered((4, 4))).T, numbered((4, 4)), place(numbered((4, 4)))
        x.data, z.data = y, plain
        for first, second in ((x, y), (z, plain)):
            first.add_(1)
            second.mul_(2)
        return x, y, z, plain

    same_on_two_ranks(program)


def test_a_write_through_a_copy_of_an_expanded_tensor_reaches_its_base():
    def program(place):
        x = place(numbered((4, 4)))
        copies = x.expand(2, 4, 4)[:, ::2, ::2]
        copies[1].add_(100)
        return x, copies

    same_on_two_ranks(program)


@pytest.mark.parametrize(("shape", "wrap"), [((4, 4), False), ((9, 3), True), ((9, 3), False), ((3, 3, 3), False)])
def test_fill_diagonal(shape, wrap):
    def program(place):
        x = place(numbered(shape)).requires_grad_()
        y = x.clone().fill_diagonal_(-1, wrap)
        (y * y).sum().backward()
        return y.detach(), x.grad

    same_on_two_ranks(program)


@on_two_ranks
def test_what_only_reorders_dims_or_fills_a_diagonal_sends_nothing(x):
    assert bytes_moved(lambda: (x.as_strided((4, 1, 3), (1, 7, 4)), x.fill_diagonal_(0), x.resize_(12)))[1] == 0


@on_two_ranks
def test_bad_calls_name_their_cause(x):
    with pytest.raises(RuntimeError, match="out of bounds for a storage of 12 elements"):
        x[1].as_strided((9,), (1,))
    row = x.requires_grad_()[0]
    with torch.no_grad(), pytest.raises(mw.UnsupportedError, match="leaf that requires grad"):
        x.t_()
    first = (base := row * 2)[:1]
    base.detach_().add_(1)
    with pytest.raises(mw.UnsupportedError, match="detached in place"):
        first * 2
    kept = (row * 2)[None]
    kept.retain_grad()
    with pytest.raises(mw.UnsupportedError, match="retain_grad"):
        kept.squeeze_(0)


@on_two_ranks
def test_a_rank_outside_the_mesh_follows(x):
    y = x.reshard(on({"y": 1}, "y", [1]))
    assert y[1].as_strided((2, 2), (1, 4)).t_().reshard(ROWS).tolist() == [[4, 5], [8, 9]]
    assert y.view(torch.int32).dtype == y.view(torch.int32).to_local().dtype == torch.int32
    assert y.resize_(20)[:2].reshard(ROWS).tolist() == [0, 1]


def test_swin_trains_as_on_one_device():
    config = hf.SwinConfig(image_size=16, patch_size=2, embed_dim=4, depths=[2], num_heads=[2], window_size=4)
    config.drop_path_rate = 0
    images = numbered((3, 3, 16, 16)).sin()

    def step(model, mesh):
        model = mw.parallelize(model, mesh) if mesh else model
        model(pixel_values=images, labels=torch.tensor([0, 1, 1])).loss.backward()
        return [p.grad.full() if mesh else p.grad for p in model.parameters()]

    model = hf.SwinForImageClassification(config).double()
    found = mw.simulate(step, 2, model, mw.Mesh({"fsdp": 2}))
    torch.testing.assert_close(found, [step(model, None)] * 2)
