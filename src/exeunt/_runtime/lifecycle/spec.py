"""The immutable recipe for an actor."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Generic, TypeVar, final, get_args

from exeunt._rules.checks import (
    check_choice,
    check_count,
    check_name,
    check_seconds,
    check_trap_exit,
)
from exeunt._rules.restart import Backoff, Restart
from exeunt._rules.signals import TrapExit
from exeunt._runtime.base.text import show
from exeunt._runtime.lifecycle.placement import Placement
from exeunt._runtime.messaging.handlers import HandlerTable
from exeunt._runtime.messaging.mailbox import Overflow

A_co = TypeVar("A_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Settings:
    name: str | None = None
    id: Hashable = None
    trap_exit: TrapExit | None = None
    placement: Placement | None = None
    mailbox: int | None = None
    overflow: Overflow = "refuse"
    start_timeout: float | None = 60
    turn_timeout: float | None = None
    shutdown_timeout: float | None = 5
    restart: Restart = "permanent"
    significant: bool = False
    backoff: Backoff | None = None


class _Unchanged:
    def __repr__(self) -> str:
        return "..."


_UNCHANGED: Any = _Unchanged()


@final
class Spec(Generic[A_co]):
    """A recipe for an actor, from `Cls.spec(...)`. Every actor made from it gets the same
    argument objects, so a replacement sees what its predecessor did to a mutable one.
    """

    __slots__ = ("_args", "_kwargs", "_settings", "_table")

    def __init__(
        self, kind: HandlerTable, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
    ) -> None:
        self._table = kind
        self._args = args
        self._kwargs = kwargs
        self._settings = settings

    def options(
        self,
        *,
        name: str | None = _UNCHANGED,
        id: Hashable = _UNCHANGED,
        trap_exit: TrapExit = _UNCHANGED,
        placement: Placement | None = _UNCHANGED,
        mailbox: int | None = _UNCHANGED,
        overflow: Overflow = _UNCHANGED,
        start_timeout: float | None = _UNCHANGED,
        turn_timeout: float | None = _UNCHANGED,
        shutdown_timeout: float | None = _UNCHANGED,
        restart: Restart = _UNCHANGED,
        significant: bool = _UNCHANGED,
        backoff: Backoff | None = _UNCHANGED,
    ) -> Spec[A_co]:
        """A copy of this spec with these options changed.

        Args:
            name: Registers the actor in its system, for `whereis` and `address`.
            id: Its key within a supervisor. The default is its name.
            trap_exit: Overrides the class's.
            placement: Where it runs. The default is its parent's node.
            mailbox: How many messages may wait. The default is any number.
            overflow: What a `tell` to a full mailbox does. The default is `"refuse"`.
            start_timeout: Seconds for the start (60), and then it is killed.
            turn_timeout: Seconds for any later turn (no limit), and then it is killed.
            shutdown_timeout: Seconds from a shutdown to the kill (5; no limit for supervisors).
            restart: Whether its supervisor replaces it. The default is `"permanent"`.
            significant: Whether its end counts for its supervisor's `auto_shutdown`.
            backoff: How long its supervisor waits before replacing it.
        """
        given = dict(locals())
        changes = {key: given[key] for key in _CHECKS if given[key] is not _UNCHANGED}
        for key, value in changes.items():
            _CHECKS[key](value)
            if key.endswith("_timeout") and value == inf:
                changes[key] = None
        return Spec(self._table, self._args, self._kwargs, replace(self._settings, **changes))

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self._table.cls, self._args, self._kwargs, self._settings)

    def __repr__(self) -> str:
        name = self._settings.name
        return f"<Spec of {self._table.cls.__name__}{f' named {name!r}' if name else ''}>"


def _rebuild(cls: type, *parts: Any) -> Spec[Any]:
    return Spec(HandlerTable.of(cls), *parts)


def check_spec(spec: object) -> None:
    if isinstance(spec, Spec):
        return
    if isinstance(spec, (list, tuple)):
        raise TypeError("A list is not a spec. To pass several children, write spec(*children).")
    if hasattr(spec, "_exeunt_settings"):
        name = (spec if isinstance(spec, type) else type(spec)).__name__
        what = "a class" if isinstance(spec, type) else "an instance"
        raise TypeError(f"Got {what}, {name}, where a spec belongs. Write {name}.spec(...).")
    raise TypeError(f"{show(spec)} is not a spec. Subclass Actor, and write Cls.spec(...).")


def check_id(id: object) -> None:
    try:
        hash(id)
    except TypeError:
        raise TypeError(f"id={show(id)} is not hashable. Give a string or a tuple.") from None


def _check_placement(placement: object) -> None:
    if not (placement is None or isinstance(placement, Placement)):
        raise TypeError(f"placement={show(placement)} won't do. Write OnThread() or OnProcess().")


def _check_backoff(backoff: object) -> None:
    if not (backoff is None or isinstance(backoff, Backoff)):
        raise TypeError(f"backoff={show(backoff)} won't do. Write Backoff(initial, maximum).")


_CHECKS: dict[str, Callable[[Any], object]] = {
    "name": lambda name: None if name is None else check_name(name),
    "id": check_id,
    "trap_exit": check_trap_exit,
    "placement": _check_placement,
    "mailbox": partial(check_count, "mailbox", least=1, none=True),
    "overflow": partial(check_choice, "overflow", choices=get_args(Overflow)),
    "start_timeout": partial(check_seconds, "start_timeout", zero=False, none=True),
    "turn_timeout": partial(check_seconds, "turn_timeout", zero=False, none=True),
    "shutdown_timeout": partial(check_seconds, "shutdown_timeout", none=True),
    "restart": partial(check_choice, "restart", choices=get_args(Restart)),
    "significant": partial(check_choice, "significant", choices=(True, False)),
    "backoff": _check_backoff,
}
