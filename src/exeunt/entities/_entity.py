"""The class that users subclass."""

from __future__ import annotations

import typing
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from exeunt._reflection import Guest

S = TypeVar("S")
P = ParamSpec("P")

When = float | timedelta | datetime

# They are public, but no handlers.
OWN_METHODS = frozenset({"forget", "initial_state", "remind", "save"})


class Home(Protocol):
    """What an entity is running in."""

    id: str

    def get_state(self) -> Any: ...
    def set_state(self, state: Any) -> None: ...
    def remind(self, name: str, when: When, method: Any, args: Any, kwargs: Any) -> None: ...
    def forget(self, name: str) -> None: ...
    async def save(self) -> None: ...


class Entity(Guest, Generic[S]):
    """An actor that has an id and a stored state, of type `S`. `Entities` runs it.

    Each turn is a transaction: what it does to the state, its reminders and its sends to other
    entities are stored together if it returns, and undone if it does not.
    """

    version: ClassVar[int] = 1
    """Raise it when the state's shape changes, and write `migrate`."""

    _exeunt_home: Home

    @property
    def id(self) -> str:
        """Its id. Like `state`, it is there from `on_start()` on."""
        return self._home.id

    @property
    def state(self) -> S:
        """Change it in place, or assign to it. A `@concurrent` handler may only read it."""
        state: S = self._home.get_state()
        return state

    @state.setter
    def state(self, state: S) -> None:
        self._home.set_state(state)

    def initial_state(self) -> S:
        """The state of an id that has none stored. By default, its class with no arguments."""
        hint = state_type_of(type(self))
        state: S = (typing.get_origin(hint) or hint)()
        return state

    @classmethod
    def migrate(cls, data: Any, version: int) -> Any:
        """Given the JSON that an older `version` stored, return this version's JSON or state."""
        return data

    def remind(
        self,
        name: str,
        when: When,
        method: Callable[Concatenate[Self, P], Any],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """Have a handler called later, in whichever process. It replaces a reminder of that name.

        Args:
            when: Seconds from now, a `timedelta`, or a `datetime` with a time zone.
        """
        self._home.remind(name, when, method, args, kwargs)

    def forget(self, name: str) -> None:
        """Remove the reminder of that name, if there is one."""
        self._home.forget(name)

    async def save(self) -> None:
        """Commit what this turn has done so far. From then on, a crash does not run it again."""
        await self._home.save()

    @property
    def _home(self) -> Home:
        try:
            return self._exeunt_home
        except AttributeError:
            name = type(self).__name__
            raise NotHosted(
                f"{name} has no id and no state until on_start(), and only Entities gives it "
                f"those. Write Entities(system, {name}.spec(), url)."
            ) from None


class NotHosted(RuntimeError, AttributeError):
    """An `AttributeError` too, so that `hasattr` and debuggers can look at an entity."""


def state_type_of(cls: Any, given: dict[Any, Any] = {}) -> Any:  # noqa: B006
    """The `S` of its base `Entity[S]`, through any generic classes in between."""
    if cls is Entity:
        return given.get(S, S)
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        origin = typing.get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, Entity):
            arguments = [_filled(one, given) for one in typing.get_args(base)]
            parameters = getattr(origin, "__parameters__", ())
            return state_type_of(origin, dict(zip(parameters, arguments, strict=False)))
    raise AssertionError(cls)


def _filled(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    parameters = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(given.get(one, one) for one in parameters)] if parameters else hint
