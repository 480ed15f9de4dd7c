"""Estimates how much memory a value holds, in bounded time."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Collection
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_SAMPLES = (32, 16, 4)  # how many parts are looked at, at each depth
_NEGLIGIBLE = frozenset({type(None), bool, int, float, type, FunctionType, ModuleType})
_CONTAINERS = (list, tuple, set, frozenset, deque)


def size_of(value: Any, depth: int = 0) -> int:
    """Bytes, roughly. The first few parts of a container stand for the rest."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if kind in _NEGLIGIBLE:
        return 0
    try:
        if kind is not dict and hasattr(kind, "nbytes"):  # arrays, which may be views
            return int(value.nbytes)
        size = sys.getsizeof(value)
        if depth < len(_SAMPLES) and (parts := _parts_of(value)):
            sample = [size_of(part, depth + 1) for part in islice(parts, _SAMPLES[depth])]
            size += sum(sample) * len(parts) // len(sample)
    except Exception:  # its own code has raised, or another thread is changing it
        return 0
    return size


def _parts_of(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    return [part for part in gc.get_referents(value) if not isinstance(part, type)]
