"""The class that users subclass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, Self, TypeVar

from exeunt._rules.checks import check_seconds, check_trap_exit
from exeunt._rules.reasons import ExitReason
from exeunt._runtime.api.context import Context
from exeunt._runtime.calls import begin
from exeunt._runtime.lifecycle.cell import Cell
from exeunt._runtime.lifecycle.notices import Down, Exit
from exeunt._runtime.lifecycle.spec import Settings, Spec
from exeunt._runtime.messaging.handlers import HOOKS, HandlerTable, mode_of

A = TypeVar("A")
P = ParamSpec("P")


class Actor:
    """State that one turn at a time may touch. Each public method is a handler, plain or async.

    The four hooks are optional, and may be plain or async too.
    """

    trap_exit: bool | Literal["orderly"] = "orderly"
    """What exit signals do. `True` and `False` are as in OTP; `"orderly"` stops with cleanup."""

    ask_timeout: float | None = 5
    """Seconds that `ask` and `send` wait for this actor."""

    _exeunt_settings: ClassVar[Settings] = Settings()
    _exeunt_cell: ClassVar[type[Cell]] = Cell
    _exeunt_table: ClassVar[HandlerTable | None] = None
    _exeunt_begin_call = staticmethod(begin)
    _exeunt_ctx: Context[Any] | Cell  # the cell, until `ctx` is first used

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__mro__:
            for name in ("spec", "ctx"):
                if name in vars(base) and not base.__module__.startswith("exeunt._"):
                    raise _reserved(base, name)
        for name in (*HOOKS, "__init__"):
            if mode_of(getattr(cls, name)) is not None:
                raise TypeError(
                    f"{cls.__name__}.{name}() is no handler, so it cannot be @concurrent or "
                    "@cancellable. To run work beside the mailbox, use ctx.start_job()."
                )
        for name, member in vars(cls).items():
            if isinstance(member, (staticmethod, classmethod)) and mode_of(member.__func__):
                raise TypeError(
                    f"{cls.__name__}.{name}() is a {type(member).__name__}, and so no handler. "
                    "Remove that, or its @concurrent or @cancellable."
                )
        check_trap_exit(cls.trap_exit)
        check_seconds("ask_timeout", cls.ask_timeout, none=True)
        if inspect.iscoroutinefunction(cls.__init__):
            raise TypeError(f"{cls.__name__}.__init__ cannot be async. Await in on_start().")

    @classmethod
    def spec(cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> Spec[A]:
        """A recipe for this actor. The arguments are for `__init__`, and are checked now."""
        actor_class: Any = cls
        kind = actor_class._exeunt_table
        if kind is None or kind.cls is not actor_class:
            kind = HandlerTable.of(actor_class)
        if kwargs or len(args) not in kind.good_calls:
            kind.check_arguments(args, kwargs)
        actor_class._exeunt_check(args, kwargs)
        return Spec(kind, args, kwargs, actor_class._exeunt_settings)

    @classmethod
    def _exeunt_check(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Lets a supervisor refuse bad values at the call to `spec`, not later at its start."""

    @property
    def ctx(self) -> Context[Self]:
        """This actor's way to the runtime. It is there from `on_start()` on."""
        try:
            ctx = self._exeunt_ctx
        except AttributeError:
            raise NoContext(
                f"{type(self).__name__} has no ctx until it has been spawned and __init__ has "
                "returned. Use self.ctx in on_start() or later."
            ) from None
        if type(ctx) is not Context:
            assert isinstance(ctx, Cell)
            object.__setattr__(self, "_exeunt_ctx", ctx := Context(ctx))  # the class may be frozen
        return ctx

    if not TYPE_CHECKING:

        @ctx.setter
        def ctx(self, value):
            raise _reserved(type(self), "ctx")

    def on_start(self) -> Any:
        """Runs before the first message. If it raises, the spawn fails."""

    def on_stop(self, reason: ExitReason, /) -> Any:
        """Runs after the last message, unless a kill or an untrapped signal ends the actor."""

    _exeunt_no_on_stop = on_stop

    def on_exit_signal(self, signal: Exit, /) -> Any:
        """Gets the signals and link notices of an actor with `trap_exit = True`."""
        self.ctx._unhandled(signal, "on_exit_signal")

    def on_down(self, notice: Down, /) -> Any:
        """Gets the notices of this actor's monitors."""
        self.ctx._unhandled(notice, "on_down")


class NoContext(RuntimeError, AttributeError):
    """An `AttributeError` too, so that `hasattr` and debuggers can look at an unspawned actor."""


def _reserved(owner: type, name: str) -> TypeError:
    return TypeError(f"{owner.__name__} defines {name!r}, which Actor needs. Use another name.")
