"""Each operator under random uneven layouts, forward and backward, against plain torch."""

import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import meshwright as mw
from meshwright.strategies import meshes
from tests.layouts import bytes_moved, layouts, numbered, on

IDS = torch.tensor([[0, 4, 2], [2, 2, 1]])
TARGETS = torch.tensor([2, -100, 0, 1, -100])


def write_through_views(x, y):
    x = x * 1
    x[1:4].mul_(y[1:4])
    x[:, 0] = y[:, 1]
    x.view(-1)[3:7].add_(2)
    x[2].neg_()
    return x


WITH_RULES = {
    "broadcast": (lambda a, b, c: (a + b) * c - 2, (5, 3), (3,), (5, 1)),
    "linear_in_each": (lambda a, b: -(a * b) / 3 + a - b, (4, 3), (4, 3)),
    "not_linear": (lambda a, b: a / (b.abs() + 1) + F.silu(a) + F.gelu(b).pow(2), (4, 3), (1, 3)),
    "log_sigmoid": (lambda a: F.logsigmoid(a * 30), (4, 3)),
    "where": (lambda a, b: torch.where(a > 0, a, b).masked_fill(b < 0, 2.0), (4, 3), (4, 3)),
    "casts": (lambda a: a.float().double() + a.long(), (4, 3)),
    "in_place": (lambda a, b: (a * 1).add_(b).mul_(b).add_(1).clamp_(min=0), (4, 3), (3,)),
    "copy_and_fill": (lambda a, b: a.clone().copy_(b) + a.clone().fill_(2) + a.clone().zero_(), (4, 3), (3,)),
    "mm": (torch.matmul, (5, 3), (3, 4)),
    "bmm": (torch.matmul, (2, 3, 2, 4), (3, 4, 5)),
    "vectors": (lambda a, b, c: (c @ a) @ b + c @ (a @ b), (5, 3), (3,), (5,)),
    "linear": (F.linear, (2, 5, 3), (4, 3), (4,)),
    "baddbmm": (torch.baddbmm, (2, 1, 4), (2, 5, 3), (2, 3, 4)),
    "einsum": (lambda a, b: torch.einsum("bsh,hk->bks", a, b), (2, 5, 3), (3, 4)),
    "sum": (lambda a: a.sum(0) + a.sum((0, -1), keepdim=True) + a.sum(), (5, 3, 2)),
    "mean": (lambda a: a.mean(0) + a.mean(-1, keepdim=True) + a.mean(), (5, 3)),
    "norm": (lambda a: a.norm() + a.norm(1) + a.norm(torch.inf) + a.norm(dim=0), (5, 3)),
    "extremes": (lambda a: a.amax(0) + a.argmax(0) + a.var(0) + a.logsumexp(0), (5, 3)),
    "any_all": (lambda a: a * (a > 0).any(0) * (a > -9).all(), (5, 3)),
    "softmax": (lambda a: a.softmax(0) + a.log_softmax(-1), (5, 3)),
    "layer_norm": (lambda a, w, b: F.layer_norm(a, (3,), w, b), (2, 5, 3), (3,), (3,)),
    "layer_norm_plain": (lambda a: F.layer_norm(a, (5, 3)), (2, 5, 3)),
    "rms_norm": (lambda a, w: F.rms_norm(a, (3,), w), (2, 5, 3), (3,)),
    "embedding": (lambda w: F.embedding(IDS, w, padding_idx=1), (5, 3)),
    "cross_entropy": (lambda a: F.cross_entropy(a, TARGETS, label_smoothing=0.1), (5, 3)),
    "weighted_loss": (lambda a: F.cross_entropy(a, TARGETS, numbered((3,)) + 1), (5, 3)),
    "loss_per_token": (lambda a: F.cross_entropy(a, TARGETS, reduction="none"), (5, 3)),
    "loss_of_3_dims": (lambda a: F.cross_entropy(a, IDS), (2, 5, 3)),
    "reshape": (lambda a: a.reshape(6, 4).t().reshape(2, 12).flatten(), (2, 3, 4)),
    "size_one_dims": (lambda a: a.squeeze().unsqueeze(1).expand(-1, 2, -1), (3, 1, 4)),
    "one_element": (lambda a: a.squeeze() * 2, (1, 1)),
    "repeat_one_row": (lambda a: a[1:].repeat(3, 2), (2, 3)),
    "repeat_interleave": (lambda a: a.repeat_interleave(3, 1) + torch.repeat_interleave(a[:, :1], 6, -2), (3, 2, 3)),
    "empty": (lambda a: a.reshape(3, 0).sum(1) + a.sum(), (0, 3)),
    "permute": (lambda a: a.permute(2, 0, 1).transpose(0, -1).contiguous(), (2, 3, 4)),
    "slices": (lambda a: a[1:, :-1] + a[:-1, 1:] + a[-1, :3] + a[::2, 1::2].sum() + a[3:1].sum(), (7, 4)),
    "cat_split": (lambda a, b: torch.cat([*a.split(2, 1)[::-1], b], 1), (4, 5), (4, 2)),
    "split_at_indices": (lambda a: a.tensor_split((a[0, :2] * 0).long() + IDS[1, 1:].flip(0))[2], (4, 3)),
    "stack_unbind": (lambda a: torch.stack(a.unbind(1), 0), (4, 3)),
    "pad_tril": (lambda a: F.pad(a, (1, 2), value=3.0).tril(), (2, 4, 3)),
    "factories": (lambda a: a + torch.ones_like(a) + a.new_full((4, 3), 2) + a.new_ones(3), (4, 3)),
    "arg_extremes": (lambda a: a.max(0).values * a.min(0).indices + a.argmin() + a.max() + a.amin(), (5, 3)),
    "rotation": (lambda a: torch.view_as_real(torch.view_as_complex(a.cos()) * 1j), (5, 3, 2)),
    "histogram": (lambda a: a.detach().histc(4, -1, 1) * a[0, 0], (5, 3)),
    "dispersion": (lambda a: a.std(1) + torch.var_mean(a, 1, correction=0)[1] + a.var() + a.norm(3, 1), (5, 3)),
    "sort": (lambda a: a.sort(0).values.flip(1).roll(1, 0).cumprod(1).topk(2).values.repeat(2, 1, 1), (5, 3)),
    "repeat": (lambda a: a.repeat(2, 3, 2) * a.repeat(3, 1).sum(), (4, 3)),
    "searchsorted": (
        lambda a, b: b * torch.searchsorted(a.sort()[0], b) + a.sum() * torch.bucketize(b, a[0].sort()[0]),
        (3, 4),
        (3, 5),
    ),
    "solve_triangular": (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        (2, 3, 4, 4),
        (3, 4, 2),
    ),
    "diagonal_view": (lambda a: (b := a * 1).diagonal().mul_(2).sum() + b.unfold(0, 2, 1), (4, 4)),
    "index": (
        lambda a: a[IDS, :, IDS % 2].sum(-1) + a[:, 1, IDS % 2].sum(0) + a.index_select(0, IDS[0])[:, 0, 0],
        (5, 3, 2),
    ),
    "index_put": (lambda a, b: (a * 1).index_put_((IDS[0],), b).index_add(0, IDS[1], b), (5, 3), (3, 3)),
    "put_by_mask": (lambda a: (a * 1).index_put_((a > 0,), torch.tensor(2.0).double()), (5, 3)),
    "gather_scatter": (lambda a: a.scatter_add(0, IDS, a.gather(0, IDS)).scatter(1, IDS[1:], 3), (5, 3)),
    "conv": (F.conv1d, (2, 3, 5), (4, 3, 2), (4,)),
    "conv_transposed": (F.conv_transpose2d, (2, 3, 4, 3), (3, 2, 2, 2), (2,)),
    "conv_groups": (lambda a, w: F.conv1d(a, w, groups=2), (3, 4, 5), (6, 2, 2)),
    "images": (lambda a: F.interpolate(F.avg_pool2d(F.max_pool2d(a, 2), 2), scale_factor=2.0), (3, 2, 4, 4)),
    "unpool": (lambda a: F.max_unpool2d(*F.max_pool2d(a, 2, return_indices=True), 2), (3, 2, 4, 4)),
    "halos": (
        lambda a, w: F.max_pool2d(F.conv2d(F.pad(F.pad(a, (1, 1), "circular"), (0, 0, 2, 1), "reflect"), w), 2, 1),
        (2, 7, 5),
        (2, 2, 3, 2),
    ),
    "scans": (lambda a: a.cumsum(0) + a.cummax(0).values + a.cummin(1).values.logcumsumexp(1), (7, 5)),
    "group_norm": (lambda a, w, b: F.group_norm(a, 2, w, b), (3, 4, 3), (4,), (4,)),
    "mean_losses": (lambda a, b: F.mse_loss(a, b) + F.smooth_l1_loss(a, b * 2, reduction="sum"), (5, 3), (5, 3)),
    "write_through_views": (write_through_views, (5, 3), (5, 3)),
}

BY_FALLBACK = {
    "solve": (lambda a: torch.linalg.solve(a + 9 * torch.eye(3), a), (3, 3)),
    "data_dependent_shape": (lambda a: a.masked_select(a > 0), (5, 3)),
    "in_place": (lambda a, b: (a * 1).put_(IDS[0], b), (5, 3), (3,)),
    "conjugate": (lambda a, b: torch.fft.hfft2(z := torch.complex(a, b)).sum() + z.conj().imag * a, (4, 3), (4, 3)),
}


def check(data, fn, *shapes):
    mesh = data.draw(meshes(4, shuffled=True))
    generator = torch.Generator().manual_seed(0)
    # Quarters keep partial values exact, and distinct values keep maxima unique.
    wholes = [(torch.randperm(numbered(s).numel(), generator=generator).view(s).double() - 5.5) / 4 for s in shapes]
    drawn = [data.draw(layouts(mesh, shapes[0], ["sum", "avg"]))]
    drawn += [data.draw(layouts(mesh, shape, ["sum", "avg"]) | st.none()) for shape in shapes[1:]]
    leaves = [whole.clone().requires_grad_() for whole in wholes]
    expected = fn(*leaves)
    weights = torch.randn(expected.shape, dtype=expected.dtype, generator=generator)
    expected.backward(weights)

    def program():
        if mw.rank() not in mesh:
            return
        inputs = [(d.tensor(w) if d else w.clone()).requires_grad_() for d, w in zip(drawn, wholes, strict=True)]
        result = fn(*inputs)
        torch.testing.assert_close(result.full(), expected)
        (result * weights).sum().backward()
        for x, leaf, how in zip(inputs, leaves, drawn, strict=True):
            torch.testing.assert_close(x.grad.full() if how else x.grad, leaf.grad)

    mw.simulate(program, 4)


fewer = settings(max_examples=settings().max_examples // 10)


@pytest.mark.parametrize("name", WITH_RULES)
@fewer
@given(st.data())
def test_an_operator_with_a_rule(name, data):
    check(data, *WITH_RULES[name])


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@pytest.mark.parametrize("name", BY_FALLBACK)
@fewer
@given(st.data())
def test_an_operator_without_a_rule(name, data):
    check(data, *BY_FALLBACK[name])


def test_the_fallback_warns_once():
    def program():
        for size in (4, 5):
            mw.distribute(numbered((size,)), on({"x": 2}, "x")).median()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mw.simulate(program, 2)
    assert [(w.category, str(w.message).split()[0], w.filename) for w in caught] == [
        (mw.FallbackWarning, "aten.median.default", __file__)
    ]


def test_batch_norm_updates_split_running_statistics():
    def program(place):
        x, mean, var = (place(t) for t in (numbered((4, 3)), numbered((3,)), numbered((3,))))
        F.batch_norm(x.requires_grad_(), mean, var, training=True).sum().backward()
        return mean.tolist(), var.tolist()

    found = mw.simulate(program, 2, lambda t: mw.distribute(t, on({"x": 2}, "x")))
    torch.testing.assert_close(found, [program(lambda t: t)] * 2, rtol=1e-14, atol=0)


def test_known_traps_have_their_one_device_values():
    def program():
        layout = on({"x": 2}, "x")
        total = mw.distribute(numbered((10,)), layout).sum()
        x = mw.distribute(numbered((3, 4)), layout)
        assert not torch.equal(x, x.detach().clone().index_fill_(0, torch.tensor([2]), 0))
        return x.mean().item(), (total + 10).item(), (total + torch.tensor(10.0)).item()

    assert mw.simulate(program, 2) == [(5.5, 55, 55)] * 2


def test_a_linear_layer_and_a_shifted_loss_move_only_scalars():
    def program():
        x = mw.distribute(torch.randn(3, 9, 4), on({"dp": 2, "cp": 2}, "dp, zigzag(cp)")).requires_grad_()
        weight = mw.distribute(torch.randn(5, 4), on({"dp": 2, "cp": 2}, "_")).requires_grad_()
        F.cross_entropy(F.linear(x, weight)[:, :-1].flatten(0, 1), torch.randint(5, (24,))).backward()
        return mw.counters().bytes_received, x.grad.layout == x.layout, str(weight.grad.layout)

    # The loss and the number of targets, each from one peer along either axis.
    assert mw.simulate(program, 4) == [(2 * 2 * 4, True, "_ | sum(dp), sum(cp)")] * 4


def test_flattening_with_an_empty_shard_moves_nothing():
    def program():
        flat, received = bytes_moved(mw.distribute(numbered((6, 256)), on({"x": 4}, "x")).flatten)
        assert torch.equal(flat.full(), numbered((1536,)))
        return received, len(flat.to_local())

    assert mw.simulate(program, 4) == [(0, 512), (0, 512), (0, 512), (0, 0)]


def test_propagation_moves_the_smaller_operand():
    def program():
        x, w = mw.distribute(torch.ones(64, 4), on({"x": 2}, "x")), mw.distribute(torch.ones(4, 4), on({"x": 2}, "x"))
        y, received = bytes_moved(lambda: x @ w)
        return str(y.layout), received

    assert mw.simulate(program, 2) == [("x", 32)] * 2


@pytest.mark.parametrize("vocabulary", ["x", "zigzag(x)", "x[0, 1000, 1]"])
def test_a_split_vocabulary_is_never_gathered(vocabulary):
    table, ids = torch.randn(1001, 4, dtype=torch.float64), torch.randint(1001, (2, 7))

    def step(weight):
        logits = F.embedding(ids, weight, padding_idx=int(ids[0, 0])).tanh() @ weight.T
        loss = F.cross_entropy(logits.flatten(0, 1), ids.roll(1).flatten(), ignore_index=int(ids[1, 1]))
        loss = loss + logits.log_softmax(-1).gather(-1, ids[..., None]).sum()
        loss.backward()
        return loss, weight.grad, logits.argmax(-1)

    def program():
        weight = mw.distribute(table, on({"x": 3}, vocabulary)).requires_grad_()
        found, received = bytes_moved(lambda: step(weight))
        assert found[1].layout == weight.layout
        assert received < 8 * 14 * 1001 / 10
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([1001]), weight)
        return [x.full() for x in found]

    torch.testing.assert_close(mw.simulate(program, 3), [list(step(table.clone().requires_grad_()))] * 3)


def test_a_fused_weight_is_split_and_joined_with_no_message():
    def program():
        weight = mw.distribute(numbered((12, 3)), on({"x": 2}, "sections(x)[8, 2, 2]")).requires_grad_()
        parts = F.linear(torch.ones(5, 3).double(), weight).split([8, 2, 2], -1)
        torch.autograd.backward(parts, [torch.ones_like(part) for part in parts])
        padded = F.pad(parts[0], (2, 1))
        return [str(x.layout) for x in (*parts, padded)], mw.counters().bytes_received, weight.grad.to_local().tolist()

    assert mw.simulate(program, 2) == [(["_, x"] * 4, 0, [[5] * 3] * 6)] * 2


@pytest.mark.parametrize(
    ("x", "weight", "bias", "grad"),
    [
        ("a, zigzag(b)", "_", "_", "a, zigzag(b)"),
        ("a", "b", "b", "a, _, b"),
        ("a", "b", None, "_ | sum(b)"),
        ("_, a, b", "_, b", None, "_, a"),
        ("_, _, b", "a, b", None, "b"),
    ],
)
def test_linear_on_shards_that_fit_to_the_second_derivative(x, weight, bias, grad):
    wholes = [torch.randn(shape, dtype=torch.float64) for shape in [(3, 5, 2), (4, 2), (4,)][: 2 + bool(bias)]]
    seed = torch.randn(3, 5, 4, dtype=torch.float64)

    def derivatives(inputs, seed):
        inputs = [each.detach().requires_grad_() for each in inputs]
        out = F.linear(*inputs)
        first = torch.autograd.grad(out, inputs, seed, retain_graph=True)
        again = torch.autograd.grad(out, inputs, seed, create_graph=True)
        return [out, *first, *torch.autograd.grad(again[0].square().sum() + again[1].sin().sum(), inputs[:2])]

    def program():
        layout = partial(on, {"a": 2, "b": 3})
        inputs = [mw.distribute(whole, layout(text)) for whole, text in zip(wholes, (x, weight, bias), strict=False)]
        assert bytes_moved(lambda: F.linear(*inputs))[1] == 0
        return [each.full() for each in derivatives(inputs, mw.distribute(seed, layout(grad)))]

    torch.testing.assert_close(mw.simulate(program, 6)[5], derivatives(wholes, seed))


def test_a_maximum_over_a_sharded_dim_is_reduced_once_and_not_by_each_use():
    def program():
        top = mw.distribute(numbered((4, 3)), on({"x": 2}, "x")).amax(0)
        return bytes_moved(lambda: (top + top.exp()).to_local())[1], top.to_local().tolist()

    assert mw.simulate(program, 2) == [(0, [9, 10, 11])] * 2
