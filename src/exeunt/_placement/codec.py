"""Values, packed for another process. Refs travel beside the bytes, so a relay need not unpack."""

from __future__ import annotations

import builtins
import importlib
import io
import marshal
import os
import pickle
import sys
from contextvars import Context, ContextVar
from types import CodeType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import cloudpickle

from exeunt._rules.reasons import ExitReason, Failure, Panic, Shutdown
from exeunt._runtime.names import Address
from exeunt._runtime.placement import Parcel
from exeunt._runtime.ref import Ref
from exeunt._runtime.text import show

if TYPE_CHECKING:
    from exeunt._runtime.cell import Cell
    from exeunt._runtime.handlers import Message
    from exeunt._runtime.node import Node

SCALARS = frozenset({type(None), bool, int, float})
_FEW, _SHORT = 4, 200  # so many texts of this length are under any limit

# While unpacking: the hub, and the cells that the bytes refer to.
_UNPACKING: ContextVar[tuple[Node, list[Cell]]] = ContextVar("exeunt.unpacking")

# These are facts about this interpreter, as cloudpickle's own table of classes is.
_complete_classes: WeakSet[type] = WeakSet()
_variable_names: dict[ContextVar[Any], tuple[str | None, str]] = {}
_variables: dict[str, ContextVar[Any]] = {}


class Packed(Parcel):
    __slots__ = ("cells", "data")

    def __init__(self, data: bytes, cells: list[Cell]) -> None:
        self.data = data
        self.cells = cells

    def load(self, hub: Node) -> Any:
        token = _UNPACKING.set((hub, self.cells))
        try:
            return pickle.loads(self.data)
        finally:
            _UNPACKING.reset(token)

    def open(self, hub: Node, message: Message) -> Message:
        args, kwargs, carried = self.load(hub)
        return message[0].with_values(carried), args, kwargs, message[3]


class Fragile:
    """Arrives as `value` if that can be pickled and unpickled, and otherwise as `fallback`."""

    __slots__ = ("fallback", "value")

    def __init__(self, value: object, fallback: object) -> None:
        self.value = value
        self.fallback = fallback


class RemoteTraceback(Exception):
    """The `__cause__` of an error from another process: where it was raised."""


def is_plain(value: object) -> bool:
    """Whether it is small and immutable, and so can go into a frame as it is."""
    kind = type(value)
    return kind in SCALARS or ((kind is str or kind is bytes) and len(value) <= _SHORT)  # type: ignore[arg-type]


def pack(value: object, what: str = "A value", limit: int | None = None) -> Packed:
    cells: list[Cell] = []
    try:
        data = _dump(value, cells)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled, and so cannot reach another process: {show(error)}. "
            "Send plain data, or a Ref to the actor that owns it."
        ) from error
    check_size(len(data), what, limit)
    return Packed(data, cells)


def check_size(size: int, what: str, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise ValueError(
            f"{what} would take {size:,} bytes, over the limit of {limit:,}. "
            "Send it in parts, or raise the placement's max_message_size."
        )


def pack_message(limit: int, message: Message) -> Message:
    handler, args, kwargs, request = message
    if isinstance(args, Packed):
        check_size(len(args.data), f"The arguments of {handler.name}()", limit)
        return message
    if not kwargs and not handler.carried and len(args) <= _FEW:
        for arg in args:
            if type(arg) not in SCALARS and not is_plain(arg):
                break
        else:
            return message
    packed: Any = pack((args, kwargs, handler.carried), f"The arguments of {handler.name}()", limit)
    return handler, packed, None, request


def pack_error(error: BaseException, limit: int | None) -> Packed:
    """An error always arrives, if only as its type's name, its message and its traceback."""
    summary = Panic(error)
    base = next(cls for cls in type(error).__mro__ if getattr(builtins, cls.__name__, None) is cls)
    text = summary.traceback if error.__traceback__ else ""
    likeness = _Call(_imitate, summary.type_name, base, summary.message[:10_000], text[-50_000:])
    try:
        whole = _Call(_with_args, error, Fragile(error.args, None))
        return pack(_Call(_with_traceback, Fragile(whole, likeness), text), limit=limit)
    except ValueError:
        return pack(_Call(_with_traceback, likeness, text[-50_000:]))


def without_refs(reason: ExitReason) -> ExitReason:
    if isinstance(reason, (Shutdown, Failure)):
        return type(reason)(show(reason.detail))
    if isinstance(reason, Panic):
        return _load_panic(None, reason.type_name, reason.message, reason.traceback)
    return reason


class _Call:
    """Arrives as the result of calling `function`."""

    def __init__(self, function: object, *args: object) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    cells: list[Cell]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Ref:
            self.cells.append(value._target)
            return _load_ref, (len(self.cells) - 1, value._timeout)
        if kind is Address:
            return _load_address, (value._target.name, value._timeout)
        if kind is Fragile:
            try:
                return _load_or, (_dump(value.value, self.cells), value.fallback)
            except Exception:
                return _load_or, (None, value.fallback)
        if kind is CodeType:  # cloudpickle would drop its file's name, and so tracebacks' lines
            return marshal.loads, (marshal.dumps(value),)
        if kind is Panic:
            error = Fragile(value.error, None)
            return _load_panic, (error, value.type_name, value.message, value.traceback)
        if kind is Shutdown or kind is Failure:
            return kind, (Fragile(value.detail, show(value.detail)),)
        if kind is ContextVar:
            return _reduce_variable(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            # cloudpickle would refill a class that comes back, replacing its methods with copies.
            _complete_classes.add(value)
            return (*reduced[:2], (reduced[5], reduced[2]), None, None, _fill_class_once)
        return reduced


def _dump(value: object, cells: list[Cell]) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol=5)
    pickler.cells = cells
    pickler.dump(value)
    return buffer.getvalue()


def _load_ref(index: int, timeout: float | None) -> Ref[Any]:
    return Ref(_UNPACKING.get()[1][index], timeout)


def _load_address(name: str, timeout: float | None) -> Address[Any]:
    hub = _UNPACKING.get()[0]
    return Address(hub.names.route(hub, name, None), timeout)


def _load_or(data: bytes | None, fallback: object) -> object:
    try:
        return fallback if data is None else pickle.loads(data)
    except Exception:
        return fallback


def _load_panic(*values: object) -> Panic:
    panic = object.__new__(Panic)
    panic._fill(*values)
    return panic


def _imitate(name: str, base: type[BaseException], message: str, text: str) -> BaseException:
    """A stand-in with the error's name and message, which its nearest built-in base catches."""
    if issubclass(base, BaseExceptionGroup):
        base = Exception
    members = {"type_name": name, "message": message, "traceback": text}
    cls: Any = type(name, (base,), {**members, "__str__": lambda self: message})
    error: BaseException = cls.__new__(cls, message)
    return error


def _with_args(error: BaseException, args: tuple[Any, ...] | None) -> BaseException:
    """Unpickling gives `args` to `__init__`, which may make a message of them a second time."""
    if args is not None:
        error.args = args
    return error


def _with_traceback(error: BaseException, text: str) -> BaseException:
    if text and error.__cause__ is None:
        error.__cause__ = RemoteTraceback(f"\n{text}")
    return error


def _fill_class_once(cls: type, how: tuple[Any, object]) -> None:
    if cls not in _complete_classes:
        _complete_classes.add(cls)
        how[0](cls, how[1])


def _reduce_variable(variable: ContextVar[Any]) -> tuple[object, ...]:
    """A context variable must arrive as the very one that the code over there uses."""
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
