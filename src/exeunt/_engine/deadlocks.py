"""Refuses a request that closes a cycle of turns which wait for each other.

A request carries the chain of turns that wait for it. The rest of the cycle is followed through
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
    if cycle := _cycle(turns, chain):
        path = " → ".join(map(label_of, (*cycle, cycle[0])))
        text = f"{message.method}() would wait for ever, in a cycle of turns: {path}."
        turns.refuse(delivery, Deadlock(f"{text} Make one of those asks a send."))


def _cycle(turns: Turns, chain: list[str]) -> list[str]:
    """Follow what a stream's turn waits for. Returns the streams of a cycle, if that leads to one.

    A turn of the chain may have stopped waiting since. So one that is here must still be running,
    and of those that are elsewhere only the last counts, whose request this is.
    """
    streams = [line.partition(" ")[2] for line in chain]
    paths: dict[Turns, list[str]] = {turns: []}  # the streams on the way to each
    frontier = [turns]
    while frontier:
        one = frontier.pop()
        if one.turn is None or not one.turn.waits:
            continue
        if (own := (one.turn.chain or "").rpartition("\n")[2]) in chain:
            return streams[chain.index(own) :] + paths[one]
        for call in one.turn.waits:
            slot, path = call.router.slots.get(call.message.stream), [*paths[one], one.stream]
            if slot is None or slot.turns is None:
                if call.message.stream == streams[-1]:
                    return streams[-1:] + path
            elif slot.turns not in paths:
                paths[slot.turns] = path
                frontier.append(slot.turns)
    return []
