"""torchao's low-bit Adams keep a byte for each element of a shard, on any layout and across checkpoints."""

import io
from math import prod

import pytest
import torch

import meshwright as mw
from tests.integrations.optimizers.runs import give_gradients, start, state_bytes, stepped

optim = pytest.importorskip("torchao.optim")

SHAPES = [(64, 128), (2, 4096), (5, 3), (4, 16, 64), ()]
WHOLE_BLOCKS = {"x": 4}, ["x", "x", "x", "x", "_"]
"""Its shards are whole blocks, or empty."""
SHORT_BLOCKS = {"x": 3, "y": 2}, ["x, y", "y*x", "x", "_, zigzag(x)", "_"]
OTHER_DIMS = {"x": 3, "y": 2}, ["_, x", "x, y", "_", "y, _, x", "_"]
PLAIN = {}, None


@pytest.fixture(autouse=True)
def _eager(request):
    """The library compiles its step for each shape, which takes many seconds."""
    with torch.compiler.set_stance("default" if request.node.get_closest_marker("long") else "force_eager"):
        yield


def run(place, kind="AdamW8bit", steps=range(4), load=None, save=None, shapes=SHAPES):
    model = start(shapes, *place)
    optimizer = getattr(optim, kind)(model, lr=0.01)
    if load:
        mw.load(load, model, optimizer)
    found = stepped(model, optimizer, steps)
    if save:
        mw.save(save, model, optimizer)
    return found, state_bytes(optimizer) if place[0] else None


def on_ranks(place, *args):
    return mw.simulate(run, prod(place[0].values()), place, *args)


def distance(found, expected, shapes=SHAPES):
    """Return the largest error of a parameter, as a share of how far it has moved."""
    triples = zip(found, expected, start(shapes), strict=True)
    return max(((x - y).norm() / (y - first).norm()).item() for x, y, first in triples)


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamFp8"])
def test_shards_of_whole_blocks_give_one_devices_updates(kind):
    expected, _ = run(PLAIN, kind)
    for found, _ in on_ranks(WHOLE_BLOCKS, kind):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("place", [SHORT_BLOCKS, OTHER_DIMS])
def test_other_shards_are_as_close_to_float32_as_one_device_is(place):
    model = start(SHAPES)
    exact = stepped(model, torch.optim.AdamW(model, lr=0.01), range(4))
    ranks = on_ranks(place)
    assert distance(ranks[0][0], exact) < 1.25 * distance(run(PLAIN)[0], exact) < 0.05
    for found, held in ranks:
        torch.testing.assert_close(found, ranks[0][0], rtol=0, atol=0)
        assert held < 2 * sum(map(prod, SHAPES)) * 0.4


@pytest.mark.parametrize(
    ("before", "after", "exact"),
    [
        (SHORT_BLOCKS, SHORT_BLOCKS, True),
        (WHOLE_BLOCKS, PLAIN, True),
        (PLAIN, WHOLE_BLOCKS, True),
        (SHORT_BLOCKS, OTHER_DIMS, False),
        (OTHER_DIMS, WHOLE_BLOCKS, False),
        (WHOLE_BLOCKS, SHORT_BLOCKS, False),
    ],
)
def test_the_state_survives_a_checkpoint(before, after, exact, tmp_path):
    on_ranks(before, "AdamW8bit", range(2), None, tmp_path)
    [(found, held), *_], [(expected, fresh), *_] = on_ranks(after, "AdamW8bit", range(2, 4), tmp_path), on_ranks(after)
    assert distance(found, expected) <= (1e-6 if exact else 0.04)
    assert not held or held <= 1.03 * fresh
    assert sum(x.stat().st_size for x in tmp_path.rglob("*.safetensors")) < 8 * sum(map(prod, SHAPES)) + 60_000


def test_state_dicts_closures_and_plain_parameters():
    plain = start(SHAPES)
    alone = optim.AdamW8bit(plain, lr=0.01)
    stepped(plain, alone, range(1))
    file, values = io.BytesIO(), [x.detach().clone() for x in plain]
    torch.save(alone.state_dict(), file)

    def program():
        model = start(SHAPES, *WHOLE_BLOCKS)
        model[2], model[3], model[4] = (x.clone() for x in values[2:])
        for x, value in zip(model, values, strict=True):
            x.detach().copy_(value)
        first, second = (optim.AdamW8bit(model, lr=0.01) for _ in range(2))
        first.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert first.step(lambda: give_gradients(model, 1) or 7) == 7
        second.load_state_dict(first.state_dict())
        return stepped(model, second, range(2, 4))

    torch.testing.assert_close(mw.simulate(program, 4), [run(PLAIN)[0]] * 4)


def test_stochastic_rounding_keeps_replicas_and_generators_together():
    def program():
        model = start([(3, 4096)], {"x": 2, "y": 2}, ["x"], torch.bfloat16)
        torch.manual_seed(mw.rank())
        state, first = torch.get_rng_state(), model[0].to_local().clone()
        stepped(model, optim.AdamW8bit(model, lr=1e-4, bf16_stochastic_round=True), range(2))
        assert torch.equal(state, torch.get_rng_state())
        assert (model[0].to_local() != first)[first.abs() > 0.25].any()
        return model[0].to_local().detach()

    found = mw.simulate(program, 4)
    assert torch.equal(found[0], found[1]) and torch.equal(found[2], found[3])


def test_what_cannot_run_on_shards_is_refused():
    class Logged(optim.AdamW8bit):
        def step(self):
            return super().step()

    def program(kind):
        model = start(SHAPES, *WHOLE_BLOCKS)
        stepped(model, kind(model), range(1))

    for kind, text in [(optim.AdamW4bit, "several elements in a byte"), (Logged, "replaces the step")]:
        with pytest.raises(mw.UnsupportedError, match=text):
            mw.simulate(program, 4, kind)


@pytest.mark.long
def test_the_compiled_step():
    shapes = [(16, 256), (16, 256)]
    with torch.compiler.set_stance("force_eager"):
        expected, _ = run(PLAIN, shapes=shapes)
    found = mw.simulate(run, 2, ({"x": 2}, ["x", "_, x[127, 129]"]), "AdamW8bit", range(4), None, None, shapes)
    assert distance(found[0][0], expected, shapes) < 0.04


@pytest.mark.parametrize(
    ("sizes", "wrapper", "dtype"),
    [({"fsdp": 3}, mw.fully_shard, torch.float32), ({"fsdp": 2, "tp": 2}, mw.parallelize, torch.bfloat16)],
)
def test_a_wrapped_model_resumes_with_the_same_bits_and_steps_inside_backward(sizes, wrapper, dtype, tmp_path):
    def program(model, inside):
        model, batch = wrapper(model, mw.Mesh(sizes)), torch.randn(6, 64, dtype=dtype)
        optimizers = {x: optim.AdamW8bit([x]) for x in model.parameters()}

        def step(x):
            optimizers[x].step()
            x.grad = None

        for x in optimizers if inside else ():
            x.register_post_accumulate_grad_hook(step)
        for number in range(3):
            if inside and number == 2:
                mw.save(tmp_path, model, list(optimizers.values()))
                optimizers.update({x: optim.AdamW8bit([x]) for x in optimizers})
                mw.load(tmp_path, model, list(optimizers.values()))
            model(batch).square().mean().backward()
            for x in () if inside else optimizers:
                step(x)
        return [x.full().detach() for x in optimizers]

    model = torch.nn.Sequential(torch.nn.Linear(64, 68), torch.nn.GELU(), torch.nn.Linear(68, 64)).to(dtype)
    found, expected = (mw.simulate(program, prod(sizes.values()), model, inside) for inside in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not torch.equal(found[0][0], model[0].weight)
