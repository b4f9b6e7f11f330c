"""What a rank allocates while a model loads. It needs real processes, since simulated ranks share an allocator."""

import pytest


@pytest.mark.long
def test_no_rank_holds_more_than_its_shards_and_one_unit(four_processes, tmp_path):
    from benchmarks.memory_loading import loading

    for found in four_processes(loading, tmp_path):
        assert len(found) == 4
        assert max(found.values()) <= 1, found
