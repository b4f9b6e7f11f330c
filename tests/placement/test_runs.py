"""`Runs`, against a list with the shard of every index."""

from collections import Counter
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshwright.placement import runs as module
from meshwright.placement.runs import Runs, shared_indices
from meshwright.strategies import meshes
from tests.layouts import layouts

OWNERS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=30)


def runs_of(owners, count):
    return Runs.of(range(len(owners)), owners, len(owners), count)


@given(OWNERS, st.sampled_from([2, 1000]), st.sampled_from([5, 5000]))
def test_shared_indices_are_counted_alike_in_one_stretch_or_many(pairs, at_once, count):
    first, second = runs_of([a for a, _ in pairs], 4), runs_of([b for _, b in pairs], count)
    with mock.patch.object(module, "_AT_ONCE", at_once):
        found = [((a, b), shared) for a, b, shared in zip(*shared_indices(first, second), strict=True)]
    assert found == sorted(Counter(pairs).items())


@given(OWNERS)
def test_keeping_some_shards_renumbers_their_indices(pairs):
    kept = runs_of([a for a, _ in pairs], 4).among(np.array([3, 1]))
    assert kept.shards.repeat(np.diff(kept.edges)).tolist() == [[3, 1].index(a) for a, _ in pairs if a in (3, 1)]


def test_lengths_are_exact_up_to_the_longest_dim():
    size = 2**63 - 1
    assert Runs.of([0, size - 5, size - 3], [0, 1, 0], size, 2).lengths.tolist() == [size - 2, 2]


@given(st.data(), meshes(), st.integers(0, 40))
def test_most_ranges_is_an_upper_bound(data, mesh, size):
    [partition] = data.draw(layouts(mesh, [size])).layout.bind([size]).partitions(1)
    assert sum(map(len, partition.spans(size, mesh))) <= partition.most_ranges(size, mesh)
