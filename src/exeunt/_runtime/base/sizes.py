"""Estimates how much memory a value holds, in bounded time."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Collection
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_MOST_OBJECTS = 300  # that are looked at, nearest first
_MOST_PARTS = 100  # of one container. They stand for the rest
_NEGLIGIBLE = frozenset({type(None), bool, int, float, type, FunctionType, ModuleType})
_CONTAINERS = (list, tuple, set, frozenset, deque)


def size_of(value: object) -> int:
    """Bytes, roughly."""
    total, seen = 0.0, set()
    found: list[tuple[Any, float]] = [(value, 1)]  # each with how many it stands for
    for part, weight in islice(found, _MOST_OBJECTS):
        kind = type(part)
        if kind is str or kind is bytes:
            total += weight * len(part)
        elif kind not in _NEGLIGIBLE and id(part) not in seen:
            seen.add(id(part))
            try:
                is_array = kind is not dict and hasattr(kind, "nbytes")  # which may be a view
                total += weight * (int(part.nbytes) if is_array else sys.getsizeof(part))
                if not is_array and len(found) < _MOST_OBJECTS and (parts := _parts_of(part)):
                    weight *= max(1, len(parts) / _MOST_PARTS)
                    found += [(one, weight) for one in islice(parts, _MOST_PARTS)]
            except Exception:  # its own code has raised, or another thread is changing it
                continue
    return int(total)


def _parts_of(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    if type(value).__module__.startswith("exeunt._runtime"):  # a ref leads to the whole system
        return ()
    return [part for part in gc.get_referents(value) if not isinstance(part, type)]
