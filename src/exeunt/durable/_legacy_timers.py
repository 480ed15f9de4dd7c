"""Matches the timers that Exeunt 0.1 stored to those that a replay starts.

Its records have only tokens and due times. A token is a serial number, which may go to another
timer once the machine is edited. But all the timers of one step began at the same moment. So this
tries each possible start time, and pairs a timer with a stored time if the start plus its length
gives that time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from exeunt.charts import Delay

_SAME = 0.0005  # seconds; far more than the rounding of a time


def match_times(
    stored: Mapping[str, float], timers: Sequence[Delay], now: float
) -> dict[str, tuple[str, float]]:
    """The stored token and the time of each of one step's timers. One that is new has none.

    Args:
        stored: The times that the step recorded, by the old tokens, in the order of starting.
        timers: Those that it starts now.
    """
    if not stored:
        return {}
    lengths = {timer.token: timer.milliseconds / 1000 for timer in timers}
    named = [timer.token for timer in timers if not timer.event.split(".")[2].isdigit()]
    in_order = dict(zip(lengths, stored, strict=True)) if len(lengths) == len(stored) else {}
    starts = [stored[old] - lengths[new] for new, old in in_order.items()]
    if starts and max(starts) - min(starts) < _SAME:
        return {new: (old, stored[old]) for new, old in in_order.items()}

    latest = min(now, *stored.values()) + _SAME
    pairs = _best_pairing(stored, lengths, latest)
    agreeing = [sum(abs(one - other) < _SAME for other in starts) for one in starts]
    if in_order and len(pairs) <= max(agreeing):
        return {new: (old, stored[old]) for new, old in in_order.items()}

    gone = [old for old in stored if old not in pairs.values()]
    left = [new for new in lengths if new not in pairs]
    if len(gone) == len(left) == 1:  # an edit, which keeps its time
        pairs[left[0]] = gone[0]
    elif gone:  # a name may now give another length, so it is not taken for a new timer
        pairs |= {new: max(gone, key=stored.__getitem__) for new in left if new in named}
    found = {new: (old, stored[old]) for new, old in pairs.items()}
    if in_order:  # names that were moved look like one that was edited, so the later time holds
        for new in named:
            old = in_order[new]
            found[new] = old, max(stored[old], stored[pairs.get(new, old)])
    return found


def _best_pairing(
    stored: Mapping[str, float], lengths: Mapping[str, float], latest: float
) -> dict[str, str]:
    """Pair new tokens with stored ones, by the start time that pairs the most.

    Of equally good start times it takes the latest, so that no timer fires early.
    """

    def begun_at(start: float) -> dict[str, str]:
        left, pairs = dict(stored), {}
        for new, length in lengths.items():
            if same := [old for old, due in left.items() if abs(due - length - start) < _SAME]:
                del left[same[0]]
                pairs[new] = same[0]
        return pairs

    starts = sorted({due - length for due in stored.values() for length in lengths.values()})
    return max((begun_at(one) for one in reversed(starts) if one <= latest), key=len, default={})
