"""Reads stack frames, to find the user's line that is running and the replies that it awaits."""

from __future__ import annotations

import asyncio
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from itertools import dropwhile, islice
from types import FrameType
from typing import Any

from exeunt._runtime.base.text import coroutine_frames
from exeunt._runtime.messaging.reply import Reply

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WAITS = (Reply._wait.__code__, Reply._block.__code__)
_MOST_SHOWN = _DEEPEST = 5


def thread_frames(thread: int) -> Iterator[FrameType]:
    """A thread's current frames, innermost first."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack_of(frames: list[FrameType]) -> str:
    """Format frames from the actor's own code inward, with paths short enough for a pane."""
    lines = []
    for frame in dropwhile(lambda frame: not _is_own(frame), frames):
        code, number = frame.f_code, frame.f_lineno
        if not str(frame.f_globals.get("__name__")).startswith("exeunt."):
            path = os.sep.join(code.co_filename.split(os.sep)[-2:])
            source = linecache.getline(code.co_filename, number).strip()
            lines.append(f"{path}:{number} in {code.co_name}\n    {source}")
    return "\n".join(lines)


def _is_own(frame: FrameType) -> bool:
    """Whether the frame is the user's code: neither Exeunt's nor the standard library's."""
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if path == "<string>" and module == "__main__":  # a worker's boot, or `python -c`
        return frame.f_code.co_name != "<module>"
    standard = path.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in path
    return not (standard or module.startswith("exeunt."))


def own_line(frames: list[FrameType]) -> str | None:
    own = (f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames if _is_own(frame))
    return next(own, None)


def awaited(frames: list[FrameType], future: object = None) -> str | None:
    """The replies that code with this stack, which is suspended on `future`, is waiting for."""
    return ", ".join(islice(_subjects(frames, future, _DEEPEST), _MOST_SHOWN)) or None


def waiter_of(task: object) -> object:
    return getattr(task, "_fut_waiter", None)


def _subjects(frames: list[FrameType], future: object, depth: int) -> Iterator[str]:
    """Describe each reply that is awaited, also through `gather`, `wait_for` and task groups.

    A cycle through those raises no `Deadlock`, so this is how it can be seen.
    """
    behind: list[Any] = [future, *getattr(future, "_children", ())]
    for frame in frames:
        if frame.f_code in _WAITS:
            yield frame.f_locals["self"]._subject()
        elif str(frame.f_globals.get("__name__")).startswith("asyncio."):
            names = frame.f_locals
            behind += [names.get("fut"), *list(names.get("fs", ()))]
            behind += list(getattr(names.get("self"), "_tasks", ()))
    for other in dict.fromkeys(behind) if depth else ():
        if isinstance(other, asyncio.Task) and not other.done():
            if isinstance(work := other.get_coro(), Reply):
                yield work._subject()
            else:
                yield from _subjects(list(coroutine_frames(work)), waiter_of(other), depth - 1)
