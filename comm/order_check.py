"""Checks that ranks do the same things in the same order. A step that repeats the recorded order sends nothing."""

import json

from meshwright.base.errors import CommunicationError
from meshwright.comm.communicator import ACTIVATIONS, Group
from meshwright.comm.error_texts import different_events
from meshwright.comm.recorded_order import OrderEvent, RecordedOrder
from meshwright.comm.world import communicator

_FINISHED = OrderEvent("finished")


def recorded_order(ranks: frozenset[int]) -> RecordedOrder:
    """Return the record of these ranks. All their wrapped models share it, so it also shows which model comes next."""
    orders = communicator().orders
    return orders.get(ranks) or orders.setdefault(ranks, RecordedOrder(list(ranks)))


def add_model(ranks: frozenset[int]) -> int:
    """From now on, record the calls of every group among these ranks too. Returns how many models they had before."""
    order = recorded_order(ranks)
    order.models += 1
    communicator().group_orders.clear()
    return order.models - 1


def agree_on_event(order: RecordedOrder, event: OrderEvent | None, *, always: bool = False) -> OrderEvent | None:
    """Record the next event of some ranks, and raise if they differ on it.

    A predicted event needs no message, unless `always` is set. A rank with any other event tells the others before it
    sends anything. If they have gone on as predicted instead, the watchdogs find that out, and raise the same error.

    A rank that has finished passes None. It gets the others' event, which must be one that it can join, or None once
    all have finished.
    """
    here = communicator()
    if len(order.ranks) > 1 and (always or event is None or event != order.predicted or here.checks(order.ranks)):
        order.comparing = event or _FINISHED
        try:
            texts = here.share_text(json.dumps([order.position, event]), order.ranks, ("comparing what comes next",))
        except CommunicationError as error:
            if event and (usual := order.predicted) and usual != event:
                error.args = (f"{error}\nRank {here.rank} was {event.text}, where earlier steps had {usual.text}.",)
            raise
        finally:
            order.comparing = None
        found = [(*json.loads(text), ranks) for text, ranks in sorted(texts.items(), key=lambda pair: pair[1])]
        events = [OrderEvent(*other) for _, other, _ in found if other]
        joining = len(events) == 1 and events[0].joinable and len({position for position, _, _ in found}) == 1
        if len(found) > 1 and not joining:
            order.forget()
            raise CommunicationError(different_events([(other, ranks) for _, other, ranks in found]))
        event, order.compared = events[0] if events else None, order.position
    order.append(event or _FINISHED)
    return event


def agree_on_call(group: Group, tag: object, kind: str) -> None:
    """Make a call among a wrapped model's ranks an event of its group, unless the model's own events cover it.

    Otherwise a call that one rank makes alone, as for a log, would be paired with the others' next, and so would every
    later one. Sizes are left out of the event, so that batches of changing lengths are still predicted.
    """
    here = communicator()
    if not here.orders or group.channel != ACTIVATIONS:
        return
    if group not in here.group_orders:
        ranks = frozenset(group.ranks)
        wrapped = any(order.models and ranks <= others for others, order in here.orders.items())
        here.group_orders[group] = recorded_order(ranks) if wrapped and len(ranks) > 1 else None
    if order := here.group_orders[group]:
        event = OrderEvent(f"communicating for {tag}", kind)
        if here.checks(order.ranks):
            order.append(event)  # The call itself is about to be compared, sizes included.
        else:
            agree_on_event(order, event)
