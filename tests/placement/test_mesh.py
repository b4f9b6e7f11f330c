"""Mesh operations, against the same operations on a numpy array of ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import meshes

MESH = mw.Mesh({"dp": 2, "tp": 4})


def grid(mesh):
    return np.array(mesh.ranks).reshape(mesh.shape)


@given(st.data(), meshes(shuffled=True))
def test_flatten_and_split_undo_each_other(data, mesh):
    axes = data.draw(st.lists(st.sampled_from(mesh.axes), min_size=1, unique=True))
    flat = mesh.flatten(*axes, name="all")
    sizes = {axis: mesh.shape[mesh.axes.index(axis)] for axis in axes}
    again = flat.split("all", sizes | {axes[0]: -1})
    for rank in mesh.ranks:
        position = mesh.coordinate(rank)
        assert again.coordinate(rank) == position
        assert flat.coordinate(rank)["all"] == np.ravel_multi_index([position[a] for a in axes], list(sizes.values()))


@given(st.data(), meshes(shuffled=True))
def test_a_submesh_is_an_index_into_the_grid(data, mesh):
    index = [data.draw(st.integers(-n, n - 1) | st.slices(n).filter(range(n).__getitem__)) for n in mesh.shape]
    found = mesh.submesh(**dict(zip(mesh.axes, index, strict=True)))
    assert np.array_equal(grid(found), np.atleast_1d(grid(mesh)[tuple(index)]))


def test_reshape_keeps_the_order_of_ranks():
    mesh = mw.Mesh({"x": 4}, [3, 1, 0, 2]).reshape({"a": -1, "b": 2})
    assert mesh == mw.Mesh({"a": 2, "b": 2}, [3, 1, 0, 2])
    assert mesh.flatten() == mw.Mesh({"a_b": 4}, [3, 1, 0, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MESH.reshape({"a": 3, "b": -1}), "must multiply to the 8 ranks"),
        (lambda: MESH.reshape({"a": -1, "b": -1}), "one -1 at most"),
        (lambda: MESH.reshape({"a": 0, "b": -1}), "must multiply"),
        (lambda: MESH.reshape((2, 4)), "axis names and their sizes"),
        (lambda: MESH.split("tp", {"a": 3}), 'the 4 ranks of axis "tp"'),
        (lambda: MESH.split("tp", {"dp": 2, "cp": 2}), '"dp" would appear twice'),
        (lambda: MESH.flatten("dp", "dp"), '"dp" would appear twice'),
        (lambda: MESH.flatten("dp", name="tp"), '"tp" would appear twice'),
        (lambda: MESH.flatten("dp", "tpp"), 'Did you mean "tp"'),
        (lambda: MESH.submesh(dp=2), 'none of the 2 positions of mesh axis "dp"'),
        (lambda: MESH.submesh(tp=slice(4, 8)), "none of the 4 positions"),
        (lambda: MESH.submesh(tp=[0, 2]), "no slice must be an integer"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(mw.LayoutError, match=message):
        make()
