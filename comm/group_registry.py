"""Chooses a back end for each group that a real process uses, creates the group, and closes or aborts it later."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from meshwright.base import torch_compat
from meshwright.base.errors import CommunicationError
from meshwright.comm.communicator import Group, Tag
from meshwright.comm.deadline import all_within
from meshwright.comm.fingerprint import digest
from meshwright.comm.groups import AcceleratorGroup, BackendGroup, GlooGroup, new_accelerator_group, through_host
from meshwright.comm.process_group import EXIT_SECONDS, non_gloo_backends, served_devices

_BACKSTOP = timedelta(seconds=60)
"""torch's own watchdog waits this much longer than ours, since it ends the process without naming the cause."""

Connector = Callable[[Callable[[], Any], Sequence[int], Tag], Any]
"""Runs a function that connects to some ranks, and raises an error that names the tag if it fails or times out."""


class GroupRegistry:
    """Holds one rank's back end groups. Sends on the CPU share the default group's gloo, if it has one."""

    def __init__(self, default: dist.ProcessGroup, store: dist.Store, timeout: timedelta, connect: Connector) -> None:
        self._default, self._store, self._timeout, self._connect = default, store, timeout, connect
        self._rank, self._world_size = default.rank(), default.size()
        self._backend_names = non_gloo_backends()
        self._gloo = torch_compat.backend_of(default, "cpu") if served_devices().get("cpu") == "gloo" else None
        self._groups: dict[Group, BackendGroup] = {}
        self._own_gloos: dict[tuple[int, ...], Any] = {}
        """If the default group has no gloo, each set of ranks gets a gloo back end of its own."""

    def has_backend(self, device: torch.device) -> bool:
        """Return whether an accelerator's tensors can be sent without a copy to the CPU."""
        return device.type != "cpu" and device.type in self._backend_names

    def create(self, group: Group, tag: Tag, *, native: bool) -> None:
        """Create a group. `native` says that it will run collectives, for which it cannot share a back end."""
        label = f"meshwright-{group.channel.split()[0]}-{digest([group.key])}"
        ranks, device = group.ranks, group.device
        if self.has_backend(device):
            name, store = self._backend_names[device.type], dist.PrefixStore(label, self._store)
            given = name, store, ranks, self._rank, device, self._timeout + _BACKSTOP, label
            self._groups[group] = self._connect(partial(new_accelerator_group, *given), ranks, tag)
        else:
            host = GlooGroup(self._new_gloo(label, ranks, tag), ranks) if native else self.cpu_group(ranks, label, tag)
            self._groups[group] = host if device.type == "cpu" else through_host(host, device)

    def get(self, group: Group) -> BackendGroup:
        if found := self._groups.get(group):
            return found
        device = next(other.device for other in self._groups if other.key == group.key)
        raise CommunicationError(
            f"Rank {self._rank} has sent tensors on {device}, and now has one on {group.device}. "
            "Keep each rank's tensors on one device."
        )

    def cpu_group(self, ranks: Sequence[int], label: str, tag: Tag) -> GlooGroup:
        """Return a group for sends on the CPU, whose messages are kept apart from those under any other label."""
        number = 1 + int(digest([label]), 16) % (2**31 - 2)
        if self._gloo:
            return GlooGroup(self._gloo, range(self._world_size), number)
        if (key := tuple(sorted(ranks))) not in self._own_gloos:
            self._own_gloos[key] = self._new_gloo(f"hosts-{digest([key])}", key, tag)
        return GlooGroup(self._own_gloos[key], key, number)

    def on_accelerators(self) -> list[AcceleratorGroup]:
        # The watchdog's thread calls this while the main thread may add a group, so the values are copied first.
        return [group for group in list(self._groups.values()) if isinstance(group, AcceleratorGroup)]

    def close(self) -> None:
        all_within(EXIT_SECONDS, [group.close for group in self._groups.values()])

    def abort_own(self) -> None:
        """Abort the groups that were created here, except those that run on the default group's gloo."""
        groups = list(self._groups.values())
        all_within(EXIT_SECONDS, [group.abort for group in groups if not self.shares_default(group)])

    def abort_shared(self) -> None:
        """Abort the default group's back ends, and the gloo back ends that `cpu_group` has made in their place."""
        gloos = [GlooGroup(backend, range(0)) for backend in (self._gloo, *self._own_gloos.values()) if backend]
        others = [torch_compat.backend_of(self._default, kind) for kind in self._backend_names]
        all_within(EXIT_SECONDS, [each.abort for each in (*gloos, *others)])

    def calls_on_default(self) -> int:
        """Return how many calls the default group's back ends have started. gloo counts each message as one."""
        backends = [self._gloo, *(torch_compat.backend_of(self._default, kind) for kind in self._backend_names)]
        return sum(torch_compat.calls_started(backend) for backend in backends if backend)

    def shares_default(self, group: BackendGroup) -> bool:
        """Return whether a group's messages travel on the default group's gloo."""
        return getattr(getattr(group, "host", group), "backend", None) is self._gloo

    def _new_gloo(self, label: str, ranks: Sequence[int], tag: Tag) -> Any:
        given = dist.PrefixStore(label, self._store), ranks.index(self._rank), len(ranks), self._timeout
        return self._connect(partial(dist.ProcessGroupGloo, *given), ranks, tag)
