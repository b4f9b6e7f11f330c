"""Models with several inputs on the accelerator. The host waits only where a layout depends on a tensor's values."""

from collections import Counter

import pytest

import meshwright as mw
from benchmarks.model_sweep.batches import build
from tests.accelerator.device import DEVICE, watch
from tests.parallel.test_towers import assert_same, step


def second_step(model, batch):
    mw.parallelize(model.to(DEVICE), mw.Mesh({"fsdp": 2, "cp": 2}))
    batch = {name: x.to(DEVICE) if hasattr(x, "to") else x for name, x in batch.items()}
    found = {name: x if x is None else x.cpu() for name, x in step(model, batch).items()}
    with watch() as log:
        model(**batch).loss.backward()
    files = Counter(wait.line.partition(":")[0].rpartition("/")[2] for wait in log.waits if wait.in_library)
    return found, files["picked_rows.py"] + files["split_input.py"]


def on_all_ranks(kind):
    return mw.simulate(second_step, 4, *build(kind))[0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "reads"), [("bart", 0), ("clip", 0), ("llava", 1), ("gemma3", 1), ("qwen3_vl", 4), ("qwen2_5_vl", 2)]
)
def test_a_step(on_device, kind, reads):
    found, waits = on_device(on_all_ranks, kind)
    assert_same(found, step(*build(kind)))
    assert waits == reads
