"""Pickles values for another process.

Refs travel beside the bytes, so a process that only relays a message need not unpickle it. So do
large buffers, by pickle's protocol 5. Each is copied once as it is packed, so that the sender may
go on changing it, and the receiver gets the memory that it was read into.
"""

from __future__ import annotations

import builtins
import importlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from exeunt._placement import buffers, script
from exeunt._placement.script import Call
from exeunt._rules.reasons import ExitReason, Failure, Panic, Shutdown
from exeunt._runtime import Address, Ended, Parcel, Ref, show

if TYPE_CHECKING:
    from exeunt._runtime import Cell, Message, Node

SCALARS = frozenset({type(None), bool, float})
# Plain values go into a frame unpickled and unmeasured. One fits under any `max_message_size`, and
# `_MOST_PLAIN_ARGS` of them fit under a limit of `_ROOMY_LIMIT` bytes or more.
_LONGEST_PLAIN, _PLAIN_INT_BOUND = 200, 2**64
_MOST_PLAIN_ARGS, _ROOMY_LIMIT = 4, 4096
_LONGEST_CHAIN = 20

# While unpacking: the main node, and the cells that the bytes refer to.
_UNPACKING: ContextVar[tuple[Node, list[Cell]]] = ContextVar("exeunt.unpacking")

# Global, like cloudpickle's table of classes, since they describe the interpreter and not a system.
_variable_names: dict[ContextVar[Any], tuple[str | None, str]] = {}
_variables: dict[str, ContextVar[Any]] = {}


class Packed(Parcel):
    """A pickled value, with the cells of the refs in it and its large buffers."""

    __slots__ = ("buffers", "cells", "data", "size")

    def __init__(self, data: Any, cells: list[Cell], large: Sequence[Any] = ()) -> None:
        self.data = data
        self.cells = cells
        self.buffers = large
        self.size: int = len(data) + sum(map(len, large)) if large else len(data)

    def parts(self) -> tuple[Any, ...]:
        """For a frame: the data and then the buffers, each marked if it is to go out of band."""
        if self.size < buffers.LARGE:
            return (self.data,)
        return tuple(map(pickle.PickleBuffer, (self.data, *self.buffers)))

    def load(self, main_node: Node) -> Any:
        token = _UNPACKING.set((main_node, self.cells))
        try:
            return pickle.loads(self.data, buffers=self.buffers)
        finally:
            _UNPACKING.reset(token)

    def open(self, main_node: Node, message: Message) -> Message:
        args, kwargs, carried = self.load(main_node)
        return message[0].with_values(carried), args, kwargs, message[3]


class WithFallback:
    """Arrives as `value` if that can be pickled and unpickled, and otherwise as `fallback`."""

    __slots__ = ("fallback", "value")

    def __init__(self, value: object, fallback: object) -> None:
        self.value = value
        self.fallback = fallback


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process: where it was raised."""


def is_plain(value: Any) -> bool:
    """Whether it is small and immutable, and so can go into a frame as it is."""
    kind = type(value)
    if kind is int:
        return bool(-_PLAIN_INT_BOUND < value < _PLAIN_INT_BOUND)
    return kind in SCALARS or ((kind is str or kind is bytes) and len(value) <= _LONGEST_PLAIN)


def pack(value: object, what: str = "A value", limit: int | None = None) -> Packed:
    cells: list[Cell] = []
    large: list[memoryview] = []
    try:
        data = _dump(value, cells, large=large)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled, and so cannot reach another process: {show(error)}. "
            "Send plain data, or a Ref to the actor that owns it."
        ) from error
    packed = Packed(data, cells, large)
    check_size(packed.size, what, limit)
    if large:
        try:
            packed.buffers = list(map(buffers.snapshot, large))
        except MemoryError:
            raise ValueError(f"{what} takes {packed.size:,} bytes, too many to copy") from None
    return packed


def check_size(size: int, what: str, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise ValueError(
            f"{what} would take {size:,} bytes, over the limit of {limit:,}. "
            "Send it in parts, or raise the placement's max_message_size."
        )


def pack_message(limit: int, message: Message) -> Message:
    """Pickle a message's arguments, unless they are few and plain, or are packed already."""
    handler, args, kwargs, request = message
    if isinstance(args, Packed):
        check_size(args.size, f"The arguments of {handler.name}()", limit)
        return message
    most = _MOST_PLAIN_ARGS if limit >= _ROOMY_LIMIT else 1
    if not kwargs and not handler.carried and len(args) <= most:
        for arg in args:
            if not is_plain(arg):
                break
        else:
            return message
    packed: Any = pack((args, kwargs, handler.carried), f"The arguments of {handler.name}()", limit)
    return handler, packed, None, request


def pack_error(error: BaseException, limit: int | None) -> Packed:
    """Pickle an error. If that fails, pack a stand-in with its name, message and traceback."""
    summary = Panic(error)
    text = summary.traceback if error.__traceback__ else ""
    try:
        return pack(Call(_with_traceback, _Error(error), text), limit=limit)
    except (TypeError, ValueError):
        return pack(Call(_with_traceback, _stand_in(error), text[-50_000:]))


def portable_reason(reason: object) -> object:
    """Wrap a user's own kind of reason, so that it arrives as a `Failure` if need be."""
    foreign = isinstance(reason, ExitReason) and type(reason).__module__ != ExitReason.__module__
    return WithFallback(reason, Failure(show(reason))) if foreign else reason


def without_refs(reason: ExitReason) -> ExitReason:
    if isinstance(reason, (Shutdown, Failure)):
        return type(reason)(show(reason.detail))
    if isinstance(reason, Panic):
        return _load_panic(None, reason.type_name, reason.message, reason.traceback)
    return reason


class _Error:
    """Marks an error to be pickled part by part, so that one bad part does not cost its class."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Pickler(script.Pickler):
    cells: list[Cell]
    within: tuple[BaseException, ...]  # the errors of which this is a part

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Ref:
            self.cells.append(value._target)
            return _load_ref, (len(self.cells) - 1, value._timeout)
        if kind is Address:
            return _load_address, (value._route.name, value._own_timeout)
        if kind is WithFallback:
            try:
                return _load_or, (_dump(value.value, self.cells, self.within), value.fallback)
            except Exception:
                return _load_or, (None, value.fallback)
        if kind is _Error:
            return self._reduce_error(value.error)
        if any(value is error for error in self.within):
            raise ValueError("An error cannot be a part of itself")
        if kind is Panic:
            error = None if value.error is None else Call(_unless_stand_in, _Error(value.error))
            return _load_panic, (error, value.type_name, value.message, value.traceback)
        if kind is Shutdown or kind is Failure:
            return kind, (WithFallback(value.detail, show(value.detail)),)
        if kind is ContextVar:
            return _reduce_variable(value)
        if kind.__name__ == "Connection" and kind.__module__ == "multiprocessing.connection":
            return sys.modules[kind.__module__].reduce_connection(value)  # or only a number goes
        return super().reducer_override(value)

    def _reduce_error(self, error: BaseException) -> tuple[object, ...]:
        within = (*self.within, error)
        data = None
        if len(within) <= _LONGEST_CHAIN and not any(error is other for other in self.within):
            with suppress(Exception):
                data = _dump(_parts_of(error), self.cells, within)
        return _load_or, (data, _stand_in(error))


def _is_in_band(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if (view := buffer.raw()).nbytes < buffers.LARGE:
        return True
    large.append(view)
    return False


def _dump(
    value: object,
    cells: list[Cell],
    within: tuple[BaseException, ...] = (),
    large: list[memoryview] | None = None,
) -> bytes:
    buffer = io.BytesIO()
    keep = None if large is None else partial(_is_in_band, large)
    pickler = _Pickler(buffer, protocol=5, buffer_callback=keep)
    pickler.cells, pickler.within = cells, within
    pickler.dump(value)
    return buffer.getvalue()


def _load_ref(index: int, timeout: float | None) -> Ref[Any]:
    return Ref(_UNPACKING.get()[1][index], timeout)


def _load_address(name: str, timeout: float | None) -> Address[Any]:
    main_node = _UNPACKING.get()[0]
    return Address(main_node.names.route(main_node, name, None), timeout)


def _load_or(data: bytes | None, fallback: object) -> object:
    try:
        return fallback if data is None else pickle.loads(data)
    except Exception:
        return fallback


def _load_panic(*values: object) -> Panic:
    panic = object.__new__(Panic)
    panic._fill(*values)
    return panic


def _parts_of(error: BaseException) -> Call:
    """A recipe that rebuilds `error`. A part that cannot be pickled arrives as its `repr`."""

    def part(value: object) -> object:
        if isinstance(value, BaseException):
            return _Error(value)
        return value if is_plain(value) else WithFallback(value, show(value))

    reduced: Any = error.__reduce_ex__(5)
    make, arguments, state = reduced[0], reduced[1], reduced[2] if reduced[2:] else None
    own_args = None
    if isinstance(error, BaseExceptionGroup) and make is type(error):
        arguments = (error.message, [part(member) for member in error.exceptions])
    else:
        # `__init__` may make a message of its arguments a second time, so they are set afterwards.
        own_args = arguments is error.args or tuple(map(part, error.args))
        arguments = tuple(map(part, arguments))
    if isinstance(state, dict):
        state = {name: part(value) for name, value in state.items()}
    cause = None if isinstance(error, Ended) else error.__cause__  # `Ended` has it in its reason
    return Call(_assemble, make, arguments, own_args, state, None if cause is None else part(cause))


def _assemble(make: Any, arguments: Any, own_args: Any, state: Any, cause: Any) -> BaseException:
    try:
        error: BaseException = make(*arguments)
    except Exception:  # its `__init__` takes other arguments than it has passed on
        error = make.__new__(make, *arguments)
    if own_args is not None:
        object.__setattr__(error, "args", arguments if own_args is True else own_args)
    if state is not None:
        error.__setstate__(state)
    if cause is not None:
        object.__setattr__(error, "__cause__", cause)  # its class may be frozen
    return error


def _stand_in(error: BaseException) -> Call:
    base = next(cls for cls in type(error).__mro__ if getattr(builtins, cls.__name__, None) is cls)
    summary = Panic(error)
    text = summary.traceback if error.__traceback__ else ""
    return Call(_make_stand_in, summary.type_name, base, summary.message[:10_000], text[-50_000:])


def _make_stand_in(name: str, base: type[BaseException], message: str, text: str) -> BaseException:
    """An error with the original's name and message, and its nearest built-in base class."""
    if issubclass(base, BaseExceptionGroup):
        base = Exception
    members = {"type_name": name, "message": message, "traceback": text, "_is_stand_in": True}
    cls: Any = type(name, (base,), {**members, "__str__": lambda self: message})
    error: BaseException = cls.__new__(cls, message)
    return error


def _unless_stand_in(error: BaseException) -> BaseException | None:
    return None if hasattr(error, "_is_stand_in") else error


def _with_traceback(error: BaseException, text: str) -> BaseException:
    root = error
    for _ in range(_LONGEST_CHAIN):
        root = root.__cause__ or root
    if text and root.__cause__ is None and not isinstance(root, RemoteTraceback):
        root.__cause__ = RemoteTraceback(f"\n{text}")
    return error


def _reduce_variable(variable: ContextVar[Any]) -> tuple[object, ...]:
    """Pickle a context variable by name, so that it arrives as the one in use there."""
    if variable not in _variable_names:
        homes = (
            (name, attribute)
            for name, module in list(sys.modules.items())
            if name != "__main__" and getattr(module, "__spec__", None) is not None
            for attribute, value in list(vars(module).items())
            if value is variable
        )
        _name_variable(variable, *next(homes, (None, os.urandom(8).hex())))
    try:
        default = {"default": Context().run(variable.get)}
    except LookupError:
        default = {}
    return _load_variable, (*_variable_names[variable], variable.name, default)


def _name_variable(variable: ContextVar[Any], module: str | None, name: str) -> None:
    _variable_names[variable] = (module, name)
    if module is None:
        _variables[name] = variable


def _load_variable(module: str | None, key: str, name: str, default: Any) -> ContextVar[Any]:
    if module is not None:
        variable: ContextVar[Any] = getattr(importlib.import_module(module), key)
        return variable
    if key not in _variables:
        _name_variable(ContextVar(name, **default), None, key)
    return _variables[key]
