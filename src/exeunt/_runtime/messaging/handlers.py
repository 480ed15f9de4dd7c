"""Which messages an actor's class takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from exeunt._runtime.kernel import CURRENT, RAISES, Handler

if TYPE_CHECKING:
    from exeunt._runtime.messaging.requests import Request

HOOKS = ("on_start", "on_stop", "on_exit_signal", "on_down")

Message: TypeAlias = "tuple[Handler, tuple[Any, ...], dict[str, Any] | None, Request | None]"

Description: TypeAlias = tuple[str, tuple[Any, ...] | None]  # a handler's name, and its `Mode`

MODE = "_exeunt_mode"


class Mode(NamedTuple):
    """How a handler differs from one that is simply called. `calls` carries it out."""

    streams: bool = False
    concurrent: bool = False
    limit: int | None = None
    cancellable: bool = False


def is_generator(method: object) -> bool:
    return inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)


def innermost(method: Callable[..., Any]) -> Any:
    """The function beneath its decorators."""
    return inspect.unwrap(method) if inspect.isfunction(method) else method


def mode_of(method: object) -> Mode | None:
    """What its decorators have declared."""
    mode = getattr(method, MODE, None)
    return mode if isinstance(mode, Mode) else None


def _fence(name: str | None = None) -> object:
    cleanup = CURRENT.get().cleanup if name else None
    return cleanup and cleanup.calls and cleanup.calls.room_for(name)


# A request that runs no code. When it is answered, the turns that were ahead of it are over. Given
# a handler's name, it also waits until that handler has room under its limit.
FENCE = Handler("", _fence)


class HandlerTable:
    """The handlers of one actor class, each looked up when it is first sent."""

    __slots__ = ("_names", "async_hooks", "cls", "good_calls", "handlers", "has_calls", "streams")

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.handlers: dict[str, Handler] = {}
        self.streams: dict[str, Handler] = {}  # apart, so that `ask` and `tell` cannot find them
        self.has_calls = False  # a handler with a `Mode` has been looked up
        self.async_hooks = {h for h in HOOKS if inspect.iscoroutinefunction(getattr(cls, h, None))}
        self._names: tuple[Description, ...] | None = None
        self.good_calls: set[object] = set()

    @staticmethod
    def of(cls: type) -> HandlerTable:
        kind: HandlerTable | None = getattr(cls, "_exeunt_table", None)
        if kind is None or kind.cls is not cls:
            kind = HandlerTable(cls)
            type.__setattr__(cls, "_exeunt_table", kind)
        return kind

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # a class that travels by value leaves this behind

    def describe(self) -> tuple[Description, ...]:
        """Every handler, as plain data, for another process."""
        if self._names is None:
            public = [name for name in dir(self.cls) if name[0] != "_" and name not in HOOKS]
            found = (self._takes(name, stream) for name in public for stream in (False, True))
            self._names = tuple((h.name, h.mode and tuple(h.mode)) for h in found if h is not None)
        return self._names

    def _takes(self, name: str, stream: bool) -> Handler | None:
        try:
            return self.named(name, stream)
        except TypeError:
            return None

    def check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise `TypeError` unless `__init__` takes these. Each shape of call is checked once."""
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape in self.good_calls:
            return
        plain = self.cls.__init__ is object.__init__
        signature = inspect.signature((lambda self: None) if plain else self.cls.__init__)
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError as error:
            name = self.cls.__name__
            raise TypeError(f"{name}.spec(): {error}. Match {name}.__init__{signature}.") from None
        if len(self.good_calls) < 100:
            self.good_calls.add(shape)

    def find(self, method: object, stream: bool = False) -> Handler:
        """The handler that has `method`'s name, or a `TypeError` that says why there is none."""
        name = getattr(method, "__name__", None)
        if not (isinstance(name, str) and hasattr(self.cls, name)):
            # A decorator that didn't use functools.wraps has hidden the name.
            known = (n for n in dir(self.cls) if getattr(self.cls, n, None) is method)
            name = next(known, name) if callable(method) else None
        return self.named(sendable_name(method, name), stream)

    def named(self, name: str, stream: bool = False) -> Handler:
        if handler := (self.streams if stream else self.handlers).get(name):
            return handler
        owner = self.cls.__name__
        method = inspect.getattr_static(self.cls, name, None)
        if isinstance(method, (staticmethod, classmethod, type)) or not callable(method):
            raise TypeError(f"{owner} has no handler {name}(). Send one of its public methods.")
        mode = mode_of(method)
        only_streams = is_generator(method) or (mode is not None and mode.streams)
        if only_streams and not stream:
            raise TypeError(
                f"{owner}.{name}() is a generator, so it has no single answer. "
                f"Read it with ref.stream({owner}.{name})."
            )
        if stream and not (only_streams or is_generator(innermost(method))):
            raise TypeError(
                f"{owner}.{name}() does not yield, so it cannot be streamed. "
                f"Write ref.ask({owner}.{name})."
            )
        if stream:
            mode = (mode or Mode())._replace(streams=True)
        if mode is not None:
            return self.add(name, mode, getattr(method, RAISES, ()))
        handler = self.handlers[name] = Handler.like(method, name, None)
        return handler

    def add(self, name: str, mode: Mode, raises: tuple[type[Exception], ...] = ()) -> Handler:
        begin = partial(self.cls._exeunt_begin_call, None)
        handler = Handler(name, begin, not mode.concurrent, raises, mode=mode, is_ordinary=True)
        (self.streams if mode.streams else self.handlers)[name] = handler
        self.has_calls = True
        return handler


def sendable_name(method: object, name: object) -> str:
    """Refuse what no actor could take as a message."""
    if not isinstance(name, str) or not callable(method):
        raise TypeError(
            f"A message begins with a method, not with a {type(method).__name__}. "
            "Write ref.ask(Cls.method, *args)."
        )
    if name in HOOKS:
        raise TypeError(f"{name}() is a hook, which only the runtime calls. Send a public method.")
    if name.startswith("_"):
        raise TypeError(f"{name}() is private, so it cannot be sent. Send a public method.")
    return name
