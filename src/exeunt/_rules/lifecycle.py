"""One actor's life: its phases (X1), what ends it (X2), and which cause prevails (X3).

    STARTING → RUNNING → EXITING → STOPPING ─┬→ RELEASING → PUBLISHED → SETTLED
        └──────────────────↑  └──────────────┘
                                        death point

A `Life` is immutable. Each transition returns the next one, or the very same object if the event
changes nothing. From the death point on, only the phase changes.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from exeunt._rules.reasons import KILLED, NO_PROC, NORMAL, ExitReason, Panic


class Phase(IntEnum):
    STARTING = 0
    RUNNING = 1
    EXITING = 2
    STOPPING = 3
    RELEASING = 4
    PUBLISHED = 5
    SETTLED = 6


class Force(IntEnum):
    """How hard the actor is being ended. Any force cancels its code and skips `on_stop`."""

    NONE = 0
    INTERRUPT = 1
    KILL = 2


STARTING, RUNNING, EXITING, STOPPING, RELEASING, PUBLISHED, SETTLED = _PHASES = tuple(Phase)
_NO_FORCE, _INTERRUPT, _KILL = Force

DEFAULT_GRACE = 5.0


@dataclass(slots=True, unsafe_hash=True)
class Life:
    """Never changed once made. It is not declared frozen, which would triple the cost of one."""

    phase: Phase
    reason: ExitReason | None = None
    force: Force = _NO_FORCE


NEW = Life(STARTING)
SERVING = Life(RUNNING)
_NORMAL_EXIT = [Life(phase, NORMAL) for phase in Phase]  # the commonest, made once


def start(life: Life) -> Life:
    """`on_start` has returned."""
    return SERVING if life.phase is STARTING else life


def holds_signals(life: Life) -> bool:
    """Whether a signal or a stop must wait for the start to be over (S4). A kill never does."""
    return life.phase is STARTING


def stop(life: Life, reason: ExitReason) -> Life:
    """A stop was requested, or a drain was reached. A second one changes nothing."""
    if life.phase is not RUNNING:
        return life
    return _NORMAL_EXIT[EXITING] if reason is NORMAL else Life(EXITING, reason)


def interrupt(life: Life, reason: ExitReason) -> Life:
    """An untrapped signal arrived, or the start or the runtime failed. The first one counts."""
    return _forced(life, reason, _INTERRUPT)


def kill(life: Life) -> Life:
    """A kill replaces any reason, and nothing replaces it."""
    return _forced(life, KILLED, _KILL)


def panic(life: Life, reason: Panic) -> Life:
    """The actor's code raised. Where this changes nothing, the error is a cleanup failure."""
    if life.phase is STARTING:
        return interrupt(life, reason)
    if life.phase > STOPPING or life.force or isinstance(life.reason, Panic):
        return life
    return Life(max(life.phase, EXITING), reason)


def advance(life: Life) -> Life:
    """The work of an ending actor's present phase is over."""
    if life.reason is NORMAL and not life.force:
        return _NORMAL_EXIT[life.phase + 1]
    skips_on_stop = life.phase is EXITING and life.force
    return Life(RELEASING if skips_on_stop else _PHASES[life.phase + 1], life.reason, life.force)


def refuse(life: Life) -> Life:
    """The spawn has failed before any of the actor's code ran, so there is nothing to publish."""
    return Life(PUBLISHED, NO_PROC) if life.phase is STARTING else life


def follow_exiting(life: Life) -> Life:
    """For a proxy: the real actor has begun to exit, or been told to. Its reason comes later."""
    return Life(EXITING) if life.phase is RUNNING else life


def follow_death(life: Life, reason: ExitReason) -> Life:
    """For a proxy: the real actor has ended, or is lost. The death point is next."""
    return Life(STOPPING, reason) if life.phase <= STOPPING else life


def grace(shutdown_timeout: float | None) -> float:
    """How long cancelled code, or one release, may take before the actor is stuck (X4)."""
    return shutdown_timeout or DEFAULT_GRACE


def orphan_timeout(shutdown_timeout: float | None) -> float | None:
    """How long a child may outlive its parent before it is killed."""
    return None if shutdown_timeout is None else max(shutdown_timeout, DEFAULT_GRACE)


def _forced(life: Life, reason: ExitReason, force: Force) -> Life:
    if life.phase > STOPPING or life.force >= force:
        return life
    return Life(max(life.phase, EXITING), reason, force)
