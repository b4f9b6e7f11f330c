"""What a rank keeps track of inside `uneven_calls`."""

from collections.abc import Sequence

from meshwright.comm.recorded_order import OrderEvent
from meshwright.parallel.fsdp.collectives import GradReduction
from meshwright.parallel.fsdp.param import ShardedParam
from meshwright.parallel.fsdp.writes import write_state

_REMEDY = "Inside uneven_calls, all ranks must step the optimizer after the same backward. Or step it after the block."


class UnevenCalls:
    """It counts the updates of the shards, since a rank that is an update ahead would send the others wrong values."""

    def __init__(self, parameters: Sequence[ShardedParam]) -> None:
        self._shards = [parameter.shard for parameter in parameters]
        self._state, self._updates = list(map(write_state, self._shards)), 0
        self.reductions: list[GradReduction] = []
        """Their results are added to the gradients when the next backward ends, on whichever rank."""

    def count_updates(self) -> None:
        """Count an update if any shard has changed since the last call."""
        before, self._state = self._state, list(map(write_state, self._shards))
        self._updates += before != self._state

    def with_updates(self, event: OrderEvent) -> OrderEvent:
        return event.with_values({"how often the parameters have been updated": str(self._updates)}, _REMEDY)

    def take_reductions(self) -> list[GradReduction]:
        reductions, self.reductions = self.reductions, []
        return reductions
