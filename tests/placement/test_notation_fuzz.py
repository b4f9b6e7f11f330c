"""Any text is a layout or a LayoutError, and a layout survives every way of writing it down."""

import pickle
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.placement.partition import partition_with
from meshwright.strategies import layouts, meshes

MESH = mw.Mesh({"a": 2, "डेटा": 3, "sum": 1, "zigzag": 2})

AXES = st.sampled_from(MESH.axes)
NUMBERS = (st.integers(0, 4) | st.sampled_from([6, 10**9, 2**62, 2**63 - 1, 2**63, "٣", "007"])).map(str)


def joined(items, separator, most=3):
    return st.lists(items, min_size=1, max_size=most).map(separator.join)


def written(form, *parts):
    return st.builds(form.format, *parts)


SPLITS = st.just("_") | joined(
    st.one_of(
        AXES,
        written("{}[{}]", AXES, joined(NUMBERS, ",")),
        written("{}({})", st.sampled_from(["zigzag", "striped"]), AXES),
        written("striped({}, {})", AXES, NUMBERS),
        written("sections({})[{}]", joined(AXES, "*", 2), joined(NUMBERS, ",")),
        written("ranges({})[{}]", AXES, joined(joined(written("{}:{}", NUMBERS, NUMBERS), " ", 2), ",")),
    ),
    "*",
    2,
)
ENTRIES = SPLITS | st.just("...") | written("({}: {}, {}: {})", NUMBERS, SPLITS, NUMBERS, SPLITS)
PARTIALS = written("| {}({})", st.sampled_from(["sum", "avg", "max"]), joined(AXES, "*", 2))
GRAMMATICAL = written("{}{}", joined(ENTRIES, ", "), st.just("") | PARTIALS)


@st.composite
def mistyped(draw):
    text = draw(GRAMMATICAL)
    at = draw(st.integers(0, len(text)))
    typed = draw(st.text(",|*:.()[]_ -\n²", max_size=2) | st.text(st.characters(), max_size=2))
    return text[:at] + typed + text[at + draw(st.integers(0, 2)) :]


def assert_round_trips(layout):
    assert mw.Layout(layout.mesh, str(layout)) == layout
    assert mw.Layout(layout.mesh, layout.placements) == layout
    assert pickle.loads(pickle.dumps(layout)) == layout


@given(GRAMMATICAL | mistyped() | st.binary().map(lambda data: data.decode(errors="surrogateescape")), st.data())
def test_any_text(text, data):
    try:
        layout = mw.Layout(MESH, text)
    except mw.LayoutError as error:
        assert str(error).replace("\n", "").replace("\t", "").isprintable()
        return
    assert_round_trips(layout)
    with suppress(mw.LayoutError):
        assert layout.picture().svg().startswith("<svg")
    shape = data.draw(st.lists(st.sampled_from([0, 1, 4, 6, 10**9, 2**63 - 1]), min_size=3, max_size=3))
    with suppress(mw.LayoutError):
        shards = [layout.local_shape(shape, rank) for rank in MESH.ranks]
        assert all(max(sizes) <= size <= sum(sizes) for size, *sizes in zip(shape, *shards, strict=True))


@given(st.integers(0x80, 0x2200).map(lambda code: f"x{chr(code)}").filter(str.isidentifier))
def test_any_name_of_an_axis_can_be_written(axis):
    assert_round_trips(mw.Layout(mw.Mesh({axis: 2}), [mw.Zigzag(0)]))


@pytest.mark.parametrize("axis", ["डेटा", "ข้อมูล", "col·lecció", "e\u0301"])
def test_names_with_marks(axis):
    mesh = mw.Mesh({axis: 2})
    assert mw.Layout(mesh, f"_, {axis}") == mw.Layout(mesh, [mw.Shard(1)])


@given(st.data(), meshes(), st.integers(0, 70))
def test_nested_chunks_and_zigzags_are_known_by_their_shards(data, mesh, size):
    layout = data.draw(layouts(mesh, [size], splits=["chunk", "zigzag"]))
    [partition] = layout.partitions(1)
    found = partition_with(spans := partition.spans(size, mesh), partition.axes, mesh)
    assert found.spans(size, mesh) == spans
    assert {split.kind for factor in found.factors for split in factor.splits} <= {"chunk", "zigzag"}
