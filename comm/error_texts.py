"""Words ranks, their calls and their differences for error messages."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from meshwright.comm.recorded_order import OrderEvent

_SHOWN = 8

_FOR_ALL_RANKS = re.compile(r"mw\.(save|load|export|full_state_dict)(?=,)")
"""The tags of these functions' calls begin with their names."""


def named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {_listed(ranks)}"


def describe(tag: Sequence[object]) -> str:
    """Return a call's tag as text, cut short if it is long."""
    more = f" and {len(tag) - 3} more" if len(tag) > 3 else ""
    return "; ".join(f"{part!s:.500}" for part in tag[:3]) + more


def different_calls(
    first: int, tag: Sequence[object], second: int, other: Sequence[object], places: Sequence[str] = ()
) -> str:
    """Describe two ranks' calls, each by its tag's title and by the first part in which the tags differ.

    `places` says where the ranks are in their programs, if that is known.
    """
    place = next((i for i, (a, b) in enumerate(zip_longest(tag[1:], other[1:]), 1) if a != b), 1)
    calls = sorted([(first, tag), (second, other)], key=lambda pair: pair[0])
    lines = [f"  rank {rank}: {describe([parts[0], *parts[place : place + 1]])}" for rank, parts in calls]
    alike = "If this is meant to be one call, give it the same shapes, dtypes and options. " * (tag[0] == other[0])
    lines += [*filter(None, places), alike + remedy_for([*lines, *places])]
    return "\n".join([f"Ranks {calls[0][0]} and {calls[1][0]} are not making the same call.", *lines])


def remedy_for(texts: Iterable[str]) -> str:
    """Say what to do about a call that not all ranks make. `texts` describe what the ranks are doing."""
    function = _FOR_ALL_RANKS.search("\n".join(texts))
    duty = f"call {function[0]}, and make every other call" if function else "make every call"
    return (
        f"All ranks must {duty} that communicates: x.full(), a norm or a sum of a DistTensor, or a call of the "
        "model, as in an evaluation. Take it out of any `if rank == 0:`, and keep only the printing there."
    )


def different_values(subject: str, found: Iterable[tuple[object, Sequence[int]]], remedy: str) -> str:
    """Describe ranks that disagree on a value. `found` has each value, with the ranks that have it."""
    return _disagreement(subject, [(f"{value!r:.500}", ranks) for value, ranks in found], remedy)


def different_events(found: Collection[tuple[OrderEvent, Sequence[int]]]) -> str:
    """Describe ranks that disagree on what comes next, or on its values. `found` has each event with its ranks."""
    if len({event[:2] for event, _ in found}) == 1 or all(event.priority for event, _ in found):
        told: list[Any] = [(*json.loads(event.values), ranks) for event, ranks in found if event.values]
        for subject in dict.fromkeys(subject for values, _, _ in told for subject in values):
            holders: dict[str, list[int]] = {}
            for values, _, ranks in told:
                holders.setdefault(values.get(subject, "none"), []).extend(ranks)
            if len(holders) > 1:
                return _disagreement(subject, [(text, sorted(ranks)) for text, ranks in holders.items()], told[0][1])
    texts = [(repr(event.text), ranks) for event, ranks in found]
    alike = len({text for text, _ in texts}) < len(texts)
    remedy = (
        f"{remedy_for(text for text, _ in texts)} All must run the same blocks in one order, forward and backward. "
        + "Here the names are alike, so they differ in the model, its frozen parameters or its dtypes. " * alike
        + "Where ranks make different calls of a model of fully_shard, use mw.uneven_calls(model)."
    )
    return _disagreement("what comes next", texts, remedy)


def _disagreement(subject: str, texts: Sequence[tuple[str, Sequence[int]]], remedy: str) -> str:
    groups = [f"ranks {_listed(ranks)} have {text}" for text, ranks in texts[:_SHOWN]]
    return f"The ranks disagree on {subject}: {'; '.join(groups)}{'; and so on' * (len(texts) > _SHOWN)}. {remedy}"


def _listed(ranks: Sequence[int]) -> str:
    most = 2 * _SHOWN
    return str(list(ranks)) if len(ranks) <= most else f"{list(ranks[:most])} and {len(ranks) - most} more"
