"""Users' values and stacks, made safe to print."""

from __future__ import annotations

import gc
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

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
    awaited: object
    while coroutine is not None:
        if type(coroutine).__name__.startswith("async_generator_"):  # one step of such a generator
            coroutine = next(filter(inspect.isasyncgen, gc.get_referents(coroutine)), None)
        if isinstance(coroutine, AsyncGeneratorType):
            frame, awaited = coroutine.ag_frame, coroutine.ag_await
        elif isinstance(coroutine, CoroutineType):
            frame, awaited = coroutine.cr_frame, coroutine.cr_await
        elif isinstance(coroutine, GeneratorType):
            frame, awaited = coroutine.gi_frame, coroutine.gi_yieldfrom
        else:
            frame = None
            awaited = getattr(coroutine, "cr_await", None) or getattr(
                coroutine, "gi_yieldfrom", None
            )
        if frame is not None:
            yield frame
        coroutine = awaited


def coroutine_stack(coroutine: object) -> str:
    frames = ((frame, frame.f_lineno) for frame in coroutine_frames(coroutine))
    return "".join(traceback.StackSummary.extract(frames).format())


def thread_stack(ident: int | None) -> str:
    frame = sys._current_frames().get(ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""
