from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshwright.placement.views import reshaped
from meshwright.strategies import meshes
from tests.layouts import layouts, numbered, on


def held(layout, shape, rank):
    indices = [[i for part in span for i in part] for span in layout.region(shape, rank)]
    return numbered(shape).numpy()[np.ix_(*indices)].flatten().tolist()


@given(st.data(), meshes(12), st.lists(st.integers(1, 7), min_size=2, max_size=4).map(tuple))
def test_any_dims_can_be_merged_and_split_again_with_no_data_moved(data, mesh, shape):
    drawn = data.draw(layouts(mesh, shape))
    start = data.draw(st.integers(0, len(shape) - 2))
    stop = data.draw(st.integers(start + 2, len(shape)))
    flat = (*shape[:start], prod(shape[start:stop]), *shape[stop:])
    merged = reshaped(drawn.layout, shape, flat)
    restored = reshaped(merged, flat, shape)
    for rank in drawn.ranks:
        expected = drawn.shard(numbered(shape), rank).flatten().tolist()
        assert held(merged, flat, rank) == held(restored, shape, rank) == expected
    # A dim of size 1 has no identity after a merge, and a mesh axis of size 1 splits nothing.
    if 1 not in shape and 1 not in drawn.sizes.values():
        assert restored == drawn.layout


SHAPES_OF_24 = st.sampled_from([(24,), (2, 12), (4, 6), (6, 4), (8, 3), (2, 3, 4), (1, 24), (4, 1, 6), (12, 2, 1)])


@given(st.data(), meshes(12), SHAPES_OF_24, SHAPES_OF_24)
def test_a_reshaped_layout_keeps_each_ranks_elements(data, mesh, old, new):
    drawn = data.draw(layouts(mesh, old))
    layout = reshaped(drawn.layout, old, new)
    for rank in drawn.ranks if layout else ():
        assert held(layout, new, rank) == drawn.shard(numbered(old), rank).flatten().tolist()


def test_the_plainest_layout_is_chosen():
    assert reshaped(on({"x": 2}, "x"), (4, 6), (24,)) == on({"x": 2}, "x")
    assert reshaped(on({"x": 2}, "x"), (4, 6), (6, 4)) == on({"x": 2}, "x")
    assert reshaped(on({"x": 2}, "x[8, 16]"), (24,), (6, 4)) == on({"x": 2}, "x[2, 4]")
    assert reshaped(on({"x": 4}, "x"), (6, 256), (1536,)) == on({"x": 4}, "(6: x, 256: _)")
    assert reshaped(on({"x": 2}, "x"), (9,), (3, 3)) is None


def test_a_batch_of_one_keeps_its_split():
    layout = on({"dp": 2, "cp": 2}, "dp, zigzag(cp)")
    assert reshaped(reshaped(layout, (1, 7, 4), (7, 4)), (7, 4), (1, 7, 4)) == layout
