"""What an exit signal or a link's notice does to the actor that receives it (S1 to S3)."""

from __future__ import annotations

from enum import Enum, auto
from typing import Literal

from exeunt._rules.reasons import ExitReason, Kill, Normal, Shutdown, gave_up

TrapExit = bool | Literal["orderly"]


class Sender(Enum):
    PARENT = auto()
    CHILD = auto()
    OTHER = auto()


class Effect(Enum):
    IGNORE = auto()
    LOG = auto()
    QUEUE = auto()  # as an Exit, for on_exit_signal
    DRAIN = auto()
    INTERRUPT = auto()
    KILL = auto()


def is_kill(reason: ExitReason, *, notice: bool) -> bool:
    """Only a direct `Kill()` is untrappable. As a dead actor's reason it is like any other."""
    return not notice and isinstance(reason, Kill)


def effect(
    trap: TrapExit, reason: ExitReason, sender: Sender, *, notice: bool, exiting: bool
) -> Effect:
    """Decide on a signal. A `notice` reports its sender's death; any other was sent on purpose."""
    if is_kill(reason, notice=notice):
        return Effect.KILL
    if trap is False:
        return Effect.IGNORE if isinstance(reason, Normal) else Effect.INTERRUPT
    if sender is Sender.PARENT:
        return Effect.DRAIN
    if trap is True:
        return Effect.QUEUE
    if isinstance(reason, Normal):
        return Effect.IGNORE
    if isinstance(reason, Shutdown):
        child_left = notice and sender is Sender.CHILD and not gave_up(reason)
        return Effect.IGNORE if child_left else Effect.DRAIN
    return Effect.LOG if exiting else Effect.INTERRUPT


def hears_of_failed_start(trap: TrapExit) -> bool:
    """Whether a parent gets a link's notice of its child's failed start (S2)."""
    return trap is False
