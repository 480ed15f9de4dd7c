"""Users' values and stacks, made safe to print."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import CoroutineType, FrameType, GeneratorType

from exeunt._text import one_line

_LONGEST = 300


def show(value: object) -> str:
    """`repr(value)` on one line of bounded length, whatever its `__repr__` does."""
    try:
        text = repr(value)
    except Exception:
        text = f"<unprintable {type(value).__name__}>"
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}..."
    return one_line(text)


def seconds(value: float) -> str:
    return f"{round(value, 3):g} s"


def coroutine_frames(coroutine: object) -> Iterator[FrameType]:
    """Where a suspended coroutine is waiting, outermost frame first. Compiled ones have none."""
    while coroutine is not None:
        frame = getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None)
        if frame is not None and isinstance(coroutine, (CoroutineType, GeneratorType)):
            yield frame
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)


def coroutine_stack(coroutine: object) -> str:
    frames = ((frame, frame.f_lineno) for frame in coroutine_frames(coroutine))
    return "".join(traceback.StackSummary.extract(frames).format())


def thread_stack(ident: int | None) -> str:
    frame = sys._current_frames().get(ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""
