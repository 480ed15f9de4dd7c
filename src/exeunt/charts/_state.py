"""All that an instance is between steps. Nothing in it is changed once a step has committed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from exeunt.charts._plans import Configuration, History
from exeunt.charts._step import Delay, Invocation
from exeunt.charts._tree import Node

Status = Literal["active", "done", "error"]


class Wait(NamedTuple):
    """A timer, a service or a child that an active state has running."""

    node: Node
    item: Delay | Invocation
    inner: Standing | None = None  # of a child that runs within its parent's steps


class Rest(NamedTuple):
    """What most steps leave alone."""

    status: Status = "active"
    output: Any = None  # or the error
    history: History = MappingProxyType({})
    waits: tuple[Wait, ...] = ()
    serial: int = 0  # the last token given out. None is given twice, so a stale one finds nothing
    hosted: bool = False  # the host runs its children


Standing: TypeAlias = tuple[Configuration, Any, Rest]  # the second is the context

USUAL = Rest()


def running(rest: Rest, prefix: str = "") -> Iterator[Delay | Invocation]:
    """What the host must keep going. A child's tokens begin with its own, as in "3/1"."""
    for _, item, inner in rest.waits:
        if inner is not None:
            yield from running(inner[2], f"{prefix}{item.token}/")
        else:
            yield replace(item, token=prefix + item.token) if prefix else item
