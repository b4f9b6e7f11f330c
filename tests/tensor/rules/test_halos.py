"""Convolutions, pooling, padding, shifts and scans along split dims: their values, and how little they send."""

import copy
import random
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import meshwright as mw
from meshwright.strategies import meshes
from tests.layouts import bytes_moved, layouts, on


def image(rng):
    """Return the number of an image's dims, and their sizes."""
    count = rng.choice([1, 1, 2, 2, 3])
    return count, [rng.randint(1, [40, 13, 7][count - 1]) for _ in range(count)]


def some(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def convolution(rng, transposed=False):
    (count, sizes), groups, (inner, outer) = image(rng), rng.choice([1, 1, 2, 3, 5]), some(rng, 2, 1, 2)
    options = {"stride": some(rng, count, 1, 3), "padding": some(rng, count, 0, 4), "dilation": some(rng, count, 1, 2)}
    if transposed:
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
    weight = (groups * inner, outer) if transposed else (groups * outer, inner)
    shapes = [(rng.randint(1, 3), groups * inner, *sizes), (*weight, *some(rng, count, 1, 4)), (groups * outer,)]
    fn = getattr(F, f"conv{'_transpose' * transposed}{count}d")
    return partial(fn, groups=groups, **options), shapes[: rng.randint(2, 3)]


def pooling(rng):
    count, sizes = image(rng)
    kernel = some(rng, count, 1, 4)
    options = {"stride": some(rng, count, 1, 4), "padding": [rng.randint(0, size // 2) for size in kernel]}
    options |= {"kernel_size": kernel, "ceil_mode": rng.random() < 0.5}
    kind = rng.choice(["avg", "max"])
    if kind == "avg":
        options["count_include_pad"] = rng.random() < 0.5
    else:
        # With dilation, a window of a short dim could have nothing but padding.
        options |= {"dilation": [rng.randint(1, 1 + (size > 2)) for size in sizes], "return_indices": True}
    return partial(getattr(F, f"{kind}_pool{count}d"), **options), [(*[2, 3][rng.randint(0, 1) :], *sizes)]


def adaptive_pooling(rng):
    count = rng.randint(1, 3)
    kind, options = rng.choice([("avg", {}), ("max", {"return_indices": True})])
    sizes = some(rng, count, 1, 4)
    fn = partial(getattr(F, f"adaptive_{kind}_pool{count}d"), output_size=sizes, **options)
    return fn, [(2, 2, *(size * rng.randint(1, 3) + (rng.random() < 0.1) for size in sizes))]


def padding(rng):
    count, sizes = image(rng)
    mode, amounts = rng.choice(["constant", "reflect", "replicate", "circular"]), some(rng, 2 * count, 0, 5)
    if rng.random() < (0.7 if mode == "constant" else 0.2):
        amounts[rng.randrange(2 * count)] = -rng.randint(1, 2)
    return partial(F.pad, pad=amounts, mode=mode, value=1.5 if mode == "constant" else None), [(2, 2, *sizes)]


def written_shift(x, by):
    y = torch.zeros_like(x)
    y[:, by:] = x[:, :-by]
    return y


def shift(rng):
    by = rng.randint(1, 4)
    return rng.choice([
        lambda x: x.roll((by, -3 * by), (0, -1)),
        lambda x: x.roll(by),
        lambda x: x.flip(1) + x.flip(0, -1),
        lambda x: torch.cat([x[:, -by:], x[:, :-by]], 1) * x,
        lambda x: x.diff(by, prepend=x[:, :1] * 2),
        lambda x: written_shift(x, by),
    ]), [(rng.randint(1, 5), rng.randint(1, 30))]  # fmt: skip


def scan(rng):
    name, dim = rng.choice(["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"]), rng.choice([0, 1, -1, -1])
    # Rounding gives ties and zeros.
    ties = (lambda x: x + (x.round() - x).detach()) if rng.random() < 0.5 else (lambda x: x)
    return lambda x: getattr(ties(x), name)(dim), [(rng.randint(1, 5), rng.randint(1, 50))]


FAMILIES = {
    "convolution": convolution,
    "transposed": partial(convolution, transposed=True),
    "pooling": pooling,
    "adaptive pooling": adaptive_pooling,
    "padding": padding,
    "shift": shift,
    "scan": scan,
}


def whole(x):
    return x.full() if isinstance(x, mw.DistTensor) else x


def outcome(fn, inputs):
    """Return the results and the gradients. The result's gradient arrives in the result's layout."""
    results = fn(*(x.requires_grad_() for x in inputs))
    results = list(results) if isinstance(results, tuple) else [results]
    weights = torch.arange(results[0].numel(), dtype=torch.float64).cos().view(results[0].shape)
    grads = torch.autograd.grad((results[0] * weights).sum(), inputs)
    return [whole(x).detach() for x in (*results, *grads)]


def valid_case(family, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    while True:
        fn, shapes = family(rng)
        # Partial values of these are exact, so ties stay ties.
        wholes = [(torch.randn(shape, generator=generator).double() * 2**20).round() / 2**20 for shape in shapes]
        try:
            if (expected := outcome(fn, [x.clone() for x in wholes]))[0].numel():
                return fn, wholes, expected
        except RuntimeError:
            continue


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=settings().max_examples // 4, phases=[Phase.generate])  # A seed does not shrink.
@given(data=st.data(), seed=st.integers(0, 2**30))
def test_random_arguments_under_random_layouts(name, data, seed):
    fn, wholes, expected = valid_case(FAMILIES[name], seed)
    mesh = data.draw(meshes(4, shuffled=True))
    drawn = [data.draw(layouts(mesh, wholes[0].shape, ["sum"]).filter(lambda d: d.layout.dims))]
    drawn += [data.draw(st.none() | layouts(mesh, x.shape, ["sum"])) for x in wholes[1:]]

    def program():
        if mw.rank() in mesh:
            inputs = [d.tensor(x) if d else x.clone() for d, x in zip(drawn, wholes, strict=True)]
            assert_close(outcome(fn, inputs), expected)

    mw.simulate(program, 4)


def causal(x, weight):
    return F.conv1d(x, weight, padding=3, groups=4)[..., :3001]


ALONG_TOKENS = {
    "causal convolution": causal,
    "padded first": lambda x, weight: F.conv1d(F.pad(x, (3, 0)), weight.expand(4, 4, 4)),
    "joined to a state": lambda x, weight: F.conv1d(torch.cat([torch.zeros(2, 4, 3), x], 2), weight, groups=4),
    "cumsum": lambda x, _: x.cumsum(2),
    "cumprod": lambda x, _: (1 + x / 64).cumprod(2),
    "cummax": lambda x, _: x.cummax(2).values,
    "logcumsumexp": lambda x, _: x.logcumsumexp(2),
    "roll": lambda x, _: x.roll(2, 2),
    "slice and cat": lambda x, _: torch.cat([x[..., -1:], x[..., :-1]], 2),
    "slice and pad": lambda x, _: F.pad(x[..., :-1], (1, 0)),
    "pad and crop": lambda x, _: F.pad(x, (1, -1)),
    "written shift": lambda x, _: written_shift(x.transpose(1, 2), 1).transpose(1, 2),
    "diff": lambda x, _: x.diff(prepend=x[..., :1]),
    "reflect": lambda x, _: F.avg_pool1d(F.pad(x, (1, 1), "reflect"), 3, 1),
    "replicate": lambda x, _: F.max_pool1d(F.pad(x, (2, 0), "replicate"), 3, 1),
    "circular": lambda x, weight: F.conv1d(F.pad(x, (1, 2), "circular"), weight, groups=4),
    "down and up": lambda x, weight: F.conv_transpose1d(F.max_pool1d(x, 3, 2), weight[..., :3], None, 2, groups=4),
}


def traffic(name, notation, ranks, wrapper=lambda fn: fn):
    """Return the share of the input's bytes that this rank receives for a residual layer, forward and backward."""
    generator = torch.Generator().manual_seed(0)
    tokens, weight, seed = (
        torch.randn(shape, generator=generator).double() for shape in [(2, 4, 3001), (4, 1, 4), (2, 4, 3001)]
    )

    def layer(x, weight):
        return x + ALONG_TOKENS[name](x, weight)

    def step(layer, x, seed):
        inputs = x.requires_grad_(), weight.clone().requires_grad_()
        out = layer(*inputs)
        out.backward(seed)
        return out, *(each.grad for each in inputs if each.grad is not None)

    layout, wrapped = on({"x": ranks}, f"_, _, {notation}"), wrapper(layer)
    for _ in range(1 + (wrapped is not layer)):  # A compiled function records first, and then replays.
        given = mw.distribute(tokens, layout), mw.distribute(seed, layout)
        before = mw.counters()
        out, grad, *others = step(wrapped, *given)
        found = out.reshard(layout), grad.reshard(layout), *others
        received = (mw.counters() - before).bytes_received
        assert_close([whole(x) for x in found], list(step(layer, tokens.clone(), seed)))
    return received / tokens.nbytes


@pytest.mark.parametrize("name", ["causal convolution", "cumsum"])
@pytest.mark.parametrize("notation", ["x", "zigzag(x)", "x[2000, 0, 1001]", "striped(x, 128)"])
def test_3001_tokens_on_3_ranks_receive_under_5_percent(name, notation, both_ways):
    assert 0 < max(mw.simulate(traffic, 3, name, notation, 3)) < 0.05


@pytest.mark.parametrize("name", ALONG_TOKENS)
def test_only_a_halo_or_a_carry_travels(name):
    assert max(mw.simulate(traffic, 3, name, "zigzag(x)", 3)) < 0.02


def compiled(fn):
    return mw.compile(fn, backend="aot_eager", fullgraph=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumprod", "circular", "down and up"])
def test_a_compiled_layer_sends_the_same(name):
    assert mw.simulate(traffic, 2, name, "zigzag(x)", 2, compiled) == mw.simulate(traffic, 2, name, "zigzag(x)", 2)


def traffic_on_four_ranks():
    return max(traffic(name, "zigzag(x)", 4) for name in ("causal convolution", "cumsum", "down and up"))


@pytest.mark.slow
def test_on_real_processes(four_processes):
    assert max(four_processes(traffic_on_four_ranks)) < 0.02


@pytest.mark.parametrize(
    ("x", "weight", "groups", "transposed", "result"),
    [
        ("a, b", "b", 12, False, "a, b"),
        ("a, b", None, 4, False, "a, b"),
        ("a, b", "b", 2, True, "a, b"),
        ("_, sections(b)[8, 4]", "sections(b)[16, 8]", 12, False, "_, sections(b)[16, 8]"),
        ("a", "b", 4, False, "a, b"),
    ],
)
def test_a_grouped_convolution_keeps_batch_and_channels_split(x, weight, groups, transposed, result):
    layout, shape = partial(on, {"a": 2, "b": 2}), (12, 24 // groups, 3) if transposed else (24, 12 // groups, 3)

    def program():
        given = mw.ones((2, 12, 5), layout(x)), mw.ones(shape, layout(weight or "_")), mw.ones((24,), layout("_"))
        fn = F.conv_transpose1d if transposed else F.conv1d
        with mw.strict(communication=True):
            out = fn(*(each.requires_grad_() for each in given), groups=groups)
            torch.autograd.grad(out, given, torch.ones_like(out))
        return out.layout.regions(out.shape) == layout(result).regions(out.shape)

    assert mw.simulate(program, 4) == [True] * 4


@pytest.mark.parametrize("notation", ["x", "zigzag(x)", "striped(x, 8)"])
def test_a_result_of_the_same_length_has_the_same_layout(notation):
    def program():
        x, weight = mw.ones((1, 4, 61), on({"x": 3}, f"_, _, {notation}")), torch.ones(4, 4, 3)
        results = [F.conv1d(F.pad(x, ends), weight) for ends in [(2, 0), (1, 1), (0, 2)]]
        results += [F.conv1d(x, weight, padding=2)[..., :61], F.max_pool1d(x, 3, 1, 1), x.roll(5, 2), x.cumsum(2)]
        return [each.layout == x.layout for each in results]

    assert mw.simulate(program, 3) == [[True] * 7] * 3


def test_a_network_on_an_image_that_is_split_both_ways():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(4, 4, 3, padding="same", groups=4, padding_mode="circular"), nn.ConvTranspose2d(4, 2, 4, 2, 1),
        nn.AdaptiveAvgPool2d(4), nn.AdaptiveAvgPool2d(1),
    ).double()  # fmt: skip
    pixels = torch.randn(1, 2, 128, 160, dtype=torch.float64)

    def step(x):
        own = copy.deepcopy(model)
        return torch.autograd.grad(own(x.requires_grad_()).square().sum(), [x, *own.parameters()])

    def program():
        x = mw.distribute(pixels, on({"a": 2, "b": 2}, "_, _, a, b"))
        grads, received = bytes_moved(lambda: step(x))
        assert_close(list(map(whole, grads)), expected)
        return received / pixels.nbytes

    expected = list(step(pixels.clone()))
    assert max(mw.simulate(program, 4)) < 0.2  # Gathering the input alone would take 0.75.


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.conv1d(x, x[:, :1, :3].repeat(2, 1, 1), stride=2, padding=1, groups=2),
        lambda x: F.max_pool1d(F.avg_pool1d(F.pad(x, (2, 1), "reflect"), 2, 1), 3, 2),
        lambda x: x.relu().cumprod(2) + x.cummin(2).values.cumsum(2),
    ],
)
def test_second_derivatives(fn):
    def second(x):
        [grad] = torch.autograd.grad(fn(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return whole(torch.autograd.grad(grad.square().sum(), x)[0])

    x = torch.randn(1, 2, 7, dtype=torch.float64)
    found = mw.simulate(lambda: second(mw.distribute(x, on({"x": 2}, "_, _, zigzag(x)"))), 2)
    assert_close(found, [second(x.clone())] * 2)


@pytest.mark.parametrize("notation", ["zigzag(x)", "striped(x)"])
def test_scans_of_other_dtypes_and_of_special_values(notation):
    counts, nan, inf = torch.arange(600) % 7, torch.nan, torch.inf
    special = torch.tensor([-inf, -inf, 0, 2, 2, -1, inf, inf, 1, nan, 3, nan, 0])

    def results(place):
        found = [place(counts > 2).cumsum(0), place(counts).cumsum(0, dtype=torch.int8), place(counts > 5).cummax(0)]
        found += [place(counts.bfloat16()).cumsum(0), place(counts * 1j).cumsum(0), place(counts + 0).cumsum_(0)]
        found += [getattr(place(special), name)(0) for name in ("cummax", "cummin", "logcumsumexp", "cumprod")]
        found += [place(torch.tensor([0.0, 1, 1e30, 1e30, 1e30, 1e30, 1, 1])).cumprod(0)]
        return [[whole(x) for x in (each if isinstance(each, tuple) else [each])] for each in found]

    found = mw.simulate(results, 2, lambda x: mw.distribute(x, on({"x": 2}, notation)))
    assert_close(found, [results(lambda x: x)] * 2, equal_nan=True)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: F.conv1d(x, torch.ones(2, 2, 9)),
        lambda x: F.conv1d(x, torch.ones(2, 3, 2)),
        lambda x: F.conv1d(x, torch.ones(3, 1, 2), groups=2),
        lambda x: F.conv1d(x, torch.ones(2, 2, 2), padding=-1),
        lambda x: F.conv1d(x, torch.ones(2, 2, 2).double()),
        lambda x: F.max_pool1d(x, 2, padding=2),
        lambda x: F.avg_pool1d(x, 9),
        lambda x: F.pad(x, (5, 0), "reflect"),
        lambda x: F.pad(x, (6, 0), "circular"),
        lambda x: F.pad(x, (-6, 3)),
        lambda x: x.roll((1, 2), 2),
        lambda x: x.flip(2, -1),
        lambda x: x.long().logcumsumexp(2),
    ],
)
@pytest.mark.parametrize("notation", ["_, x", "_, _, x[2, 0, 3]"])
def test_a_wrong_call_raises(wrong, notation):
    with pytest.raises(RuntimeError):
        wrong(torch.ones(1, 2, 5))
    with pytest.raises(RuntimeError) as caught:
        mw.simulate(lambda: wrong(mw.ones((1, 2, 5), on({"x": 3}, notation))), 3)
    assert caught.type in (RuntimeError, NotImplementedError)  # Not a deadlock, or another error of ours.
