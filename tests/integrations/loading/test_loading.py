"""A joined loader yields what the plain DataLoader yields in one process."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, default_collate

import meshwright as mw
from meshwright.integrations.loading import JoinedLoader, split_loader
from meshwright.parallel.containers import leaf_paths

MESH = mw.Mesh({"tp": 2, "fsdp": 3})
LENGTHS = [3, 9, 4, 1, 7, 7, 2, 5, 8, 6, 2, 3, 4, 4, 9, 1, 2, 6, 5, 3]


class Examples:
    def __init__(self, count=20):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        self.read.append(i)
        return {"a": torch.arange(LENGTHS[i]) + 10 * i, "b": torch.arange(LENGTHS[-i]) - 10 * i, "name": f"n{i}"}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Examples().__getitem__, range(20))


def padded(examples, key="a", **options):
    return pad_sequence([x[key] for x in examples], batch_first=True, **options)


def two_sides(examples):
    return {"a": padded(examples, padding_value=-100), "b": padded(examples, "b", padding_side="left"), "on": True}


def pairs(examples):
    both = pad_sequence([x[key] for key in "ab" for x in examples], batch_first=True)
    return both, torch.ones_like(both)


def interleaved(examples):
    return pad_sequence([x[key] for x in examples for key in "ab"], batch_first=True)


def shifted(examples):
    return {"previous": padded(examples).roll(1, 1), "names": [x.pop("name") for x in examples], "t": torch.ones(3)}


def flattened(examples):
    return {"a": torch.cat([x["a"] for x in examples])[None], "patches": torch.cat([x["b"] for x in examples])}


def centred(examples):
    x = torch.stack([x["a"].sum() for x in examples]).float()
    return {"x": x - x.mean()}


def offsets(examples):
    return {"a": padded(examples), "ends": torch.tensor([len(x["a"]) for x in examples]).cumsum(0)}


def by_length(examples):
    return padded(sorted(examples, key=lambda x: len(x["a"])))


def shortest(examples):
    return torch.stack([x["a"][: min(len(x["a"]) for x in examples)] for x in examples])


def names(examples):
    return [x["name"] for x in examples]


def loaded(loader, mesh=MESH, merge=1):
    return list(JoinedLoader(split_loader(loader, mesh, merge), mesh, torch.device("cpu")))


def values(batches):
    return [(path, x.tolist() if isinstance(x, torch.Tensor) else x) for path, x in leaf_paths(batches)]


def has_shards(batch):
    return any(isinstance(x, mw.DistTensor) for _, x in leaf_paths(batch))


@pytest.mark.parametrize("count", [20, 16])
@pytest.mark.parametrize(
    "collate", [two_sides, pairs, interleaved, shifted, flattened, centred, offsets, by_length, names]
)
def test_batches_equal_one_process_and_each_rank_reads_only_its_share(collate, count):
    def make(data):
        return DataLoader(data, 6, shuffle=True, collate_fn=collate, generator=torch.Generator().manual_seed(1))

    def program():
        batches = loaded(make(data := Examples(count)))
        return values(batches), data.read, has_shards(batches[0])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = mw.simulate(program, 6)
    mixes = collate in (centred, offsets, by_length)
    assert [found for found, _, _ in results] == [values(list(make(Examples(count))))] * 6
    assert sorted(i for _, read, _ in results[:3] for i in read) == list(range(count))
    assert results[0][2] == (not mixes and collate is not names)
    assert any("collates the whole batch" in str(x.message) for x in caught) == mixes


class Growing:
    def __iter__(self):
        return iter([[0], [1, 2], [3, 4, 5], [6, 7, 8, 9], [10, 11, 12]])


@pytest.mark.parametrize(
    "given, whole",
    [
        ({"batch_size": 2}, {"batch_size": 6}),
        ({"batch_size": 2, "drop_last": True}, {"batch_size": 6, "drop_last": True}),
        ({"batch_sampler": BatchSampler(range(20), 2, False)}, {"batch_size": 6}),
        ({"batch_sampler": Growing()}, {"batch_sampler": [range(6), range(6, 13)]}),
        ({"batch_size": 2, "dataset": Stream()}, {"batch_size": 6}),
    ],
)
def test_merged_batches(given, whole):
    found = mw.simulate(
        lambda: values(loaded(DataLoader(**{"dataset": Examples(), **given}, collate_fn=pairs), merge=3)), 6
    )
    assert found == [values(list(DataLoader(Examples(), **whole, collate_fn=pairs)))] * 6


class Noise:
    def __len__(self):
        return 6

    def __getitem__(self, i):
        return torch.cat([torch.rand(1 + i)[:1], torch.tensor([random.random(), np.random.rand()])])


def test_random_examples_differ_by_share_and_epoch_and_leave_the_random_state_alone():
    def program():
        loader = DataLoader(Noise(), 6)
        return values([*loaded(loader), *loaded(loader)]), torch.rand(1).item()

    results = mw.simulate(program, 6)
    assert results == [results[0]] * 6
    assert len({number for _, batch in results[0][0] for row in batch for number in row}) == 36
    torch.manual_seed(0)
    assert len([*DataLoader(range(1)), *DataLoader(range(1))]) == 2
    assert results[0][1] == torch.rand(1).item()


def test_random_views_in_sections_keep_their_sections():
    def two_views(examples):
        return torch.cat([default_collate(examples) + torch.rand(len(examples)) / 2 for _ in range(2)])

    with pytest.warns(UserWarning, match="whole batch"):
        found = mw.simulate(lambda: loaded(DataLoader(range(6), 6, collate_fn=two_views))[0].floor().tolist(), 6)
    assert found == [[*range(6), *range(6)]] * 6


def test_rows_cut_to_the_shortest():
    def make():
        return DataLoader(Examples(), 6, collate_fn=shortest)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert mw.simulate(lambda: values(loaded(make())), 6) == [values(list(make()))] * 6


@pytest.mark.parametrize("kind", ["own generator", "partners"])
def test_random_collators_that_cannot_work_share_by_share(kind):
    def program():
        own = torch.Generator().manual_seed(0)
        draw = partial(torch.rand, generator=own) if kind == "own generator" else torch.randperm
        return [x.tolist() for x in loaded(DataLoader(range(8), 6, collate_fn=lambda rows: draw(len(rows))))]

    with pytest.warns(UserWarning, match="whole batch"):
        found = mw.simulate(program, 6)
    assert found == [found[0]] * 6 and [len(set(batch)) for batch in found[0]] == [6, 2]


def test_an_iterator_that_is_never_advanced_draws_its_seed_as_in_one_process():
    def drawn_after(loader):
        iter(loader)
        return torch.rand(1).item()

    plain = DataLoader(range(6), 6)
    found = mw.simulate(lambda: drawn_after(JoinedLoader(split_loader(plain, MESH), MESH, torch.device("cpu"))), 6)
    torch.manual_seed(0)
    assert found == [drawn_after(plain)] * 6


def test_a_persistent_worker_draws_anew_in_each_epoch():
    loader = DataLoader(Noise(), 3, num_workers=1, persistent_workers=True)
    split = split_loader(loader, mw.Mesh({"dp": 1}), merge=2)
    assert len({str(share.batch) for _ in range(3) for share in split}) == 3


def test_ranks_that_draw_different_batches_get_an_error():
    def program():
        return loaded(DataLoader(range(24), 3, sampler=DistributedSampler(range(24), 6, mw.rank())))

    with pytest.raises(mw.CommunicationError, match="no DistributedSampler"):
        mw.simulate(program, 6)
