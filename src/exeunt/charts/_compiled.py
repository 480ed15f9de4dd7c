"""The part of a `Machine` that the engine reads."""

from __future__ import annotations

from typing import Any

from exeunt.charts._plans import Planner
from exeunt.charts._tree import Call, Tree


class CompiledMachine:
    """A parsed config with its callbacks bound. `Machine` is the only subclass.

    `Machine` sets each field before anyone else sees the object, and never again. Copies of a
    machine share the tree and the planner, whose caches fill on whichever thread takes a step.
    """

    _tree: Tree
    _planner: Planner
    _context: Any  # the initial context; a step works on a copy
    _middleware: list[Call]  # outermost first
