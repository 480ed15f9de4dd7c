"""Whether the run that an earlier swarm began for a task can still be acting."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from exeunt import Context, _marks
from exeunt.swarm._table import TaskEntry

_THIS_PROCESS = os.urandom(8).hex()  # a restarted container can have the same pid
_KILL_TIMEOUT = 2.0  # seconds for killed processes to go


def this_process() -> list[Any]:
    """This process's identity, as `TaskEntry.stuck_in` stores it."""
    return [socket.gethostname(), os.getpid(), _THIS_PROCESS]


async def end_survivors(ctx: Context[Any], orphans: Iterable[TaskEntry]) -> set[TaskEntry]:
    """Kill the processes that the orphans' dead swarms left on this machine.

    Returns the orphans that may still be running.
    """
    orphans, surviving_marks = list(orphans), set()
    for mark in {entry.mark for entry in orphans if entry.mark}:
        if _marks.is_alive(mark) is False:
            survivors = await ctx.run_in_thread(_marks.end_marked, mark, _KILL_TIMEOUT)
            if survivors:
                surviving_marks.add(mark)
    return {entry for entry in orphans if entry.mark in surviving_marks or _is_stuck(entry)}


def _is_stuck(entry: TaskEntry) -> bool:
    """Whether the task has a stuck thread in a process that may still be alive."""
    if entry.stuck_in is None:
        return False
    computer, pid, process = entry.stuck_in
    if computer == socket.gethostname() and pid == os.getpid():
        return bool(process == _THIS_PROCESS)
    if computer == socket.gethostname() and os.name == "posix":
        with suppress(PermissionError):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return False
    return True
