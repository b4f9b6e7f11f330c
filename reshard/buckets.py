"""Many plans in groups that share their messages, each small enough for its scratch memory."""

from collections.abc import Callable, Sequence

from torch import Tensor

from meshwright.reshard.executor import begin
from meshwright.reshard.planner.memory import largest, most_bytes
from meshwright.reshard.planner.plan import Plan


def begin_in_buckets(
    plans: Sequence[Plan], pieces: Sequence[Tensor], names: Sequence[str], limit: int | None
) -> Callable[[], list[Tensor]]:
    """`begin` for one bucket after another. Only the last is still under way when this returns."""
    results: dict[int, Tensor] = {}
    *earlier, last = _buckets(plans, pieces, limit)

    def start(bucket: list[int]) -> Callable[[], list[Tensor]]:
        tag = f"reshard_all of [{', '.join(names[i] for i in bucket)}]"
        return begin([plans[i] for i in bucket], [pieces[i] for i in bucket], tag=tag)

    for bucket in earlier:
        results.update(zip(bucket, start(bucket)(), strict=True))
    finish_last = start(last)

    def finish() -> list[Tensor]:
        results.update(zip(last, finish_last(), strict=True))
        return [results[i] for i in range(len(plans))]

    return finish


def _buckets(plans: Sequence[Plan], pieces: Sequence[Tensor], limit: int | None) -> list[list[int]]:
    """The same on all ranks. A batch of messages is for one kind of device, so a bucket is too."""
    buckets: list[list[int]] = [[]]
    filled = 0
    for i in sorted(range(len(plans)), key=lambda i: pieces[i].device.type):
        size, bucket = _room(plans[i]), buckets[-1]
        full = limit is not None and filled + size > limit
        if bucket and (full or pieces[bucket[0]].device.type != pieces[i].device.type):
            buckets.append([])
            filled = 0
        buckets[-1].append(i)
        filled += size
    return buckets


def _room(plan: Plan) -> int:
    """A bound on a plan's scratch in company, where what it sends and receives may be copied into shared messages."""
    talking = [step for step in plan.steps if step.cost.rounds]
    shared = (largest(step.before) * step.after.copies * plan.dtype.itemsize + step.cost.busiest for step in talking)
    return most_bytes(plan.steps, plan.dtype) + max(shared, default=0)
