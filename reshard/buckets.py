"""Divides many plans into buckets. A bucket's plans share their messages, and its scratch memory fits a limit."""

from collections.abc import Callable, Sequence

from torch import Tensor

from meshwright.reshard.executor import begin
from meshwright.reshard.planner.memory import largest, most_bytes
from meshwright.reshard.planner.plan import Plan


def begin_in_buckets(
    plans: Sequence[Plan], shards: Sequence[Tensor], names: Sequence[str], limit: int | None
) -> Callable[[], list[Tensor]]:
    """Call `begin` for one bucket after another. Only the last is still under way when this returns."""
    results: dict[int, Tensor] = {}
    *earlier, last = _buckets(plans, shards, limit)

    def start(bucket: list[int]) -> Callable[[], list[Tensor]]:
        tag = f"reshard_all of [{', '.join(names[i] for i in bucket)}]"
        return begin([plans[i] for i in bucket], [shards[i] for i in bucket], tag=tag)

    for bucket in earlier:
        results.update(zip(bucket, start(bucket)(), strict=True))
    finish_last = start(last)

    def finish() -> list[Tensor]:
        results.update(zip(last, finish_last(), strict=True))
        return [results[i] for i in range(len(plans))]

    return finish


def _buckets(plans: Sequence[Plan], shards: Sequence[Tensor], limit: int | None) -> list[list[int]]:
    """Return the plans' indices by bucket, alike on all ranks. A batch of messages, and so a bucket, has one device."""
    buckets: list[list[int]] = [[]]
    filled = 0
    for i in sorted(range(len(plans)), key=lambda i: shards[i].device.type):
        size, bucket = _scratch_bound(plans[i]), buckets[-1]
        full = limit is not None and filled + size > limit
        if bucket and (full or shards[bucket[0]].device.type != shards[i].device.type):
            buckets.append([])
            filled = 0
        buckets[-1].append(i)
        filled += size
    return buckets


def _scratch_bound(plan: Plan) -> int:
    """Return a bound on a plan's scratch memory in a bucket, where its data may be copied into shared messages."""
    communicating = [step for step in plan.steps if step.cost.rounds]
    shared = (
        largest(step.before) * step.after.copies * plan.dtype.itemsize + step.cost.busiest for step in communicating
    )
    return most_bytes(plan.steps, plan.dtype) + max(shared, default=0)
