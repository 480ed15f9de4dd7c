"""Which messages an actor's class takes."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, TypeAlias

from exeunt._runtime.kernel import Handler

if TYPE_CHECKING:
    from exeunt._runtime.messaging.requests import Request

HOOKS = ("on_start", "on_stop", "on_exit_signal", "on_down")

Message: TypeAlias = "tuple[Handler, tuple[Any, ...], dict[str, Any] | None, Request | None]"

# Follows a pool's message into its worker. When it is answered, that message's turn is over.
FENCE = Handler("", lambda: None)


class HandlerTable:
    """The handlers of one actor class, each looked up when it is first sent."""

    __slots__ = ("_names", "async_hooks", "cls", "good_calls", "handlers")

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.handlers: dict[str, Handler] = {}
        self.async_hooks = {h for h in HOOKS if inspect.iscoroutinefunction(getattr(cls, h, None))}
        self._names: tuple[str, ...] | None = None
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

    def handler_names(self) -> tuple[str, ...]:
        if self._names is None:
            public = (name for name in dir(self.cls) if name[0] != "_" and name not in HOOKS)
            self._names = tuple(filter(self._takes, public))
        return self._names

    def _takes(self, name: str) -> bool:
        try:
            return bool(self.named(name))
        except TypeError:
            return False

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

    def find(self, method: object) -> Handler:
        """The handler that has `method`'s name, or a `TypeError` that says why there is none."""
        name = getattr(method, "__name__", None)
        if not (isinstance(name, str) and hasattr(self.cls, name)):
            # A decorator that didn't use functools.wraps has hidden the name.
            known = (n for n in dir(self.cls) if getattr(self.cls, n, None) is method)
            name = next(known, name) if callable(method) else None
        return self.named(sendable_name(method, name))

    def named(self, name: str) -> Handler:
        if handler := self.handlers.get(name):
            return handler
        owner = self.cls.__name__
        method = inspect.getattr_static(self.cls, name, None)
        if isinstance(method, (staticmethod, classmethod, type)) or not callable(method):
            raise TypeError(f"{owner} has no handler {name}(). Send one of its public methods.")
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            raise TypeError(
                f"{owner}.{name}() is a generator, so it would run outside its turn. "
                "Return a list, or tell the items to another actor."
            )
        handler = self.handlers[name] = Handler.like(method, name, None)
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
