"""A supervisor's decisions (V1, V4): whether to restart, whom, how often and how soon."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from itertools import dropwhile
from typing import Literal, TypeVar

from exeunt._rules.checks import check_seconds
from exeunt._rules.reasons import ExitReason

Restart = Literal["permanent", "transient", "temporary"]
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown = Literal["never", "any_significant", "all_significant"]

Child = TypeVar("Child")


def should_restart(restart: Restart, reason: ExitReason, *, cleanup_failed: bool) -> bool:
    if restart == "transient":
        return reason.is_abnormal or cleanup_failed
    return restart == "permanent"


def restart_group(strategy: Strategy, children: Collection[Child], failed: Child) -> list[Child]:
    """The children that are restarted with `failed`, in starting order. They stop in reverse."""
    if strategy == "one_for_one":
        return [failed]
    if strategy == "one_for_all":
        return list(children)
    return list(dropwhile(lambda child: child is not failed, children))


def should_shut_down(auto_shutdown: AutoShutdown, significant: bool, others_left: bool) -> bool:
    """A child has ended for good. `others_left` is whether a significant one is still active."""
    if auto_shutdown == "never" or not significant:
        return False
    return auto_shutdown == "any_significant" or not others_left


class Intensity:
    """Allows `max_restarts` restarts within any `period` seconds."""

    __slots__ = ("_times", "max_restarts", "period")

    def __init__(self, max_restarts: int | None, period: float) -> None:
        self.max_restarts = max_restarts
        self.period = period
        self._times: deque[float] = deque()

    def allows(self, now: float) -> bool:
        """Count one more restart, and say whether it is within the limit."""
        if self.max_restarts is None:
            return True
        self._times.append(now)
        while self._times[0] < now - self.period:
            self._times.popleft()
        return len(self._times) <= self.max_restarts


@dataclass(frozen=True, slots=True)
class Backoff:
    """Waits `initial` seconds before a restart, and twice as long each time, up to `maximum`.

    `jitter`, from 0 to 1, is the largest share of a wait that is cut off at random. A child that
    has run for `reset_after` seconds begins again at `initial`.
    """

    initial: float
    maximum: float
    _: KW_ONLY
    jitter: float = 0.0
    reset_after: float = 60.0

    def __post_init__(self) -> None:
        check_seconds("initial", self.initial, zero=False)
        check_seconds("maximum", self.maximum, zero=False)
        check_seconds("reset_after", self.reset_after)
        if self.maximum < self.initial:
            raise ValueError(f"maximum={self.maximum} is too small. Give {self.initial} or more.")
        if not (isinstance(self.jitter, (int, float)) and 0 <= self.jitter <= 1):
            raise ValueError(f"jitter={self.jitter!r} is not a share. Give a number from 0 to 1.")


def next_backoff(backoff: Backoff, last: float, ran_for: float | None) -> float:
    """The wait that follows one of `last` seconds. `ran_for` is `None` after a failed start."""
    if not last or (ran_for is not None and ran_for >= backoff.reset_after):
        return backoff.initial
    return min(last * 2, backoff.maximum)
