"""The communicator on torch.distributed."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from meshwright.base.torch_compat import without_dispatch_modes
from meshwright.comm.communicator import Communicator, Message, Purpose, Wait, describe, disagreement
from meshwright.comm.hardware import from_environment
from meshwright.comm.process_group import roll_call, timeout_of
from meshwright.comm.watchdog import Waiting, named
from meshwright.placement.errors import CommunicationError
from meshwright.placement.topology import Topology

_Posted = list[tuple[dist.Work, Sequence[int]]]
"""Messages under way, each with the peers that it may be waiting for."""


class TorchCommunicator(Communicator):
    """Runs every batch point-to-point on the default group, so no rank ever has to join in making another group."""

    def __init__(self) -> None:
        served = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
        device = torch.device("cpu" if "cpu" in served else served[0])
        super().__init__(dist.get_rank(), dist.get_world_size(), device)
        self.group = dist.group.WORLD
        self.topology = _topology()
        self.device_meshes: dict[Any, Any] = {}
        """Those that were converted to or from. Each owns process groups, and must not outlive this one."""
        self._open: dict[int, _Posted] = {}
        """Gloo abandons a message whose handle is dropped, and the peer would wait for it."""
        # Without the variable, the timeout is the one that the group was given.
        self._timeout = [timeout_of(None)] if "MESHWRIGHT_TIMEOUT" in os.environ else []
        self._checks_all, self._roll_call = _checks_all(), roll_call()
        self._fault = ""
        """After a fault, messages are left without a partner, and a later one could be taken for them."""
        self._require_same("MESHWRIGHT_CHECK", "1" if self._checks_all else "0")
        self._require_same("the hosts and links to plan for (MESHWRIGHT_PROFILE)", str(self.topology))

    @property
    def waits_to_check(self) -> bool:
        return self._checks_all or bool(self.checked)

    def _require_same(self, subject: str, own: str) -> None:
        """Ranks that differ in these settings would send each other other messages than they expect."""
        rank, first = self._roll_call.first_said(subject, own)
        if first != own:
            raise CommunicationError(
                f"The ranks disagree on {subject}: rank {rank} has {first}, and rank {self.rank} has {own}. "
                "Set it alike on every host."
            )

    def _start(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> Wait:
        if self._fault:
            raise CommunicationError(self._fault)
        if self.waits_to_check:
            self._check({peer for peer, _ in (*sends, *receives)}, sends, receives, purpose)
        return partial(self._wait, self._post(sends, receives, purpose), purpose)

    def _compare(self, peers: set[int], purpose: Purpose) -> None:
        if self.waits_to_check:
            self._check(peers, (), (), purpose)

    def _check(self, peers: set[int], sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> None:
        """Trade fingerprints before any data: gloo aborts on too long a message, and takes too short a one silently."""
        chosen = [peer for peer in sorted(peers) if self._checks_all or any(peer in ranks for ranks in self.checked)]
        if not chosen:
            return
        texts = tuple(map(str, purpose))
        common, sizes = _fingerprint(repr(texts).encode()), _sizes(self.rank, sends, receives)
        # The check is no part of the program, which a checkpoint's recomputation must repeat operator by operator.
        with without_dispatch_modes():
            given = [(peer, _on(self.device, _fingerprint(common + sizes.get(peer, "").encode()))) for peer in chosen]
            theirs = {peer: torch.empty_like(data) for peer, data in given}
            self._wait(self._post(given, list(theirs.items()), purpose), purpose)
            differing = [peer for peer, data in given if not torch.equal(data, theirs[peer])]
        for peer in differing[:1]:
            call = (*texts, *filter(None, [sizes.get(peer)]))
            self._roll_call.waiting = Waiting([peer], call, time.monotonic())
            self._fault = disagreement(self.rank, call, peer, self._roll_call.call_of(peer) or ["another call"])
            raise CommunicationError(self._fault)

    def _post(self, sends: Sequence[Message], receives: Sequence[Message], purpose: Purpose) -> _Posted:
        """Receives go first: gloo announces each to the peer, and that must not queue behind a large send."""
        posted: _Posted = []
        self._open[id(posted)] = posted
        peers: Sequence[int] = ()
        try:
            if self.group and (sends or receives)[0][1].is_cpu:
                # On the CPU a batch is only a loop, whose checks take longer than a small message does.
                for start, messages in ((self.group.recv, receives), (self.group.send, sends)):
                    for peer, data in messages:
                        peers = (peer,)
                        posted.append((start([data], peer, 0), peers))
            else:
                peers = sorted({peer for peer, _ in (*sends, *receives)})
                ops = [dist.P2POp(dist.irecv, data, peer) for peer, data in receives]
                ops += [dist.P2POp(dist.isend, data, peer) for peer, data in sends]
                posted += ((work, peers) for work in dist.batch_isend_irecv(ops))
        except RuntimeError as error:
            self._lost(Waiting(peers, purpose, time.monotonic()), error)
        return posted

    def _wait(self, posted: _Posted, purpose: Purpose) -> None:
        if self._fault:
            raise CommunicationError(self._fault)
        since = time.monotonic()
        while posted:
            work, peers = posted.pop()
            waiting = self._roll_call.waiting = Waiting(peers, purpose, since)
            try:
                work.wait(*self._timeout)
            except RuntimeError as error:
                self._lost(waiting, error)
        self._roll_call.waiting = None
        self._open.pop(id(posted), None)

    def _lost(self, waiting: Waiting, error: RuntimeError) -> NoReturn:
        self._roll_call.waiting, seconds = waiting, time.monotonic() - waiting.since
        self._fault = (
            f"{self._roll_call.cause()}\nRank {self.rank} got no answer from {named(waiting.peers)} "
            f"after {seconds:.0f} s in: {describe(waiting.purpose)}"
        )
        raise CommunicationError(self._fault) from error


def _sizes(rank: int, sends: Sequence[Message], receives: Sequence[Message]) -> dict[int, str]:
    """The messages between this rank and each peer, in the same words on both."""
    found: dict[int, dict[tuple[int, int], list[int]]] = {}
    for peer, data in sends:
        found.setdefault(peer, {}).setdefault((rank, peer), []).append(data.numel())
    for peer, data in receives:
        found.setdefault(peer, {}).setdefault((peer, rank), []).append(data.numel())
    kind = next((data.device.type for _, data in (*sends, *receives)), "")
    return {
        peer: ", ".join(f"{sizes} bytes on {kind} from rank {a} to {b}" for (a, b), sizes in sorted(ways.items()))
        for peer, ways in found.items()
    }


def _fingerprint(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _on(device: torch.device, data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _checks_all() -> bool:
    if (given := os.environ.get("MESHWRIGHT_CHECK", "")) not in ("", "0", "1"):
        raise CommunicationError(f"MESHWRIGHT_CHECK must be 1 or 0, not {given!r}.")
    return given == "1"


def _topology() -> Topology | None:
    """torchrun's hosts, with the links of MESHWRIGHT_PROFILE if that is set. One host needs none."""
    hosts, profile = Topology.detect(), from_environment()
    return replace(profile.topology, ranks_per_host=hosts.ranks_per_host) if hosts and profile else hosts
