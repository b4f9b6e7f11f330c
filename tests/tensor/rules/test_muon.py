"""torch's Muon orthogonalises each matrix on one rank, and so gives one device's updates."""

from collections import Counter
from math import prod

import pytest
import torch

import meshwright as mw
from meshwright.base import torch_compat
from meshwright.tensor.rules import muon
from tests.integrations.optimizers.runs import give_gradients, start, stepped
from tests.parallel.training import whole

SHAPES = [(12, 7), (7, 12), (1, 5), (9, 9), (3, 2)]
NOTATIONS = ["x", "y*x", "x, y", "_", "_, zigzag(y)"]


def run(options, dtype, sizes=None):
    model = start(SHAPES, sizes, NOTATIONS, dtype)
    optimizer = torch.optim.Muon(model, **({"lr": 0.1} | options))
    return stepped(model, optimizer, range(3)), [whole(x["momentum_buffer"]) for x in optimizer.state.values()]


@pytest.mark.parametrize(
    ("options", "dtype", "limit"),
    [
        ({}, torch.float32, 2**25),
        ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}, torch.float32, 20),
        ({"lr": torch.tensor([0.1]), "weight_decay": 0.5}, torch.float32, 90),
        ({"nesterov": False, "lr": 0.125, "weight_decay": 0, "momentum": 0.5}, torch.bfloat16, 90),
    ],
)
def test_the_updates_and_the_momentum_are_one_devices(options, dtype, limit, monkeypatch):
    monkeypatch.setattr(muon, "BATCH_ELEMENTS", limit)
    found = mw.simulate(run, 6, options, dtype, {"x": 3, "y": 2})
    torch.testing.assert_close(found, [run(options, dtype)] * 6)


def test_plain_matrices_and_other_meshes_beside_each_other():
    def program(sharded):
        model = start(SHAPES[:3])
        if sharded:
            model[0] = mw.distribute(model[0].detach(), mw.Layout(mw.Mesh({"x": 2}), "x"))
            model[2] = mw.distribute(model[2].detach(), mw.Layout(mw.Mesh({"y": 2}, [1, 0]), "_, y"))
        return stepped(model, torch.optim.Muon(model, lr=0.1), range(2))

    torch.testing.assert_close(mw.simulate(program, 2, True), [program(False)] * 2)


@pytest.mark.parametrize(("sizes", "trips"), [({"x": 4}, 2 * 3 / 16), ({"y": 2, "x": 2}, 2 * 3 / 16 + 1 / 4)])
def test_ranks_share_the_work_and_a_matrix_travels_once_each_way(sizes, trips, monkeypatch):
    shapes, done, usual = [(8, 16)] * 8 + [(16, 16)] * 4, Counter(), torch_compat.orthogonalised

    def counted(x, *options):
        done[mw.rank(), x.shape] += 1
        return usual(x, *options)

    def program():
        model = start(shapes, sizes, ["x"] * 12)
        give_gradients(model, 0)
        before = mw.counters()
        torch.optim.Muon(model).step()
        return mw.counters() - before

    monkeypatch.setattr(torch_compat, "orthogonalised", counted)
    for counters in mw.simulate(program, 4):
        assert counters.bytes_received == trips * 2 * sum(map(prod, shapes))
        assert counters.messages_received <= 3 + 3 + 1
    assert done == {(rank, shape): count for rank in range(4) for shape, count in [((8, 16), 2), ((16, 16), 1)]}


@pytest.mark.parametrize(("ranks", "most_batches"), [(3, 60), (8, 22), (64, 4), (512, 1)])
def test_a_large_model_is_dealt_out_evenly_in_bounded_batches(ranks, most_batches):
    shapes = ((4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)) * 32
    flops = [4 * min(x) ** 2 * max(x) + 2 * min(x) ** 3 for x in shapes]
    batches, waited = muon.deal_out(shapes, tuple(range(ranks)), muon.BATCH_ELEMENTS), 0
    assert sorted(i for batch in batches for i in batch) == list(range(len(shapes)))
    assert len(batches) <= most_batches
    for batch in batches:
        owned = [[i for i in batch if batch[i] == rank] for rank in set(batch.values())]
        assert all(len(own) == 1 or sum(prod(shapes[i]) for i in own) <= muon.BATCH_ELEMENTS for own in owned)
        waited += max(sum(flops[i] for i in own) for own in owned)
    assert waited <= 1.05 * sum(flops) / ranks + max(flops)
