"""The messages with which real processes check that they make the same calls, and tell each other short texts.

Each message begins as a record of `RECORD_BYTES`: 8 bytes for the hash of the call's tag, 8 for the length of the text,
and then as much of the text as fits. The rest of a longer text follows in a second message.

Records travel between the hosts over gloo. A call is compared before its data is sent, since gloo aborts on a message
that is too long and accepts one that is too short. A reduction over a split dim is compared too, because its result no
longer shows that dim's size. Only the settings that decide which checks run are compared separately, in the store.
"""

import json
from collections.abc import Callable, Sequence
from typing import NoReturn

from meshwright.comm.communicator import RECORD_BYTES, Message, Tag, sharing_rounds
from meshwright.comm.fingerprint import digest

_INLINE = RECORD_BYTES - 16

PeerTags = dict[int, Tag]
PeerBuffers = dict[int, bytearray]


def trade(
    targets: PeerTags,
    sources: PeerTags,
    text: bytes,
    exchange: Callable[[str, PeerBuffers, PeerBuffers], None],
    on_mismatch: Callable[[int, Tag], NoReturn],
) -> list[bytearray]:
    """Send `text` to the `targets`, and return the texts of the `sources`. Both ends of a message must give one tag.

    `exchange` takes a channel's name, the buffers to send and the buffers to fill, and returns when all have arrived.
    `on_mismatch` is called with a peer whose tag differs, and with this rank's tag for that peer.
    """
    records = {peer: bytearray(RECORD_BYTES) for peer in sources}
    body = len(text).to_bytes(8) + text[:_INLINE].ljust(_INLINE)
    exchange("checks", {peer: bytearray(_header(tag) + body) for peer, tag in targets.items()}, records)
    for peer, record in records.items():
        if record[:8] != _header(sources[peer]):
            on_mismatch(peer, sources[peer])
    lengths = {peer: int.from_bytes(record[8:16]) for peer, record in records.items()}
    rests = {peer: bytearray(length - _INLINE) for peer, length in lengths.items() if length > _INLINE}
    exchange("long checks", dict.fromkeys(targets if text[_INLINE:] else (), bytearray(text[_INLINE:])), rests)
    return [record[16 : 16 + lengths[peer]] + rests.get(peer, b"") for peer, record in records.items()]


def share_in_rounds(
    text: str,
    rank: int,
    ranks: Sequence[int],
    tag: Tag,
    trade_with: Callable[[PeerTags, PeerTags, Sequence[int], bytes], list[bytearray]],
) -> dict[str, list[int]]:
    """Carry out `Communicator.share_text`. In each round, a rank tells a few others all the texts that it knows.

    A text travels with a bit mask of the ranks that gave it, so equal texts are sent once.
    """
    place, size = ranks.index(rank), len(ranks)
    known, tag = {text: 1 << place}, tuple(map(str, tag))
    for distances in sharing_rounds(size):
        targets, sources = ({ranks[(place + way * d) % size]: tag for d in distances} for way in (1, -1))
        told = json.dumps({text: f"{bits:x}" for text, bits in known.items()}).encode()
        for heard in trade_with(targets, sources, ranks, told):
            for other, bits in json.loads(heard).items():
                known[other] = known.get(other, 0) | int(bits, 16)
    return {text: [ranks[i] for i in _set_bits(bits)] for text, bits in known.items()}


def describe_sizes(rank: int, sends: Sequence[Message], receives: Sequence[Message]) -> dict[int, str]:
    """Describe the messages between this rank and each peer, in words that are the same on both ends."""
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


def _header(tag: Tag) -> bytes:
    return bytes.fromhex(digest([tag])).ljust(8)


def _set_bits(bits: int) -> list[int]:
    return [i for i, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]
