"""An instance's state between steps. It is never changed once its step has committed."""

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


class Activity(NamedTuple):
    """A timer, a service or a child that an active state has running."""

    node: Node
    item: Delay | Invocation
    inner: InstanceState | None = None  # a child's state, unless the host runs the child


class Activities:
    """A machine's running activities, in the order in which they began.

    It is copy-on-write: only the `StepRun` that made it with `copy` may change it.
    """

    __slots__ = ("_by_token", "_tokens")

    def __init__(self) -> None:
        self._by_token: dict[str, Activity] = {}
        self._tokens: dict[object, str] = {}  # by an invoke's id, or a timer's state and event

    def __iter__(self) -> Iterator[Activity]:
        return iter(self._by_token.values())

    def copy(self) -> Activities:
        clone = object.__new__(Activities)
        clone._by_token, clone._tokens = self._by_token.copy(), self._tokens.copy()
        return clone

    def get(self, token: str | None) -> Activity | None:
        return self._by_token.get(token or "")

    def invoked(self, id: str) -> Activity | None:
        return self.get(self._tokens.get(id))

    def timer(self, node: Node, event: str) -> Activity | None:
        return self.get(self._tokens.get((node, event)))

    def put(self, activity: Activity) -> None:
        self._by_token[activity.item.token] = activity
        self._tokens[_key(activity)] = activity.item.token

    def remove(self, activity: Activity) -> None:
        del self._by_token[activity.item.token]
        self._tokens.pop(_key(activity), None)

    def remove_all_of(self, node: Node) -> list[Activity]:
        removed = []
        for key in (*node.invokes, *zip(repeat(node), node.delays)):
            if (activity := self.get(self._tokens.get(key))) and activity.node is node:
                del self._tokens[key], self._by_token[activity.item.token]
                removed.append(activity)
        return removed


def _key(activity: Activity) -> object:
    return (
        (activity.node, activity.item.event)
        if isinstance(activity.item, Delay)
        else activity.item.id
    )


NO_ACTIVITIES = Activities()


class Extras(NamedTuple):
    """An instance's state apart from its configuration and context. Most steps leave it alone."""

    status: Status = "active"
    output: Any = None  # or the error
    history: History = MappingProxyType({})
    activities: Activities = NO_ACTIVITIES
    serial: int = 0  # the last token given out; tokens are never reused, so a stale one is harmless
    hosted: bool = False  # the host runs the children, outside this machine's steps


InstanceState: TypeAlias = tuple[Configuration, Any, Extras]  # the second is the context

DEFAULT_EXTRAS = Extras()


def running(extras: Extras, prefix: str = "") -> Iterator[Delay | Invocation]:
    """The timers and invocations that the host must keep running, children's included.

    A child's tokens are prefixed with the token of its invoke, as in "3/1".
    """
    for _, item, inner in extras.activities:
        if inner is not None:
            yield from running(inner[2], f"{prefix}{item.token}/")
        else:
            yield replace(item, token=prefix + item.token) if prefix else item
