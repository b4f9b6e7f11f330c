"""Pictures, read back from their text and their SVG."""

import re
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.strategies import meshes, shapes
from tests.layouts import layouts, on


def texts(svg):
    return [node.text or "" for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


@given(st.data(), meshes(4, shuffled=True), st.tuples(st.integers(1, 9), st.integers(1, 9)))
def test_each_cell_names_the_ranks_that_hold_its_elements(data, mesh, shape):
    drawn = data.draw(layouts(mesh, shape, ["sum"]))
    header, *rows = (line[1:-1].split("│") for line in str(drawn.layout.picture(shape)).splitlines() if line[0] == "│")
    seen = 0
    for label, *cells in rows:
        for column, cell in zip(header[1:], cells, strict=True):
            down, across = (range(*map(int, text.split(":"))) for text in (label, column))
            for element in (i * shape[1] + j for i in down for j in across):
                holders = {rank for rank in mesh.ranks if element in drawn.elements(shape, rank)}
                assert set(map(int, re.findall(r"\d+", cell))) == holders or "copies" in cell
                seen += 1
    assert seen == shape[0] * shape[1]


@given(st.data(), meshes(), shapes(max_dims=4))
def test_any_layout_draws_itself(data, mesh, shape):
    layout = data.draw(layouts(mesh, shape, ["max"])).layout
    assert str(mesh) in texts(layout.picture(shape).svg())[0]
    assert str(mesh) in texts(layout._repr_svg_())[0]


def test_a_large_picture_is_cut_short():
    picture = on({"x": 64, "y": 64}, "striped(x), y").picture((10_000, 64))
    assert len(texts(picture.svg())) < 400
    assert max(len(line) for line in str(picture).splitlines()) <= 120
    assert "..." in texts(picture.svg())


def test_partial_values_replicas_and_idle_ranks_are_told_apart():
    assert "0+1, 2+3" in texts(on({"x": 2, "y": 2}, "| sum(y)").picture((4,)).svg())
    assert "0,1,2,(5 more)" in texts(on({"a": 2, "b": 2, "c": 4}, "b").picture().svg())
    assert "0,2,..,14" in texts(on({"a": 8, "b": 2}, "b").picture().svg())
    assert "Empty on rank 3." in str(on({"x": 4}, "x").picture((3,)))


def test_a_plan_draws_each_layout():
    plan = mw.plan_reshard((8, 8), on({"x": 4}, "| sum(x)"), on({"x": 4}, "_"))
    found = texts(plan._repr_svg_())
    assert [text for text in found if text.endswith('"')] == ['"_, _ | sum(x)"', '1. "x, _"', '2. "_, _"']
    assert found[-1] == str(plan).splitlines()[-1]
