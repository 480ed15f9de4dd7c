"""Tells whether a suspended frame is cleaning up: in a `finally`, or leaving an `async with`.

The compiler emits such code twice, for the normal way out and for an exception. So an `await` is
cleanup if it has a twin at the same place in the source, and only an exception leads to one.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType, FrameType

_NEVER_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS", "JUMP_")


def is_cleaning_up(frame: FrameType) -> bool:
    return any(frame.f_lasti in step for step in _cleanup_steps(frame.f_code))


@lru_cache(maxsize=256)
def _cleanup_steps(code: CodeType) -> list[range]:
    """The offsets at which a frame stands while it is suspended in such an `await`."""
    steps = list(dis.get_instructions(code))
    normal = _reached_without_exceptions(steps)
    awaits = [step for step in steps if step.opname == "SEND"]
    usual = {step.positions for step in awaits if step.offset in normal}
    twins = usual & {step.positions for step in awaits if step.offset not in normal}
    return [range(step.offset, step.argval) for step in awaits if step.positions in twins]


def _reached_without_exceptions(steps: list[dis.Instruction]) -> set[int]:
    index = {step.offset: number for number, step in enumerate(steps)}
    reached = set()
    # An `async for` ends by an exception, but that is its normal way out.
    unvisited = [
        0,
        *(number for number, step in enumerate(steps) if step.opname == "END_ASYNC_FOR"),
    ]
    while unvisited:
        number = unvisited.pop()
        if number < len(steps) and (step := steps[number]).offset not in reached:
            reached.add(step.offset)
            if step.opcode in dis.hasjrel:
                unvisited.append(index[step.argval])
            if "_IF_" in step.opname or not step.opname.startswith(_NEVER_FALL_THROUGH):
                unvisited.append(number + 1)
    return reached
