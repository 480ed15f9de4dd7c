"""Which actor the running code belongs to."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.cell import Cell

# Set once in each actor's own context, from which its jobs and threads inherit it.
CURRENT: ContextVar[Cell | None] = ContextVar("exeunt.current", default=None)


def caller() -> str:
    """Who is acting, for an explanation."""
    cell = CURRENT.get()
    return "outside" if cell is None else str(cell)
