"""Masks, tiles, schedules and balanced layouts, against the pairs that the reference lets a query see."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import meshwright as mw
from meshwright.attention import balanced_layout
from meshwright.attention.backends.block import block_mask
from meshwright.attention.context_parallel.schedule import schedule_for
from meshwright.attention.masks.mask_options import mask_for
from meshwright.attention.masks.tiles import subdivided
from meshwright.attention.testing import attention_ref
from meshwright.placement.region import span_of
from tests.attention.problems import sized, split_as
from tests.attention.strategies import masks
from tests.layouts import on

ROW = (range(1),)


def visible(batch, q_len, k_len, **options):
    q, k = torch.zeros(batch, q_len, 1, 1), torch.zeros(batch, k_len, 1, 1)
    return (attention_ref(q, k, k, **options)[1][:, 0] > 0).numpy()


def counted(tiles, block, shape):
    count = np.zeros(shape, dtype=int)
    for tile in tiles:
        part = count[tile.batch, tile.queries, tile.keys]
        assert part.size
        starts, stops = block.bounds[tile.run, tile.batch.start or 0, tile.queries].T[..., None]
        keys = np.arange(shape[2])[tile.keys]
        part += {"full": 1, "causal": np.tri(*part.shape[1:], dtype=int), "partial": (starts <= keys) & (keys < stops)}[
            tile.kind
        ]
    return count * (1 if block.holes is None else ~block.holes[:, None])


def area(tile):
    rows, keys = (part.stop - part.start for part in (tile.queries, tile.keys))
    return rows * (rows + 1) // 2 if tile.kind == "causal" else rows * keys


@given(
    st.data(), st.sampled_from([9, 200, 700]), st.sampled_from(["cp", "zigzag(cp)", "striped(cp)", "striped(cp, 80)"])
)
def test_tiles_cover_each_visible_pair_once(data, size, split):
    options = data.draw(masks(2, size, size + 5))
    queries, keys = (on({"cp": 2}, split).region((n,), data.draw(st.integers(0, 1)))[0] for n in (size, size + 5))
    expected = visible(2, size, size + 5, **options)[:, [i for p in queries for i in p]][
        ..., [i for p in keys for i in p]
    ]
    block = block_mask(mask_for(2, size, size + 5, **options), (range(2),), queries, keys)
    assert (counted(block.tiles, block, expected.shape) == expected).all()
    small = [part for tile in block.tiles for part in subdivided(tile, block.bounds, 50, 70)]
    assert (counted(small, block, expected.shape) == expected).all()


def tiles_by_step(ranks, split, size, rank, **options):
    spans = tuple(on({"cp": ranks}, split).region((size,), peer)[0] for peer in range(ranks))
    schedule = schedule_for(mask_for(1, size, size, **options), ROW, spans, spans, rank)
    return [
        schedule.own.tiles,
        *(kv_chunk.received.tiles if kv_chunk.received else () for [kv_chunk] in schedule.steps),
    ]


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_zigzag_gives_every_rank_the_same_work_in_one_unmasked_call_per_step(ranks):
    work = set()
    for rank in range(ranks):
        steps = tiles_by_step(ranks, "zigzag(cp)", 96, rank, causal=True)
        assert [[tile.kind for tile in tiles] for tiles in steps] == [["causal"]] + [["full"]] * (len(steps) - 1)
        work.add(tuple(area(tiles[0]) for tiles in steps))
    assert len(work) == 1


def test_each_long_document_is_one_unmasked_call():
    [tiles] = tiles_by_step(1, "cp", 1000, 0, causal=True, cu_seqlens=[0, 100, 100, 700, 1000])
    assert [(t.kind, t.queries, t.keys) for t in tiles] == [
        ("causal", slice(a, b), slice(a, b)) for a, b in [(0, 100), (100, 700), (700, 1000)]
    ]


@pytest.mark.parametrize("split", ["cp", "zigzag(cp)"])
def test_a_window_costs_its_own_area_and_a_band(split):
    steps = [tiles_by_step(4, split, 16384, rank, causal=True, window_size=(512, 0)) for rank in range(4)]
    assert sum(area(tile) for rank in steps for tiles in rank for tile in tiles) <= 16384 * (512 + 128)


@pytest.mark.parametrize("ranks", [8, 13, 32, 64])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_balanced_layout_of_skewed_documents(ranks, causal, seed):
    lengths = np.random.default_rng(seed).lognormal(6, 2, 40).astype(int)
    edges, size = np.pad(lengths.cumsum(), (1, 0)), int(lengths.sum())
    work = np.concatenate([np.arange(1, n + 1) if causal else np.full(n, n) for n in lengths])
    layout = balanced_layout(mw.Mesh({"cp": ranks}), "cp", size, causal=causal, cu_seqlens=torch.tensor(edges))
    spans = [region[1] for region in layout.regions((1, size)).values()]
    assert max(sum(work[part].sum() for part in span) for span in spans) <= 1.1 * work.sum() / ranks
    assert max(sum(map(len, span)) for span in spans) <= 1.02 * size / ranks
    assert max(map(len, spans)) <= 32


@pytest.mark.parametrize("size", [0, 2, 41])
def test_attention_runs_in_a_balanced_layout_beside_a_split_batch(size):
    mask = {
        "causal": True,
        "cu_seqlens": [[0, size // 4, size], [0, size, size]],
        "key_leftpad": torch.tensor([0, size // 2]),
    }
    mesh = mw.Mesh({"dp": 2, "cp": 3})
    layout = mw.Layout(mesh, [mw.Shard(0), balanced_layout(mesh, "cp", size, **mask).placements[1]])
    problem = sized(size, **mask)
    torch.testing.assert_close(mw.simulate(lambda: problem.solve(place=split_as(layout)), 6)[0], problem.expected())


def test_a_span_of_nothing_has_no_tiles():
    assert block_mask(mask_for(1, 4, 4), ROW, span_of([]), (range(4),)).tiles == ()
