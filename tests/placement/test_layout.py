import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import meshes, shapes
from tests.layouts import layouts, numbered

MESH = mw.Mesh({"dp": 2, "tp": 2})


@given(st.data(), meshes(shuffled=True), shapes())
def test_regions_are_what_chunk_and_tensor_split_give(data, mesh, shape):
    drawn, whole = data.draw(layouts(mesh, shape)), numbered(shape)
    for rank in drawn.ranks:
        shard = whole
        for dim, span in enumerate(drawn.layout.region(shape, rank)):
            shard = shard.index_select(dim, torch.tensor([i for part in span for i in part], dtype=torch.long))
        assert torch.equal(shard, drawn.shard(whole, rank))
        assert drawn.layout.local_shape(shape, rank) == shard.shape
    assert drawn.layout.regions(shape) == {rank: drawn.layout.region(shape, rank) for rank in drawn.ranks}


@given(st.data(), meshes(shuffled=True), shapes())
def test_text_placements_and_pickle_each_give_the_layout_back(data, mesh, shape):
    layout = data.draw(layouts(mesh, shape, ["sum", "avg", "max"])).layout
    for again in (mw.Layout(layout.mesh, str(layout)), mw.Layout(layout.mesh, layout.placements)):
        assert again == layout == pickle.loads(pickle.dumps(layout))
        assert hash(again) == hash(layout)


@pytest.mark.parametrize(
    ("text", "placements"),
    [
        ("dp, _", [mw.Shard(0), mw.Replicate()]),
        ("dp", [mw.Shard(0), mw.Replicate()]),
        ("", [mw.Replicate(), mw.Replicate()]),
        (" dp * tp ,_", [mw.Shard(0), mw.Shard(0)]),
        ("_, zigzag(dp) | sum(tp)", [mw.Zigzag(1), mw.Partial()]),
        ("tp[3, 0], ..., dp", [mw.Shard(-1), mw.Shard(0, sizes=[3, 0])]),
        ("striped( dp ), striped(tp , 4)", [mw.Striped(0), mw.Striped(1, block=4)]),
        ("sections(dp)[8, 2, 2]*tp", [mw.Sections(0, [8, 2, 2]), mw.Shard(0)]),
        ("| max(tp*dp)", [mw.Partial("max"), mw.Partial("max")]),
    ],
)
def test_notation_and_placements_say_the_same(text, placements):
    assert mw.Layout(MESH, text) == mw.Layout(MESH, placements)
    assert list(mw.Layout(MESH, text).placements) == placements


@pytest.mark.parametrize(
    "text", ["tp*dp", "sections(dp*tp)[8, 4]", "(4: dp, 6: tp)", "ranges(dp*tp)[0:1 3:4, 1:2, 0:0, 2:3]"]
)
def test_placements_never_hide_an_order_or_a_merged_dim(text):
    layout = mw.Layout(MESH, text)
    assert not any(isinstance(placement, mw.Shard) for placement in layout.placements)
    assert mw.Layout(MESH, layout.placements) == layout
    assert str(layout) == text


def test_a_negative_dim_is_resolved_by_the_shape():
    layout = mw.Layout(MESH, [mw.Shard(-1), mw.Shard(1)])
    assert layout.bind((2, 8)) == mw.Layout(MESH, "_, dp*tp")
    assert layout.bind((2, 8, 8)) == mw.Layout(MESH, "_, tp, dp")


def test_each_rank_gets_its_part_of_every_section():
    qkv = mw.Layout(MESH, [mw.Replicate(), mw.Sections(0, [8, 2, 2])])
    assert qkv.region((12,), 1) == ((range(4, 8), range(9, 10), range(11, 12)),)


def test_a_rank_outside_the_mesh_holds_nothing():
    layout = mw.Layout(mw.Mesh({"tp": 2}, ranks=[5, 4]), "tp")
    assert [layout.region((3,), rank) for rank in (0, 4, 5)] == [None, ((range(2, 3),),), ((range(2),),)]
    assert layout.local_shape((3,), 0) == (0,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mw.Mesh({}), "axis names and their sizes"),
        (lambda: mw.Mesh({"dp": 0}), '"dp" must be at least 1'),
        (lambda: mw.Mesh({"dp": 2.0}), "must be an integer"),
        (lambda: mw.Mesh({"d p": 2}), "cannot name a mesh axis"),
        (lambda: mw.Mesh({"dp": 2}, ranks=[1, 1]), "Rank 1 appears twice"),
        (lambda: mw.Mesh({"dp": 2}, ranks=[1]), "2 places, but 1 ranks"),
        (lambda: mw.Layout(MESH, "dp, dp"), 'uses mesh axis "dp" twice.*also has "tp"'),
        (lambda: mw.Layout(MESH, "dp | sum(dp)"), "twice"),
        (lambda: mw.Layout(MESH, "tpp"), 'Did you mean "tp"'),
        (lambda: mw.Layout(MESH, "TP"), 'Did you mean "tp"'),
        (lambda: mw.Layout(MESH, "stripped(dp)"), r"not a split.*striped\(axis\)"),
        (lambda: mw.Layout(MESH, "striped(dp, 0)"), "A block is 1 or more"),
        (lambda: mw.Layout(MESH, "zigzag(dp*tp)"), "takes one axis"),
        (lambda: mw.Layout(MESH, "sections(dp)[2, 2]").regions((5,)), r"sections \[2, 2\].*add up to 4"),
        (lambda: mw.Striped(0, block=0), "at least 1"),
        (lambda: mw.Sections(0, 3), "must be a list of integers"),
        (lambda: mw.Shard(0, sizes=[]), "sizes are empty"),
        (lambda: mw.Layout(MESH, "dp tp"), "at character 4"),
        (lambda: mw.Layout(MESH, "sum(dp)"), "Reductions go after a bar"),
        (lambda: mw.Layout(MESH, "| sum(dp), max(tp)"), "order would matter"),
        (lambda: mw.Layout(MESH, "dp[1, 2, 3]"), "3 sizes for the 2 ranks"),
        (lambda: mw.Layout(MESH, [mw.Shard(0)]), "2 placements, one per axis"),
        (lambda: mw.Layout(MESH, [mw.Shard(0), "tp"]), "is not a Shard"),
        (lambda: mw.Partial("prod"), "one of sum, avg, max, min"),
        (lambda: mw.Layout(MESH, "_, _, dp").region((4, 4), 0), "splits dim 2, but the tensor has 2"),
        (lambda: mw.Layout(MESH, "dp[1, 2]").region((4,), 0), "add up to 3"),
        (lambda: mw.Layout(MESH, "(2: dp, 3: _)").region((4,), 0), "has length 6, not 4"),
        (lambda: mw.Layout(MESH, "ranges(dp)[0:3, 2:4]").region((4,), 0), "exactly once"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(mw.LayoutError, match=message):
        make()


@given(
    st.lists(
        st.sampled_from([*"_,*()[]:|02²é ", "dp", "tp", "...", "zigzag", "striped", "sections", "ranges", "sum"])
    ).map("".join)
)
def test_any_text_is_a_layout_or_a_layout_error(text):
    try:
        layout = mw.Layout(MESH, text)
    except mw.LayoutError as error:
        assert text in str(error)
    else:
        assert mw.Layout(MESH, str(layout)) == layout
