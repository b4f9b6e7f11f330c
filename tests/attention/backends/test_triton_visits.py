"""The tiles that the kernels are told to visit, against the dense reference's mask."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.attention.backends.block import block_mask
from meshwright.attention.backends.triton.visits import visits, visits_on_device
from meshwright.attention.masks import device_mask
from meshwright.attention.masks.mask_options import mask_for
from meshwright.attention.testing import attention_ref
from meshwright.placement.region import span_of
from tests.attention.strategies import masks

INTERIOR, BOUNDARY = 1, 2


def visited(batch, q_len, k_len, options, queries, keys, height, width, by_keys):
    """(rows, tiles of queries, tiles of keys): 0, INTERIOR or BOUNDARY."""
    spans = [span_of(range(i, i + 1) for i in chosen) for chosen in (range(batch), queries, keys)]
    mask = block_mask(mask_for(batch, q_len, k_len, **options), *spans)
    firsts, ranges = visits(mask.bounds, mask.holes, len(keys), height, width, by_keys=by_keys)
    owners, others = (-(-len(queries) // height), -(-len(keys) // width))[:: -1 if by_keys else 1]
    found = np.zeros((len(firsts) // 2, others), dtype=int)
    for slot in range(len(firsts) - 1):
        for start, stop in ranges[firsts[slot] : firsts[slot + 1]]:
            assert 0 <= start < stop <= others and not found[slot // 2, start:stop].any()
            found[slot // 2, start:stop] = (INTERIOR, BOUNDARY)[slot % 2]
    found = found.reshape(-1, owners, others)
    return found.swapaxes(1, 2) if by_keys else found


@given(st.data(), st.integers(1, 40), st.integers(1, 40), st.integers(1, 6), st.integers(1, 6), st.booleans())
def test_every_visible_pair_is_visited_once_and_no_hidden_one_without_its_mask(
    data, q_len, k_len, height, width, by_keys
):
    options = data.draw(masks(2, q_len, k_len))
    queries, keys = (
        data.draw(st.just(list(range(n))) | st.sets(st.integers(0, n - 1), min_size=1).map(sorted))
        for n in (q_len, k_len)
    )
    q, k = torch.zeros(2, q_len, 1, 1), torch.zeros(2, k_len, 1, 1)
    seen = attention_ref(q, k, k, **options)[1][:, 0, queries][:, :, keys].numpy() > 0
    found = visited(2, q_len, k_len, options, queries, keys, height, width, by_keys)
    for (row, down, across), kind in np.ndenumerate(np.broadcast_to(found, (2, *found.shape[1:]))):
        tile = seen[row, down * height : (down + 1) * height, across * width : (across + 1) * width]
        whole = tile.all() and tile.shape[1] == width and (tile.shape[0] == height or not by_keys)
        assert kind if tile.any() else not kind or "key_padding_mask" in options
        assert whole if kind == INTERIOR else not whole or options.get("sink_token_length")


@settings(max_examples=5 * settings.default.max_examples)
@given(st.data(), st.integers(1, 40), st.integers(1, 40), st.integers(2, 6), st.integers(2, 6), st.booleans())
def test_the_same_holds_for_documents_that_stay_on_the_device(data, q_len, k_len, height, width, by_keys):
    options = {
        "causal": data.draw(st.booleans()),
        "window_size": data.draw(st.tuples(*[st.none() | st.integers(0, 20)] * 2)),
        "alignment": data.draw(st.sampled_from(["bottom-right", "top-left"])),
    }
    count = data.draw(st.integers(1, 4))
    for side, size in (("q", q_len), ("k", k_len)):
        ends = st.lists(st.just(size) | st.integers(0, size), min_size=count, max_size=count)
        options[f"cu_seqlens_{side}"] = torch.tensor([[0, *sorted(data.draw(ends))] for _ in range(2)])
    q, k = torch.zeros(2, q_len, 1, 1), torch.zeros(2, k_len, 1, 1)
    with patch.object(device_mask, "HOST_DEVICES", ()):
        runs = device_mask.masks_for(q, k, options, alibi=False, longest=None)[1].documents.runs
    seen = attention_ref(q, k, k, **options)[1][:, 0] > 0
    assert torch.equal((runs[..., :1] <= torch.arange(k_len)) & (torch.arange(k_len) < runs[..., 1:]), seen)
    firsts, ranges = visits_on_device(runs, k_len, height, width, by_keys=by_keys)
    seen, own, other = (seen.mT, width, height) if by_keys else (seen, height, width)
    lines = [line for row in seen for line in row.split(own)]
    assert len(firsts) == 2 * len(lines) + 1
    for n, line in enumerate(lines):
        interior, boundary = (
            [i for pair in ranges[firsts[slot] : firsts[slot + 1]].tolist() for i in range(*pair)]
            for slot in (2 * n, 2 * n + 1)
        )
        tiles, both = line.split(other, 1), interior + boundary
        assert len({*both}) == len(both) and {i for i, x in enumerate(tiles) if x.any()} <= {*both} <= {
            *range(len(tiles))
        }
        whole = [i for i, x in enumerate(tiles) if x.all() and x.shape[1] == other and (len(x) == own or not by_keys)]
        assert interior == whole


@pytest.mark.parametrize("by_keys", [False, True])
@pytest.mark.parametrize(
    ("options", "pairs", "interior", "boundary"),
    [
        ({}, 16384 * 16385 // 2, 16256, 256),
        ({"window_size": (1024, 0)}, 16384 * 1025 - 1024 * 1025 // 2, 1736, 496),
        ({"window_size": (2048, 0)}, 16384 * 2049 - 2048 * 2049 // 2, 3600, 480),
        ({"window_size": (1024, 0), "sink_token_length": 4}, 16384 * 1029 - 1028 * 1029 // 2, 1736, 615),
        ({"cu_seqlens": list(range(0, 16385, 2048))}, 8 * 2048 * 2049 // 2, 1920, 256),
        ({"cu_seqlens": list(range(0, 16385, 4096))}, 4 * 4096 * 4097 // 2, 3968, 256),
    ],
)
def test_a_mask_costs_in_proportion_to_its_area(options, pairs, interior, boundary, by_keys):
    everything = range(16384)
    found = visited(1, 16384, 16384, options | {"causal": True}, everything, everything, 128, 64, by_keys)
    assert ((found == INTERIOR).sum(), (found == BOUNDARY).sum()) == (interior, boundary)
    assert pairs <= (interior + boundary) * 128 * 64 <= 1.2 * pairs
