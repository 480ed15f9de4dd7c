"""Refuses a request that closes a cycle of turns which wait for each other.

A request carries the chain of streams that wait for it. The rest of the cycle is followed through
the turns of this process, so one that has three or more parts in different processes is not seen.
"""

from __future__ import annotations

from exeunt import Deadlock
from exeunt._engine.backlog import Delivery
from exeunt._engine.turns import Turns, message_of
from exeunt.store._mail import label_of

_AFTER = 0.25  # seconds, by when a turn that does not await its ask has mostly ended


def watch_for_deadlock(turns: Turns, delivery: Delivery) -> None:
    """Call it when a request has joined a backlog."""
    if turns.turn is not None and delivery.message is not None and delivery.message.chain:
        turns.router.loop.call_later(_AFTER, _check, turns, delivery)


def _check(turns: Turns, delivery: Delivery) -> None:
    is_over = delivery.is_cancelled or delivery.is_ending or delivery.id not in turns.backlog.known
    if turns.loss or delivery.has_begun or is_over:
        return
    message = message_of(delivery)
    chain = (message.chain or "").split("\n")
    if (last := _closes_cycle(turns, chain)) is not None:
        cycle = " → ".join(map(label_of, (*dict.fromkeys((*chain, turns.stream)), last)))
        text = f"{message.method}() would wait for ever, in a cycle of turns: {cycle}."
        turns.refuse(delivery, Deadlock(f"{text} Make one of those asks a send."))


def _closes_cycle(turns: Turns, chain: list[str]) -> str | None:
    """Follow what a stream's turn waits for. Returns the stream of the chain that this leads to."""
    seen, frontier = {turns}, [turns]
    while frontier:
        one = frontier.pop()
        for call in one.turn.waits if one.turn is not None else ():
            if one.stream in chain:
                return one.stream
            if call.message.stream in chain:
                return call.message.stream
            slot = call.router.slots.get(call.message.stream)
            if slot is not None and slot.turns is not None and slot.turns not in seen:
                seen.add(slot.turns)
                frontier.append(slot.turns)
    return None
