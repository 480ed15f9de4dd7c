"""Cancels code that does not await, by raising an exception in the middle of it.

That can leave a library's state half changed, so a worker does it only when the process is about to
end anyway. It is never done in the runtime's own code, which must still run the releases.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from exeunt._runtime.base.causes import Cause

Function = TypeVar("Function", bound=Callable[..., Any])

_RUNTIME = ("exeunt._runtime.", "exeunt._placement.", "exeunt._rules.", "exeunt._supervision.")
# What the runtime itself calls into. The compiled kernel does that without a frame of its own.
_PLUMBING = ("asyncio", "selectors", "_weakrefset", "abc")

_callers: set[CodeType] = set()
_waits: set[CodeType] = set()


class Interrupted(CancelledError):
    """A kill, raised in code that blocks. The news of that kill may not have been read yet."""

    why: Cause | None = None


def calls_actor_code(function: Function) -> Function:
    """Declare that `function` is ready for any exception from the code that it calls."""
    _callers.add(function.__code__)
    return function


def waits_for_actor_code(function: Function) -> Function:
    """Declare that `function` blocks on its caller's behalf, and may be interrupted as it does."""
    _waits.add(function.__code__)
    return function


def is_safe_at(frame: FrameType | None) -> bool:
    """Whether a thread is in an actor's own code, given its innermost frame.

    The nearest frame of the runtime's, further out, must be one that is ready for an exception.
    """
    if frame is not None and frame.f_code in _waits:
        while frame is not None and _module(frame).startswith(_RUNTIME):
            frame = frame.f_back
    if frame is None or _is_plumbing(frame):
        return False
    innermost = frame
    while frame is not None:
        if _module(frame).startswith(_RUNTIME):
            return frame is not innermost and frame.f_code in _callers
        frame = frame.f_back
    return False


def _is_plumbing(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in _PLUMBING


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
