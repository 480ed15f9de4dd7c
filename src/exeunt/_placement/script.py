"""Pickles the code of a script or a notebook by value, since a worker cannot import it.

cloudpickle does the work, and this module corrects it. On its own it gives each message a separate
copy of the script's globals, drops `__slots__` and the attributes of an enum's members, and fails
on a few things that scripts commonly hold.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import hashlib
import marshal
import os
import pickle
import sys
import threading
import typing
from collections.abc import Callable
from enum import Enum
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

_COPY = "__exeunt_copy__"  # in the globals of a function that has come back to the script itself
_HOOK = "__init_subclass__"
_IMMUTABLE = (type(None), bool, int, float, str, bytes, tuple, frozenset)
_CACHED = type(functools.cache(int))
# A global or a class attribute of these types is made anew, as an import would make it.
_FRESH: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}

# Global, like cloudpickle's table of classes, since they describe the interpreter and not a system.
_SENDER = os.urandom(8)
_complete_classes: WeakSet[type] = WeakSet()
_by_id: WeakValueDictionary[str, type] = WeakValueDictionary()  # by cloudpickle's id for each
_sentinels: dict[tuple[bytes, int], object] = {}
_sentinel_keys: dict[int, tuple[bytes, int]] = {}
_globals: dict[str, Any] | None = None  # in a worker, those that all of the script's code shares
_classes: dict[str, type] = {}  # in a worker, the script's classes that have arrived, by name
_last_sent: dict[tuple[bytes, str], bytes] = {}  # the digest of each global, by sender and name


class Call:
    """Arrives as the result of calling `function`."""

    def __init__(self, function: object, *args: object) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def share_globals() -> None:
    """In a worker: give all of the script's code that arrives one dict of globals."""
    global _globals
    _globals = {} if _globals is None else _globals


def show_as_main() -> None:
    """Let plain `pickle`, and so `multiprocessing`, find the script's classes and functions."""

    def find(name: str) -> Any:
        known = _classes | (_globals or {})
        if name.startswith("__") or name not in known:
            raise AttributeError(f"The script's {name!r} has not been sent to this worker")
        return known[name]

    vars(main := ModuleType("__main__"))["__getattr__"] = find
    sys.modules["__main__"] = main


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    @functools.cached_property
    def digests(self) -> dict[str, bytes]:
        """The digests of the globals in this message, by name, so that each is hashed once."""
        return {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop its file's name, and so tracebacks' lines
            return marshal.loads, (marshal.dumps(value),)
        if kind is _CACHED and not _is_importable(value):
            state = {name: item for name, item in vars(value).items() if name != "cache_parameters"}
            return _cache, (value.__wrapped__, value.cache_parameters()), state
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is typing.NewType and not _is_importable(value):
            return kind, (value.__name__, value.__supertype__), vars(value)
        if kind is WeakKeyDictionary:  # as in a function under `singledispatch`
            return kind, (), None, None, iter(list(value.items()))
        if value is dataclasses.MISSING:
            return getattr, (dataclasses, "MISSING")
        if (kind is object or kind.__module__ == "__main__") and (key := _sentinel_key(value)):
            return _sentinel, (key, kind)
        reduced = super().reducer_override(value)
        if not (isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        if kind is FunctionType:
            return self._reduce_function(value, *reduced)
        return _reduce_class(value, *reduced) if isinstance(value, type) else reduced

    def _reduce_function(self, function: Any, make: Any, args: Any, state: Any, *rest: Any) -> Any:
        theirs = function.__globals__
        if theirs.get("__name__") != "__main__" or _COPY in theirs:
            return make, args, state, *rest
        used, digests = state[1]["__globals__"], self.digests
        for name, value in used.items():
            if name not in digests:
                digests[name] = _digest(value)
            if fresh := _FRESH.get(type(value)):
                used[name] = Call(fresh)
        how = rest[-1], state, _SENDER, {name: digests[name] for name in used}
        args = (args[0], Call(_globals_for, args[1]), *args[2:])
        return make, args, how, None, None, _fill_function


def _is_importable(value: Any) -> bool:
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


# Sentinels: globals that have no state, and are told apart by `is`.


def _sentinel_key(value: Any) -> tuple[bytes, int] | None:
    cls: Any = type(value)
    if cls.__new__ is not object.__new__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return None
    if getattr(value, "__dict__", None) or cls.__reduce__ is not object.__reduce__:
        return None
    make, _, *state = value.__reduce_ex__(5)
    if make is not vars(copyreg)["__newobj__"] or any(part is not None for part in state):
        return None
    if id(value) not in _sentinel_keys:
        main = vars(sys.modules["__main__"]) if _globals is None else _globals
        if any(value is other for other in list(main.values())):
            _sentinels[_sentinel_keys.setdefault(id(value), (_SENDER, id(value)))] = value
    return _sentinel_keys.get(id(value))


def _sentinel(key: tuple[bytes, int], cls: type) -> object:
    value = _sentinels.setdefault(key, object.__new__(cls))
    _sentinel_keys[id(value)] = key
    return value


# Functions and their globals.


class _Digester(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        """Hash code by its identity, since the globals that it uses have their own digests."""
        return id(value) if isinstance(value, (type, FunctionType, ModuleType, _CACHED)) else None


def _digest(value: object) -> bytes:
    """A hash that changes when the value is replaced or mutated."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        _Digester(SimpleNamespace(write=digest.update), 5).dump(value)
    except Exception:  # it holds what only we can pickle, such as a ref, or is a lock
        return b"%d" % id(value)
    return digest.digest()


def _globals_for(basics: dict[str, Any]) -> dict[str, Any]:
    if _globals is None:
        basics[_COPY] = True
        return basics
    for name, value in basics.items():
        _globals.setdefault(name, value)
    return _globals


def _fill_function(function: Any, how: tuple[Any, Any, bytes, dict[str, bytes]]) -> None:
    """Restore a function. A worker keeps its own value of a global until the sender changes it."""
    fill, state, sender, digests = how
    if _globals is not None and function.__globals__ is _globals:
        slots, kept = state[1], {}
        sent = slots["__globals__"]
        for name, digest in digests.items():
            is_kept = name in _globals and _last_sent.get((sender, name), digest) == digest
            if is_kept and type(copy := sent.pop(name)) not in _IMMUTABLE:
                kept[id(copy)] = copy, _globals[name]
            _last_sent[sender, name] = digest

        def own(value: object) -> object:
            """Replace a default argument that was a kept global with the worker's value."""
            return kept[id(value)][1] if id(value) in kept else value

        if slots["__defaults__"]:
            slots["__defaults__"] = tuple(map(own, slots["__defaults__"]))
        if slots["__kwdefaults__"]:
            slots["__kwdefaults__"] = {k: own(v) for k, v in slots["__kwdefaults__"].items()}
    fill(function, state)


# Classes.


def _reduce_class(cls: Any, make: Any, args: Any, state: Any, *rest: Any) -> Any:
    _complete_classes.add(cls)
    _by_id[args[-2]] = cls
    members = {}
    for name, item in state[0].items():
        if fresh := _FRESH.get(type(item)):
            state[0][name] = Call(fresh)
    if issubclass(cls, Enum):
        args = (*args[:3], _enum_body(cls) or args[3], *args[4:])
        members = {name: _own_attributes(member) for name, member in cls.__members__.items()}
        state = ({name: item for name, item in state[0].items() if name not in members}, state[1])
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # a NamedTuple makes its own
        args = (*args[:3], args[3] | {"__slots__": cls.__slots__}, *args[4:])
    named = getattr(sys.modules.get("__main__"), cls.__name__, None) is cls
    how = rest[-1], state, members, named
    return _make_class, (make, args, cls.__mro__[1:]), how, None, None, _fill_class


def _make_class(make: Any, args: Any, ancestors: tuple[type, ...]) -> type:
    """Create a class without the script's `__init_subclass__`, which ran where it was defined."""
    if (known := _by_id.get(args[-2])) is not None:
        return known
    hooked = [cls for cls in ancestors if cls in _complete_classes and _HOOK in vars(cls)]
    hooks = {cls: vars(cls)[_HOOK] for cls in hooked}
    try:
        for cls in hooks:
            type.__delattr__(cls, _HOOK)
        return _by_id.setdefault(args[-2], make(*args))
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, _HOOK, hook)


def _enum_body(cls: Any) -> dict[str, Any] | None:
    """Makes the same members and aliases, without the class's own `__new__` or `__init__`."""
    data_type = cls._member_type_
    if not cls.__members__:
        return None
    body: dict[str, Any] = {"__new__": _new_member, "__init__": _init_member}
    for name, member in cls.__members__.items():
        if data_type.__new__ is object.__new__:
            data = ()
        elif hasattr(data_type, "__getnewargs__"):
            data = data_type.__getnewargs__(member)
        elif data_type.__reduce__ is not object.__reduce__:
            data = data_type.__reduce__(member)[1]
        else:
            return None
        body[name] = (member._value_, data)
    return body


def _new_member(cls: Any, value: object, data: tuple[Any, ...]) -> Any:
    member = cls._member_type_.__new__(cls, *data)
    member._value_ = value
    return member


def _init_member(member: object, *args: object) -> None:
    pass


def _own_attributes(member: Enum) -> dict[str, Any]:
    enums = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")
    return {name: value for name, value in vars(member).items() if name not in enums}


def _fill_class(cls: Any, how: tuple[Any, object, dict[str, dict[str, Any]], bool]) -> None:
    """Restore a class, only once: one that comes back must keep its original methods."""
    if cls in _complete_classes:
        return
    _complete_classes.add(cls)
    fill, state, members, named = how
    if vars(cls).get("__init__") is _init_member:
        del cls.__init__
    fill(cls, state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)
    if _globals is not None and named:
        _classes[cls.__name__] = cls
