"""Words ranks, their calls and their differences for error messages."""

import json
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

from meshwright.comm.recorded_order import OrderEvent

_SHOWN = 8


def named(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {_listed(ranks)}"


def describe(tag: Sequence[object]) -> str:
    """Return a call's tag as text, cut short if it is long."""
    more = f" and {len(tag) - 3} more" if len(tag) > 3 else ""
    return "; ".join(f"{part!s:.500}" for part in tag[:3]) + more


def different_calls(first: int, tag: Sequence[object], second: int, other: Sequence[object]) -> str:
    """Describe two ranks' calls, each by its tag's title and by the first part in which the tags differ."""
    place = next((i for i, (a, b) in enumerate(zip_longest(tag[1:], other[1:]), 1) if a != b), 1)
    calls = sorted([(first, tag), (second, other)], key=lambda pair: pair[0])
    lines = [f"  rank {rank}: {describe([parts[0], *parts[place : place + 1]])}" for rank, parts in calls]
    return "\n".join([f"Ranks {calls[0][0]} and {calls[1][0]} are not making the same call.", *lines])


def different_values(subject: str, found: Iterable[tuple[object, Sequence[int]]], remedy: str) -> str:
    """Describe ranks that disagree on a value. `found` has each value, with the ranks that have it."""
    return _disagreement(subject, [(f"{value!r:.500}", ranks) for value, ranks in found], remedy)


def different_events(found: Collection[tuple[OrderEvent, Sequence[int]]]) -> str:
    """Describe ranks that disagree on what comes next, or on its values. `found` has each event with its ranks."""
    if len({event[:2] for event, _ in found}) == 1 or all(event.priority for event, _ in found):
        told = [(*json.loads(event.values), ranks) for event, ranks in found if event.values]
        for subject in dict.fromkeys(subject for values, _, _ in told for subject in values):
            holders: dict[str, list[int]] = {}
            for values, _, ranks in told:
                holders.setdefault(values.get(subject, "none"), []).extend(ranks)
            if len(holders) > 1:
                return _disagreement(subject, [(text, sorted(ranks)) for text, ranks in holders.items()], told[0][1])
    texts = [(repr(event.text), ranks) for event, ranks in found]
    alike = len({text for text, _ in texts}) < len(texts)
    remedy = (
        "All must run the same blocks in the same order, forward and backward, and make every call that communicates, "
        + "such as x.full(). "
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
