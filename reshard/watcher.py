"""The hook through which `trace` and `strict` see plans before they run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from meshwright.comm.communicator import Watcher
from meshwright.reshard.planner.plan import Plan


class ReshardWatcher(Watcher, ABC):
    """A watcher that the executor also tells of plans. Their messages are not reported to `Watcher.messages`."""

    @abstractmethod
    def reshards(self, tag: str, plans: Sequence[Plan]) -> None:
        """Called with the plans of one execution that need messages, even if none of those involves this rank."""
