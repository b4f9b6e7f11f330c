"""The communicator on torch.distributed."""

import atexit
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from meshwright.base import torch_compat
from meshwright.base.errors import CommunicationError
from meshwright.comm import settings
from meshwright.comm.communicator import (
    CPU,
    RECORD_BYTES,
    CollectiveCall,
    Communicator,
    Group,
    Message,
    Tag,
    Wait,
    sharing_rounds,
)
from meshwright.comm.deadline import all_within, within
from meshwright.comm.error_texts import different_calls, different_values
from meshwright.comm.groups import (
    AcceleratorGroup,
    BackendGroup,
    GlooGroup,
    InFlight,
    new_accelerator_group,
    through_host,
)
from meshwright.comm.hardware import from_environment
from meshwright.comm.process_group import EXIT_SECONDS, served_devices, watchdog
from meshwright.comm.watchdog import Waiting
from meshwright.placement.topology import Topology

T = TypeVar("T")

_INLINE = RECORD_BYTES - 16
"""A record has 8 bytes for the fingerprint of its call's tag, 8 for the length of its text, and then the text."""

_BACKSTOP = timedelta(seconds=60)
"""torch's own watchdog gets this much longer than ours, since it ends the process without naming the cause."""


class TorchCommunicator(Communicator):
    """Checks, and sends on the CPU, run on the default group's gloo. All else runs on groups of its own."""

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        assert dist.group.WORLD is not None
        self.group, self._served = dist.group.WORLD, served_devices()
        self.topology, self.checks_all = _topology(), settings.checks_all()
        self.device_meshes: dict[Any, Any] = {}
        """Those that were converted to or from. Each owns process groups, and must not outlive this one."""
        self._gloo = torch_compat.backend_of(self.group, "cpu") if self._served.get("cpu") == "gloo" else None
        own = torch_compat.timeout_of(torch_compat.backend_of(self.group, next(iter(self._served))))
        self._timeout = settings.timeout_of(None) if "MESHWRIGHT_TIMEOUT" in os.environ or not own else own
        self._groups: dict[Group, BackendGroup] = {}
        self._hosts: dict[tuple[int, ...], Any] = {}
        """Where the default group has no gloo, a gloo back end for each set of ranks."""
        self._open: set[InFlight] = set()
        """gloo abandons a message whose handle is dropped, and the peer would wait for it."""
        self._fault = ""
        """After a fault, messages are left without a partner, and a later one could be taken for them."""
        self._watchdog = watchdog()
        self._groups_store = self._watchdog.store.clone()
        """A connection apart from the watchdog's, since waiting for a group's missing member blocks it."""
        self._watchdog.guard(self.orders, self._timeout.total_seconds(), self._abort, self._is_broken)
        self._require_same_settings()
        atexit.register(self.close)

    def share_text(self, text: str, ranks: Sequence[int], tag: Tag) -> dict[str, list[int]]:
        """In each round, a rank tells a few others all that it knows so far. A bit stands for each rank."""
        place, size = ranks.index(self.rank), len(ranks)
        known, tag = {text: 1 << place}, tuple(map(str, tag))
        for distances in sharing_rounds(size):
            targets, sources = ({ranks[(place + way * d) % size]: tag for d in distances} for way in (1, -1))
            told = json.dumps({text: f"{bits:x}" for text, bits in known.items()}).encode()
            for heard in self._trade(targets, sources, ranks, told):
                for other, bits in json.loads(heard).items():
                    known[other] = known.get(other, 0) | int(bits, 16)
        return {text: [ranks[i] for i in _set_bits(bits)] for text, bits in known.items()}

    def close(self) -> None:
        """Give up the groups. Closing one of NCCL waits for its other members, so after an error they are aborted."""
        atexit.unregister(self.close)
        if not (failed := self._fault or hasattr(sys, "last_value")):
            self._watchdog.wait_for_device()
        if failed or self._open:
            self._abort_own_groups(self._fault or self._watchdog.ending())
        else:
            all_within(EXIT_SECONDS, [group.close for group in self._groups.values()])

    def _require_same_settings(self) -> None:
        """Ranks that differ in these would not reach the same check, so they compare them through the job's store."""
        own = {
            "MESHWRIGHT_CHECK": str(int(self.checks_all)),
            "MESHWRIGHT_COLLECTIVES": self.collectives,
            "the hosts and links to plan for (MESHWRIGHT_PROFILE)": str(self.topology),
        }
        rank, first = self._watchdog.first_said(own)
        for subject in (subject for subject in own if first[subject] != own[subject]):
            found = [(first[subject], [rank]), (own[subject], [self.rank])]
            raise CommunicationError(different_values(subject, found, "Set it alike on every host."))

    def _has_backend(self, device: torch.device) -> bool:
        return device.type != "cpu" and self._served.get(device.type, "gloo") != "gloo"

    def _carrier(self, device: torch.device) -> torch.device:
        return device if self._has_backend(device) else CPU

    def _is_default(self, group: BackendGroup) -> bool:
        return getattr(getattr(group, "host", group), "backend", None) is self._gloo

    def _connect(self, group: Group, tag: Tag) -> None:
        label = f"meshwright-{group.channel.split()[0]}-{_fingerprint(repr(group.key).encode()).hex()}"
        ranks, device = group.ranks, group.device
        made: BackendGroup
        if self._has_backend(device):
            given = (
                self._served[device.type],
                self._store(label),
                ranks,
                self.rank,
                device,
                self._timeout + _BACKSTOP,
                label,
            )
            made = self._made(partial(new_accelerator_group, *given), ranks, tag)
        else:
            own = self.is_native(device)
            host = GlooGroup(self._new_gloo(label, ranks, tag), ranks) if own else self._host(ranks, label, tag)
            made = host if device.type == "cpu" else through_host(host, device)
        self._groups[group] = made

    def _host(self, ranks: Sequence[int], label: str, tag: Tag) -> GlooGroup:
        """A group for sends on the CPU, whose messages are kept apart from those under any other label."""
        number = 1 + int.from_bytes(_fingerprint(label.encode())) % (2**31 - 2)
        if self._gloo:
            return GlooGroup(self._gloo, range(self.world_size), number)
        if (key := tuple(sorted(ranks))) not in self._hosts:
            self._hosts[key] = self._new_gloo(f"hosts-{_fingerprint(repr(key).encode()).hex()}", key, tag)
        return GlooGroup(self._hosts[key], key, number)

    def _store(self, label: str) -> dist.Store:
        return dist.PrefixStore(label, self._groups_store)

    def _new_gloo(self, label: str, ranks: Sequence[int], tag: Tag) -> Any:
        given = self._store(label), ranks.index(self.rank), len(ranks), self._timeout
        return self._made(partial(dist.ProcessGroupGloo, *given), ranks, tag)

    def _made(self, make: Callable[[], T], ranks: Sequence[int], tag: Tag) -> T:
        """Left to themselves, back ends try to connect for longer than the timeout."""
        waiting = self._watchdog.waiting = Waiting([r for r in ranks if r != self.rank], tag, time.monotonic())
        try:
            made = within(self._timeout.total_seconds(), make)
        except (RuntimeError, TimeoutError) as error:
            hint = "Each rank needs a device of its own, and the right GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
            self._lost(waiting, error, f"\nIt was connecting to them. {hint} ({str(error) or 'timed out'})")
        self._watchdog.waiting = None
        return made

    def _start(self, sends: Sequence[Message], receives: Sequence[Message], tag: Tag, group: Group) -> Wait:
        if self.checks(group.ranks):
            self._compare({peer: (*tag, sizes) for peer, sizes in _sizes(self.rank, sends, receives).items()}, group[0])
        peers = [peer for peer, _ in (*sends, *receives)]
        started = self._post(self._backend_group(group).send_and_receive, (sends, receives), peers, tag)
        return partial(self._wait, started, tag)

    def _start_collective(self, call: CollectiveCall, tag: Tag, group: Group, nbytes: int) -> Wait:
        """gloo's collectives run operators of their own, which the program's dispatch modes must not see."""
        with torch_compat.without_dispatch_modes():
            started = self._post(self._backend_group(group).collective, (call,), group.ranks, tag)

        def wait() -> None:
            with torch_compat.without_dispatch_modes():
                self._wait(started, tag)

        return wait

    def _backend_group(self, group: Group) -> BackendGroup:
        if found := self._groups.get(group):
            return found
        device = next(other.device for other in self._groups if other.key == group.key)
        raise CommunicationError(
            f"Rank {self.rank} has sent tensors on {device}, and now has one on {group.device}. "
            "Keep each rank's tensors on one device."
        )

    def _compare(self, tags: dict[int, Tag], ranks: Sequence[int]) -> None:
        """Before any data, since gloo aborts on too long a message, and takes too short a one silently."""
        texts: dict[int, Tag] = {peer: tuple(map(str, tag)) for peer, tag in tags.items()}
        self._trade(texts, texts, ranks)

    def _trade(self, targets: dict[int, Tag], sources: dict[int, Tag], ranks: Sequence[int], text: bytes = b"") -> Any:
        """Send `text` to some peers, and return that of others. Both ends of each message must give the same tag."""
        tag = next(iter(sources.values()))
        records, rests = self._host(ranks, "checks", tag), self._host(ranks, "long checks", tag)
        # A check is no part of the program, which a checkpoint's recomputation must repeat operator by operator.
        with torch_compat.without_dispatch_modes():
            rooms = {peer: bytearray(RECORD_BYTES) for peer in sources}
            body = len(text).to_bytes(8) + text[:_INLINE].ljust(_INLINE)
            told = {peer: bytearray(_fingerprint(repr(own).encode()) + body) for peer, own in targets.items()}
            self._exchange(records, told, rooms, tag)
            for peer, room in rooms.items():
                if room[:8] != _fingerprint(repr(sources[peer]).encode()):
                    self._differs(peer, sources[peer])
            lengths = {peer: int.from_bytes(room[8:16]) for peer, room in rooms.items()}
            more = {peer: bytearray(length - _INLINE) for peer, length in lengths.items() if length > _INLINE}
            self._exchange(
                rests, dict.fromkeys(targets if text[_INLINE:] else (), bytearray(text[_INLINE:])), more, tag
            )
        return [room[16 : 16 + lengths[peer]] + more.get(peer, b"") for peer, room in rooms.items()]

    def _exchange(self, group: GlooGroup, told: dict[int, bytearray], rooms: dict[int, bytearray], tag: Tag) -> None:
        sends, receives = ([(p, torch.frombuffer(x, dtype=torch.uint8)) for p, x in xs.items()] for xs in (told, rooms))
        self._wait(self._post(group.send_and_receive, (sends, receives), (*told, *rooms), tag), tag)

    def _post(self, start: Callable[..., InFlight], given: tuple[Any, ...], peers: Sequence[int], tag: Tag) -> InFlight:
        if self._fault:
            raise CommunicationError(self._fault)
        # NCCL connects to a peer at the first call that needs it, and until then holds the host.
        blocks = isinstance(getattr(start, "__self__", None), AcceleratorGroup)
        if blocks:
            self._watchdog.waiting = Waiting(peers, tag, time.monotonic(), in_backend=True)
        try:
            self._open.add(started := start(*given))
        except RuntimeError as error:
            self._lost(Waiting(sorted(set(peers) - {self.rank}), tag, time.monotonic()), error, f" ({error})" * blocks)
        self._watchdog.waiting = None
        return started

    def _wait(self, started: InFlight, tag: Tag) -> None:
        since, watchdog = time.monotonic(), self._watchdog
        while started.works and not self._fault:
            work, peers = started.works.pop()
            waiting = watchdog.waiting = Waiting(peers, tag, since)
            try:
                # With a timeout, an accelerator's wait would block the host. The watchdog keeps its time instead.
                work.wait() if started.device else work.wait(self._timeout)
            except RuntimeError as error:
                self._lost(waiting, error)
            if started.device:
                watchdog.watch_device(started.device, waiting)
        if self._fault:
            raise CommunicationError(self._fault)
        watchdog.waiting = None
        self._open.discard(started)
        then, started.then, started.tensors = started.then, None, None
        if then:
            then()

    def _differs(self, peer: int, tag: Tag) -> NoReturn:
        self._watchdog.waiting = Waiting([peer], tag, time.monotonic())
        cause = different_calls(self.rank, tag, peer, self._watchdog.call_of(peer) or ["another call"])
        self._watchdog.announce(cause)
        self._abort(cause)
        raise CommunicationError(cause)

    def _lost(self, waiting: Waiting, error: Exception, more: str = "") -> NoReturn:
        if not self._fault:
            self._watchdog.waiting = waiting
            self._abort(self._watchdog.lost(waiting) + more)
        raise CommunicationError(self._fault) from error

    def _abort(self, cause: str, warn: bool = False) -> None:
        """End every wait of this rank, and thereby its peers' waits for it. The watchdog's thread calls this too."""
        self._fault = self._fault or cause
        default = [torch_compat.backend_of(self.group, kind) for kind, name in self._served.items() if name != "gloo"]
        self._abort_own_groups(cause, warn)
        # A call of the program's own may be queued behind ours, and would keep the error from reaching it.
        hosts = [GlooGroup(backend, range(0)) for backend in (self._gloo, *self._hosts.values()) if backend]
        all_within(EXIT_SECONDS, [each.abort for each in (*hosts, *default)])

    def _abort_own_groups(self, cause: str, warn: bool = False) -> None:
        own = [group for group in list(self._groups.values()) if not self._is_default(group)]
        if warn or any(isinstance(group, AcceleratorGroup) for group in own):
            self._watchdog.warn_peers(cause)
        all_within(EXIT_SECONDS, [group.abort for group in own])

    def _is_broken(self) -> bool:
        return any(isinstance(group, AcceleratorGroup) and group.is_broken() for group in list(self._groups.values()))


def _sizes(rank: int, sends: Sequence[Message], receives: Sequence[Message]) -> dict[int, str]:
    """The messages between this rank and each peer, in the same words on both."""
    found: dict[int, dict[tuple[int, int], list[int]]] = {}
    for peer, data in sends:
        found.setdefault(peer, {}).setdefault((rank, peer), []).append(data.numel())
    for peer, data in receives:
        found.setdefault(peer, {}).setdefault((peer, rank), []).append(data.numel())
    kind = (sends or receives)[0][1].device.type
    return {
        peer: ", ".join(f"{sizes} bytes on {kind} from rank {a} to {b}" for (a, b), sizes in sorted(ways.items()))
        for peer, ways in found.items()
    }


def _fingerprint(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _set_bits(bits: int) -> list[int]:
    return [i for i, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]


def _topology() -> Topology | None:
    """torchrun's hosts, with the links of MESHWRIGHT_PROFILE if that is set. One host needs none."""
    hosts, profile = Topology.detect(), from_environment()
    return replace(profile.topology, ranks_per_host=hosts.ranks_per_host) if hosts and profile else hosts
