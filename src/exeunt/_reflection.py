"""What a layer needs of the runtime to run a user's actor class inside an actor of its own.

The public API can start a spec, but cannot take one apart. This is the one place that does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from exeunt._runtime import Actor, Spec


class Recipe(NamedTuple):
    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: Any  # has an attribute for each argument of `Spec.options`


class HandlerInfo(NamedTuple):
    name: str
    function: Callable[..., Any]
    raises: tuple[type[Exception], ...] = ()
    streams: bool = False
    is_concurrent: bool = False
    limit: int | None = None
    is_cancellable: bool = False


class Guest(Actor):
    """An actor class whose instances are never spawned. Each is given another actor's context."""

    if not TYPE_CHECKING:

        @property
        def ctx(self):
            return vars(self).get("_exeunt_host_ctx") or super().ctx


def lend_context(guest: Guest, ctx: Any) -> None:
    vars(guest)["_exeunt_host_ctx"] = ctx


def recipe_of(spec: Spec[Any]) -> Recipe:
    return Recipe(spec._table.cls, spec._args, spec._kwargs, spec._settings)


def with_options(spec: Spec[Any], options: Any) -> Spec[Any]:
    """The spec with a recipe's options, but for those that would name it."""
    return Spec(spec._table, spec._args, spec._kwargs, replace(options, name=None, id=None))


def describe_method(function: Callable[..., Any], name: str) -> HandlerInfo:
    """What its decorators have declared."""
    mode = getattr(function, "_exeunt_mode", None) or ()
    return HandlerInfo(name, function, getattr(function, "_exeunt_raises", ()), *mode)


def handlers_of(spec: Spec[Any]) -> list[HandlerInfo]:
    table, found = spec._table, {}
    for name, mode in table.describe():
        info = describe_method(getattr(table.cls, name), name)
        found[name] = info._replace(streams=bool(mode and mode[0]))
    return list(found.values())


def name_of_handler(spec: Spec[Any], method: object, *, stream: bool) -> str:
    """Raises the `TypeError` that a ref to this actor would."""
    return spec._table.find(method, stream).name
