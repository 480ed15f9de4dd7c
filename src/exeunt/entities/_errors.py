"""Declared errors as JSON. One is rebuilt only from classes that its handler has declared."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID

from exeunt.entities._codec import Codec, hints_of

_USUAL = (Decimal, datetime, date, time, timedelta, UUID, bytes, tuple, set, frozenset)
_OF_OS_ERROR = ("errno", "strerror", "filename", "filename2")


def encode_error(error: Exception) -> str:
    """Its classes' names, its text, and if they all can be stored, its arguments and attributes."""
    kind = type(error)
    names = [_name(base) for base in kind.__mro__]
    stored: dict[str, Any] = {"types": names, "text": str(error)}
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {n: v for n in _OF_OS_ERROR if (v := getattr(error, n)) is not None}
    with suppress(TypeError):
        stored["parts"] = (
            [_encode(kind, one) for one in error.args],
            {name: _encode(kind, one) for name, one in attributes.items()},
        )
    return json.dumps(stored)


def decode_error(data: str, declared: tuple[type[Exception], ...]) -> Exception:
    """The error itself, or else its nearest base that can be made, with its text."""
    stored = json.loads(data)
    known = {_name(kind): kind for base in declared for kind in _family(base)}
    for name in stored["types"]:
        if (kind := known.get(name)) is None:
            continue
        with suppress(TypeError, KeyError):
            if name == stored["types"][0] and "parts" in stored:
                return _rebuild(kind, *stored["parts"])
            if kind.__init__ is not Exception.__init__ and kind.__module__ != "builtins":
                continue  # its attributes would be missing
            return kind(stored["text"])
    for name in stored["types"]:
        if (kind := known.get(name)) in declared:
            error = Exception.__new__(kind)
            error.args = (stored["text"],)
            return error
    return RuntimeError(f"{stored['types'][0]}, which this process does not know: {stored['text']}")


def _rebuild(kind: Any, args: list[Any], attributes: dict[str, Any]) -> Exception:
    """Without calling its own `__init__`, whose parameters need not be its `args`."""
    values = [_codecs(kind)[hint].decode(data) for hint, data in args]
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: Exception = builtin.__new__(kind, *values)
    builtin.__init__(error, *values)
    error.args = tuple(values)
    for name, (hint, data) in attributes.items():
        if not name.startswith("__") or name == "__notes__":
            object.__setattr__(error, name, _codecs(kind)[hint].decode(data))
    return error


def _encode(kind: Any, value: Any) -> tuple[str, str]:
    """The first of the class's types as which the value comes back whole, and its JSON."""
    for hint, codec in _codecs(kind).items():
        with suppress(TypeError):
            data, copy = codec.encode(value)
            if type(copy) is type(value):
                return hint, data
    raise TypeError


@cache
def _codecs(kind: type[Exception]) -> dict[str, Codec]:
    """For plain JSON, the types that the class has annotated, and the usual others."""
    hints: dict[str, Any] = {"": Any}
    for owner in (kind, kind.__init__):
        with suppress(TypeError):
            hints |= {f".{name}": hint for name, hint in hints_of(owner).items()}
    codecs = {}
    for name, hint in (hints | {one.__name__: one for one in _USUAL}).items():
        with suppress(TypeError):
            codecs[name] = Codec(hint, f"A part of {kind.__name__}")
    return codecs


def _family(base: type[Exception]) -> Iterator[type[Exception]]:
    yield base
    for kind in base.__subclasses__():
        yield from _family(kind)


def _name(kind: type) -> str:
    """With no module, which is `__main__` in one process and not in the next."""
    return kind.__qualname__ if kind.__module__ != "builtins" else f"builtins.{kind.__name__}"
