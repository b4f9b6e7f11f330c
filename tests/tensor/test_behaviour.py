"""A DistTensor does what is asked of any tensor, or says why not."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from tests.layouts import bytes_moved, numbered, on

ROWS = on({"x": 2}, "x")


def on_two_ranks(test):
    def run():
        mw.simulate(lambda: test(mw.distribute(numbered((3, 4)), ROWS)), 2)

    return run


@on_two_ranks
def test_one_rank_can_print_alone(x):
    loss = x.mean()
    if mw.rank() == 0:
        assert (loss.item(), float(loss), f"{loss:.2f}", bool(loss > 5)) == (5.5, 5.5, "5.50", True)
        assert 'DistTensor(shape=(3, 4), layout="x, _"' in repr(x)


@on_two_ranks
def test_lists_arrays_and_copies(x):
    assert x.tolist() == x.numpy().tolist() == numbered((3, 4)).tolist()
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 0
    twin = copy.deepcopy(x)
    x.zero_()
    assert (twin.layout, twin.sum().item()) == (ROWS, 66)


@on_two_ranks
def test_a_slice_of_a_split_dim_is_a_true_view(x):
    view, received = bytes_moved(lambda: x[0:1].add_(1))
    x.mul_(2)
    assert (received, view.tolist(), x[0].tolist()) == (0, [[2, 4, 6, 8]], [2, 4, 6, 8])


@on_two_ranks
def test_a_view_that_moved_data_writes_through_and_follows_its_base(x):
    view = x.view(2, 6)
    view[0].zero_()
    assert x.flatten().tolist() == view.flatten().tolist() == [0] * 6 + [6, 7, 8, 9, 10, 11]
    x.add_(1)
    assert "moves again" in repr(view)
    assert view.flatten().tolist() == [1] * 6 + [7, 8, 9, 10, 11, 12]


@on_two_ranks
def test_a_view_of_a_strided_shard_stays_in_step(_):
    x = mw.from_local(torch.zeros(3, 2).t(), ROWS, (4, 3))
    flat = x.view(-1)
    flat.add_(1)
    x.add_(1)
    assert flat.tolist() == x.flatten().tolist() == [2] * 12


@on_two_ranks
def test_writing_in_place_keeps_the_layout(x):
    assert x.add_(x.reshard(on({"x": 2}, "_, x"))).layout == ROWS
    partials = x.reshard(on({"x": 2}, "| sum(x)"))
    assert str(partials.add_(1).layout) == "_ | sum(x)"
    assert torch.equal(partials.full(), 2 * numbered((3, 4)) + 1)


@on_two_ranks
def test_writing_into_a_plain_tensor_gathers_and_keeps_gradients_plain(x):
    scale = torch.ones(3, 4, dtype=x.dtype, requires_grad=True)
    plain = scale * 1
    plain *= x.requires_grad_()
    plain[0] = x[2]
    plain.sum().backward()
    assert type(plain) is type(scale.grad) is torch.Tensor
    assert scale.grad.tolist() == [[0] * 4, [4, 5, 6, 7], [8, 9, 10, 11]]
    assert x.grad.tolist() == [[0] * 4, [1] * 4, [2] * 4]


@on_two_ranks
def test_a_write_to_what_backward_needs_is_noticed(x):
    plain, saved = torch.ones(4, dtype=x.dtype, requires_grad=True), x.requires_grad_().exp()
    first, second = (x * plain).sum(), saved.sum()
    with torch.no_grad():
        plain.add_(1)
        torch._foreach_mul_([saved], 2)
    for loss in (first, second):
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()


@on_two_ranks
def test_inference_mode_and_autocast(x):
    whole, weight = numbered((3, 4)).float(), torch.eye(4)
    x = x.float()
    with torch.inference_mode():
        result = F.layer_norm(F.linear(x[1:], weight), (4,)).full()
    torch.testing.assert_close(result, F.layer_norm(whole[1:], (4,)))
    with torch.autocast("cpu"):
        assert torch.equal(F.linear(x, weight).full(), whole.bfloat16())


@on_two_ranks
def test_a_module_converts_its_shards(x):
    module = torch.nn.ParameterList([torch.nn.Parameter(x)]).to(torch.bfloat16)
    assert module[0].dtype == module[0].to_local().dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
@on_two_ranks
def test_what_cannot_be_right_is_refused(x):
    for attempt, message in [
        (lambda: torch.sin(x, out=x.new_empty(2)), "would resize"),
        (lambda: torch.aminmax(x, dim=0, out=(x[::2][0], x[1::2][0])), "two views"),
    ]:
        with pytest.raises(mw.UnsupportedError, match=message):
            attempt()
    with pytest.raises(mw.LayoutError, match="Reshard one to the other's mesh"):
        x + x.reshard(on({"y": 2}, "y"))
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        x + torch.ones(2, 4)


def same_on_two_ranks(program, *layouts):
    """`program` gets a function that lays a tensor out, and gives the same as it does for plain tensors."""
    expected = program(lambda x: x.clone())
    for layout in layouts or (ROWS, on({"x": 2}, "_, zigzag(x)"), on({"x": 2}, "| sum(x)")):

        def run(layout=layout):
            results = program(lambda x: mw.distribute(x, layout))
            return [x.full() if isinstance(x, mw.DistTensor) else x for x in results]

        for found in mw.simulate(run, 2):
            torch.testing.assert_close(found, list(expected))


def compiled():
    def function(x, weight):
        y = mw.distribute(torch.ones(4).double().cos(), on({"x": 4}, "x")) * F.linear(x, weight.sin()).relu()
        return y.reshard(on({"x": 4}, "_, x")).softmax(-1).full().square().sum() + x.t().mean()

    found = []
    for run in (function, torch.compile(function, backend="aot_eager")):
        for rows in (3, 5):
            x = mw.distribute(numbered((rows, 4)) / 9, on({"x": 4}, "x")).requires_grad_()
            weight = torch.eye(4).double().requires_grad_()
            (loss := run(x, weight)).backward()
            found.append((loss.item(), x.grad.tolist(), weight.grad.tolist()))
    model = mw.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), mw.Mesh({"fsdp": 4}))
    assert torch.equal(torch.compile(model, backend="aot_eager")(torch.ones(5, 4)), model(torch.ones(5, 4)))
    return found[:2], found[2:]


@pytest.mark.slow
def test_a_compiled_function_gives_the_eager_result(four_processes):
    for eager, found in four_processes(compiled):
        torch.testing.assert_close(found, eager)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def program(place):
        x, weight = place(numbered((3, 4)) / 9).requires_grad_(), place(numbered((4, 4)) / 9).requires_grad_()
        checkpoint(lambda x, w: (x @ w).softmax(0).sin(), x, weight, use_reentrant=reentrant).square().sum().backward()
        return x.grad, weight.grad

    same_on_two_ranks(program)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


def test_hooks_custom_functions_and_second_derivatives():
    def program(place):
        x, seen = place(numbered((3, 4)) / 9).requires_grad_(), []
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.sum().item()))
        y = Cube.apply(x)
        y.register_hook(lambda grad: grad * 2)
        [slope] = torch.autograd.grad((y @ x.T).log_softmax(0).var(), x, create_graph=True)
        slope.square().sum().backward()
        return slope.detach(), x.grad, seen[0]

    same_on_two_ranks(program)


@pytest.mark.filterwarnings("ignore::meshwright.FallbackWarning")
def test_out_arguments_and_assigning_data():
    def program(place):
        x = place(numbered((3, 4)))
        outs = [torch.zeros_like(x), x.new_empty(0), torch.empty(0).double(), x.new_empty(3, 3), x.new_empty(0)]
        assert all(torch.add(x, 1, out=out) is out for out in outs[:3])
        assert all(torch.mm(x, x.T, out=out) is out for out in outs[3:])
        weight = torch.nn.Parameter(x.clone())
        weight.data = weight.data - x.T.T * 3
        weight.data = weight.data.float()
        weight.square().sum().backward()
        return *outs, weight.detach(), weight.grad

    same_on_two_ranks(program)


@on_two_ranks
def test_torchs_own_python_code_takes_it_for_dense(x):
    torch.testing.assert_close(x, x.reshard(on({"x": 2}, "_")))
    assert torch.norm(x, 1).item() == 66
    assert x.layout == ROWS


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_pairs_the_right_elements_whatever_the_shards_strides(kind):
    def program(place):
        weights = [torch.nn.Parameter(x) for x in (place(numbered((4, 4)) / 9), place(numbered((4, 4)) / 7).T)]
        optimizer = kind(weights, lr=0.01, fused=True)
        for _ in range(2):
            sum((w.T * place(numbered((4, 4))).T.contiguous()).sin().sum() for w in weights).backward()
            optimizer.step()
        return [weight.detach() for weight in weights]

    same_on_two_ranks(program)


def test_foreach_takes_a_tensor_twice_and_gives_dense_results():
    def program(place):
        x, y = place(numbered((3, 4))), place(numbered((3, 4)))
        torch._foreach_add_([x, x], [y, y])
        return x, torch._foreach_add([y[:, :1].expand(3, 4)], 1)[0].view(-1)

    same_on_two_ranks(program)


def test_half_precision_does_not_overflow_on_the_way_to_a_result_that_fits():
    def program(place):
        x = place(torch.full((8, 8), 3.0).half()).requires_grad_()
        (F.mse_loss(x, torch.zeros(8, 8).half()) * 4096).backward(torch.tensor(4.0).half())
        return x.grad, place(torch.tensor([[4e4, 4e4], [-4e4, -4e4]]).half()).sum()

    same_on_two_ranks(program, ROWS)


@on_two_ranks
def test_a_write_to_the_shard_makes_a_copied_view_stale_too(x):
    view = x[::2]
    x.to_local().mul_(2)
    with pytest.raises(mw.UnsupportedError, match="has changed since"):
        view.sum()
    with pytest.raises(mw.UnsupportedError, match="sparse=False"):
        F.embedding(torch.tensor([0]), x.requires_grad_(), sparse=True)


def test_a_pickle_opens_on_the_ranks_that_hold_that_shard():
    layout, stored = on({"x": 2, "y": 2}, "zigzag(x), _"), {}

    def program():
        x = torch.nn.Parameter(mw.distribute(numbered((5, 2)), layout))
        torch.save(x, file := io.BytesIO())
        stored[mw.rank()] = file.getvalue()
        twin = pickle.loads(pickle.dumps(x))
        assert (twin.layout, twin.requires_grad, isinstance(twin, torch.nn.Parameter)) == (layout, True, True)
        assert torch.equal(twin.full(), numbered((5, 2)))
        x.sum().item()
        assert torch.equal(torch.load(io.BytesIO(stored[mw.rank() ^ 1])).full(), numbered((5, 2)))
        with pytest.raises(mw.LayoutError, match=f"shard of rank {mw.rank() ^ 2}"):
            torch.load(io.BytesIO(stored[mw.rank() ^ 2]))

    mw.simulate(program, 4)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_an_optimizer_takes_gradients_in_any_layout(options):
    def program(place):
        weight = torch.nn.Parameter(place(numbered((4, 4)) / 9))
        optimizer = torch.optim.AdamW([weight], lr=0.1, **options)
        for _ in range(2):
            weight.grad = (weight.T @ place(numbered((4, 4)))).detach()
            torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
            optimizer.step()
        return [weight.detach()]

    same_on_two_ranks(program)


@on_two_ranks
def test_a_rank_outside_the_mesh_follows_the_shapes(x):
    y = (x.reshard(on({"y": 1}, "y", [1])) @ torch.ones(4, 2, dtype=x.dtype)).add_(1).t()
    assert y.shape == (2, 3)
    assert y.to_local().numel() == 6 * mw.rank()
    assert y.reshard(ROWS).tolist() == [[7, 23, 39]] * 2
    if mw.rank() == 0:
        with pytest.raises(mw.LayoutError, match="rank 0 is outside"):
            y.sum().item()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((torch.optim.AdamW, options) for options in ({}, {"foreach": True}, {"fused": True}, {"amsgrad": True})),
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}),
        *((getattr(torch.optim, name), {"foreach": True}) for name in ("RMSprop", "Adagrad", "NAdam", "Adamax")),
    ],
)
def test_optimizers_and_clipping(kind, options):
    def train(place):
        parameters = [torch.nn.Parameter(place(numbered(shape) / 7)) for shape in [(5, 2), (1,), (3, 3)]]
        optimizer, norms = kind(parameters, lr=0.1, **options), []
        for _ in range(3):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in parameters).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(parameters, 0.5).item())
            assert bytes_moved(optimizer.step)[1] == 0
        return norms, [p.tolist() for p in parameters]

    for result in mw.simulate(train, 3, lambda x: mw.distribute(x, on({"x": 3}, "x"))):
        torch.testing.assert_close(result, train(lambda x: x))


@pytest.mark.parametrize("way", ["to_local", "from_local"])
def test_a_write_to_a_disttensor_whose_shard_autograd_saved_raises(way):
    def program():
        layout, leaf = on({"x": 2}, "x"), torch.ones(2, requires_grad=True)
        x = mw.from_local(leaf.exp() if way == "from_local" else leaf + 1, layout, (4,))
        out = x if way == "from_local" else x.to_local().sin()
        x[:].mul_(2)
        out.sum().backward()

    with pytest.raises(RuntimeError, match="inplace"):
        mw.simulate(program, 2)


def test_a_scalar_formats_as_its_number():
    assert (
        mw.simulate(lambda: f"expert_{mw.distribute(torch.arange(3), on({'x': 2}, 'x')).sum()}", 2) == ["expert_3"] * 2
    )


@pytest.mark.parametrize(
    "derive",
    [
        lambda weight: weight * 2,
        lambda weight: mw.ones(weight.shape, weight.layout).add(weight),
        lambda weight: pickle.loads(pickle.dumps(weight)),
        lambda weight: weight.reshard(mw.Layout(weight.layout.mesh, "_")),
    ],
)
def test_what_comes_from_a_parameter_of_fully_shard_refuses_each_ranks_own_batch_too(derive):
    @torch.no_grad()
    def program():
        weight = mw.fully_shard(torch.nn.Linear(4, 4), mw.Mesh({"fsdp": 2})).weight.detach()
        with pytest.raises(mw.LayoutError, match="may differ by rank"):
            derive(weight) @ torch.full((4,), float(mw.rank()))

    mw.simulate(program, 2)
