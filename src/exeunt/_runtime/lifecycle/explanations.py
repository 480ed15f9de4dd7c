"""Why each actor ended, as a chain that leads back to the root (O2), and the logging of it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from exeunt._rules.reasons import Panic, gave_up
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.text import show
from exeunt._runtime.kernel import CURRENT
from exeunt._text import printable

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

_NESTED_LOOP = (
    "asyncio.run() cannot be called",
    "Runner.run() cannot be called",
    "Cannot run the event loop while",
    "This event loop is already running",
    "this event loop is already running",
    "Already running asyncio",
)


def caller() -> str:
    """The label of the actor whose code is running."""
    cell = CURRENT.get()
    return "outside" if cell is None else str(cell)


def cause_chain(cell: Cell) -> Cause | None:
    """The cell's own cause, told with its label in front, for others to refer to."""
    cause = cell.cause
    return cause and Cause("{} " + cause.text, str(cell), *cause.values, earlier=cause.earlier)


def explain(cell: Cell) -> str:
    if not cell.dead:
        doing = f"{cell} {cell.activity()}"
        return f"{doing}, on its way out: {cause_chain(cell)}" if cell.cause else doing
    text = str(cause_chain(cell))
    if cell.cleanup_failure:
        text += f"; its cleanup failed with {show(cell.cleanup_failure.error)}"
    if cell.stuck:
        text += "; it is stuck"
    return text


def log_exit(cell: Cell) -> None:
    """Log an abnormal exit. A traceback is logged by the actor that raised it, and by no other."""
    reason = cell.life.reason
    assert reason is not None
    if not (reason.is_abnormal or gave_up(reason) or cell.start or cell.raised):
        return
    if log.isEnabledFor(logging.ERROR):
        trace = f"\n{printable(cell.raised.traceback)}" if cell.raised else ""
        extra = {"exeunt_ref": cell.ref}
        log.error("%s%s%s", str(cause_chain(cell)), trace, _remedy(cell.raised), extra=extra)


def _remedy(panic: Panic | None) -> str:
    if panic and panic.type_name == "RuntimeError" and panic.message.startswith(_NESTED_LOOP):
        return (
            "\nAn actor runs on an event loop wherever it is placed. Await the coroutine, or "
            "give the code that runs its own loop to ctx.run_in_thread()."
        )
    return ""


def record_cleanup_failure(cell: Cell, panic: Panic, where: str) -> None:
    """Keep the first such failure, and log them all."""
    cell.cleanup_failure = cell.cleanup_failure or panic
    log.error("%s failed to clean up, in %s:\n%s", str(cell), where, printable(panic.traceback))
