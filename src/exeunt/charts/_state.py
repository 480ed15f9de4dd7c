"""All that an instance is between steps. Nothing in it is changed once a step has committed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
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


class Waits:
    """All that a machine has running, in the order in which it began.

    Only the run that has made it, by `copy`, may change it.
    """

    __slots__ = ("_by_token", "_tokens")

    def __init__(self) -> None:
        self._by_token: dict[str, Wait] = {}
        self._tokens: dict[object, str] = {}  # by an invoke's id, or a timer's state and event

    def __iter__(self) -> Iterator[Wait]:
        return iter(self._by_token.values())

    def copy(self) -> Waits:
        twin = object.__new__(Waits)
        twin._by_token, twin._tokens = self._by_token.copy(), self._tokens.copy()
        return twin

    def get(self, token: str | None) -> Wait | None:
        return self._by_token.get(token or "")

    def invoked(self, id: str) -> Wait | None:
        return self.get(self._tokens.get(id))

    def timer(self, node: Node, event: str) -> Wait | None:
        return self.get(self._tokens.get((node, event)))

    def put(self, wait: Wait) -> None:
        self._by_token[wait.item.token] = wait
        self._tokens[_key(wait)] = wait.item.token

    def remove(self, wait: Wait) -> None:
        del self._by_token[wait.item.token]
        self._tokens.pop(_key(wait), None)

    def remove_all_of(self, node: Node) -> list[Wait]:
        removed = []
        for key in (*node.invokes, *zip(repeat(node), node.delays)):
            if (wait := self.get(self._tokens.get(key))) and wait.node is node:
                del self._tokens[key], self._by_token[wait.item.token]
                removed.append(wait)
        return removed


def _key(wait: Wait) -> object:
    return (wait.node, wait.item.event) if isinstance(wait.item, Delay) else wait.item.id


NO_WAITS = Waits()


class Rest(NamedTuple):
    """What most steps leave alone."""

    status: Status = "active"
    output: Any = None  # or the error
    history: History = MappingProxyType({})
    waits: Waits = NO_WAITS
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
