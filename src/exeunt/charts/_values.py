"""Copies of a context: for a step to work on, and for a snapshot."""

from __future__ import annotations

from collections import deque
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

_ATOMS = frozenset({NoneType, bool, int, float, str, bytes})
all_atoms = _ATOMS.issuperset


def detach(value: Any) -> Any:
    """A copy that shares no container or dataclass with `value`. Other objects are shared."""
    kind: Any = type(value)
    if kind is dict:
        if all_atoms(map(type, value.values())):
            return value.copy()
        return {key: detach(item) for key, item in value.items()}
    if kind in _ATOMS:
        return value
    if kind is list or kind is tuple:
        return kind(value if all_atoms(map(type, value)) else map(detach, value))
    if _is_record(value):
        twin = copy(value)
        for name in _names(kind):
            object.__setattr__(twin, name, detach(getattr(value, name)))
        return twin
    return deepcopy(value) if isinstance(value, (dict, list, set, deque, bytearray)) else value


def flatten(value: Any, *, typed: bool = False) -> Any:
    """A copy in which dataclasses are dicts. Within one, `rebuild` can restore more than JSON's."""
    if _is_record(value):
        kind: Any = type(value)
        return {name: flatten(getattr(value, name), typed=True) for name in _names(kind)}
    if not typed:
        return detach(value)
    if isinstance(value, dict):
        return {key: flatten(item, typed=True) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [flatten(item, typed=True) for item in value]
    return value.value if isinstance(value, Enum) else detach(value)


def flatten_context(context: Any) -> Any:
    """`flatten`, but only what `rebuild` can bring back."""
    flat = flatten(context)
    if _is_record(context):
        try:
            whole = _same(rebuild(type(context), flat), context)
        except Exception as error:
            raise TypeError(f"{type(context).__name__} cannot be restored: {error!r}") from error
        if not whole:
            raise TypeError(
                f"{type(context).__name__} would not be restored as it is. Give its fields exact "
                "type hints, with no union but one with None."
            )
    return flat


def _same(a: Any, b: Any) -> bool:
    kind: Any = a.__class__
    if type(a) is not type(b):
        return False
    if _is_record(a):
        return all(_same(getattr(a, name), getattr(b, name)) for name in _names(kind))
    if kind is dict:
        return bool(a.keys() == b.keys()) and all(_same(a[key], b[key]) for key in a)
    if kind is list or kind is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or bool(a == b)


def rebuild(hint: Any, value: Any) -> Any:
    """Undo `flatten`, by the type hints."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        options = [option for option in arguments if option is not NoneType]
        return rebuild(options[0], value) if len(options) == 1 and value is not None else value
    if isinstance(origin, type) and is_dataclass(origin) and isinstance(value, dict):
        return _rebuild_record(origin, value)
    if isinstance(origin, type) and issubclass(origin, Enum):
        return origin(value)
    if isinstance(value, dict) and len(arguments) == 2:
        return {key: rebuild(arguments[1], item) for key, item in value.items()}
    if isinstance(value, list) and origin is tuple and arguments[-1:] not in ((), (...,)):
        return tuple(rebuild(*pair) for pair in zip(arguments, value, strict=True))
    if isinstance(value, list):
        items = [rebuild(arguments[0] if arguments else Any, item) for item in value]
        return tuple(items) if origin is tuple else items
    return detach(value)


def _rebuild_record(cls: Any, value: dict[str, Any]) -> Any:
    derived = {field.name for field in fields(cls) if not field.init}
    parts = {name: rebuild(_hints(cls).get(name), item) for name, item in value.items()}
    record = cls(**{name: part for name, part in parts.items() if name not in derived})
    for name, part in parts.items():  # again, since `__post_init__` has had its effect already
        object.__setattr__(record, name, part)
    return record


def _is_record(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


@cache
def _names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(cls))


@cache
def _hints(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls)
