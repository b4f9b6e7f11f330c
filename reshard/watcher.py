"""Defines the hook through which `trace` and `strict` see plans before they run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from meshwright.comm.communicator import Watcher
from meshwright.reshard.planner.plan import Plan


class ReshardWatcher(Watcher, ABC):
    """Is also told of plans by the executor. The messages of plans are not reported to `Watcher.messages`."""

    @abstractmethod
    def reshards(self, tag: str, plans: Sequence[Plan]) -> None:
        """Take note of the plans of one execution that send messages, even if none of those involves this rank."""
