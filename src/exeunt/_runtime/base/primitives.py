"""The interpreter's services that the kernel needs on every turn.

The compiled kernel does not call these. `kernel.pxd` gives it the C API's form of each.
"""

from __future__ import annotations

from collections.abc import Coroutine
from contextvars import Context, ContextVar
from sys import _getframe
from sys import exception as handled_exception
from threading import get_ident as thread_id
from time import perf_counter as clock
from typing import Any

__all__ = [
    "allocate",
    "clock",
    "handled_exception",
    "run_in",
    "send_none",
    "stack_is_deeper",
    "thread_id",
    "value_of",
]

allocate = object.__new__  # an instance, without a call of its __init__
run_in = Context.run
value_of = ContextVar.get


def send_none(coroutine: Coroutine[Any, Any, Any], returned: list[Any]) -> Any:
    """Step `coroutine`, and return what it yields. If it ends, append its result to `returned`."""
    try:
        return coroutine.send(None)
    except StopIteration as stop:
        returned.append(stop.value)
        return None


def stack_is_deeper(frames: int) -> bool:
    try:
        _getframe(frames)
    except ValueError:
        return False
    return True
