"""Finds the stored times of timers that a replay has started, though the machine has changed.

A timer's token is a serial number, so to add or remove an `after` renumbers the others. Recovery
restores timers from a checkpoint, which names them. Only steps that Exeunt 0.1 stored start timers
in a replay. Their records have just tokens and times, but the timers of one step all began at once.
"""

from __future__ import annotations

from collections.abc import Mapping

_SAME = 0.0005  # seconds; far more than the rounding of a time


def match_times(
    stored: Mapping[str, float], lengths: Mapping[str, float], now: float
) -> dict[str, float]:
    """When each of one step's timers is due, by its new token. One that is new has no time.

    Args:
        stored: The times that the step recorded, by the old tokens.
        lengths: The seconds of the timers that it starts now, by the new tokens.
    """

    def begun_at(start: float) -> dict[str, float]:
        left, found = list(stored.values()), {}
        for token, length in lengths.items():
            if same := [due for due in left if abs(due - length - start) < _SAME]:
                left.remove(same[0])
                found[token] = same[0]
        return found

    if stored.keys() == lengths.keys():
        starts = [stored[token] - lengths[token] for token in stored]
        if not starts or max(starts) - min(starts) < _SAME:
            return dict(stored)
    # Of the starts that explain the most timers, the latest, so that none fires early.
    starts = sorted({due - length for due in stored.values() for length in lengths.values()})
    found = max((begun_at(one) for one in reversed(starts) if one <= now), key=len, default={})
    old = [due for due in stored.values() if due not in found.values()]
    new = [token for token in lengths if token not in found]
    if len(old) == len(new) == 1:  # an edit, which keeps its time
        found[new[0]] = old[0]
    return found
