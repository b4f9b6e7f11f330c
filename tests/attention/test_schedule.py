import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.attention.mask import Mask
from meshwright.attention.schedule import schedule_for
from meshwright.placement.region import span_of
from tests.layouts import on

positions = st.sets(st.integers(0, 20)).map(sorted)


def covered(block):
    pairs = np.ones((block.queries.stop - block.queries.start, block.keys.stop - block.keys.start), dtype=int)
    return np.tril(pairs) if block.causal else pairs


@given(positions, positions, st.booleans(), st.integers(-5, 5))
def test_blocks_cover_each_visible_pair_once(queries, keys, causal, offset):
    count = np.zeros((len(queries), len(keys)), dtype=int)
    for block in Mask(causal, offset).blocks(*(span_of(range(i, i + 1) for i in side) for side in (queries, keys))):
        assert covered(block).size
        count[block.queries, block.keys] += covered(block)
    assert count.tolist() == [[int(not causal or k <= q + offset) for k in keys] for q in queries]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_zigzag_gives_every_rank_the_same_work_in_one_call_per_step(ranks):
    spans = tuple(on({"cp": ranks}, "zigzag(cp)").region((96,), rank)[0] for rank in range(ranks))
    work = set()
    for rank in range(ranks):
        schedule = schedule_for(Mask(causal=True), spans, spans, rank)
        steps = [schedule.own, *(step.blocks for step in schedule.steps)]
        assert {len(blocks) for blocks in steps} == {1}
        work.add(tuple(covered(blocks[0]).sum() for blocks in steps))
    assert len(work) == 1
