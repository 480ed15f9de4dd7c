"""Finds the fewest events that lead to a state, by a breadth-first search that fires them."""

from __future__ import annotations

from collections import deque
from copy import copy
from typing import Any, Protocol

from exeunt.charts._copies import TOO_DEEP, Unbounded, check_bounded
from exeunt.charts._errors import ChartError, brief
from exeunt.charts._state import InstanceState
from exeunt.charts._trace import StepError
from exeunt.charts._tree import Node

MOST_SEEN = 10_000


class _Instance(Protocol):
    """What the search needs of an `Instance`, which must also be cheap to `copy`."""

    _state: InstanceState

    def fire(self, event: str) -> object: ...


def search(start: _Instance, target: Node) -> list[str] | None:
    seen = {_key(start._state)}
    # A path is a chain of pairs, so that a long one is not copied at each step.
    frontier: deque[tuple[_Instance, Any]] = deque([(start, None)])
    while frontier:
        instance, path = frontier.popleft()
        if target in instance._state[0]:
            return _unchain(path)
        for event in _events(instance._state):
            after = copy(instance)
            try:
                after.fire(event)
            except StepError:
                continue
            if (key := _key(after._state)) not in seen:
                seen.add(key)
                frontier.append((after, (event, path)))
        if len(seen) > MOST_SEEN:
            raise ChartError(f"{brief(target.path)} was not found within {MOST_SEEN:,} situations.")
    return None


def _events(instance_state: InstanceState) -> dict[str, None]:
    """The events to try in this state.

    A wildcard is tried with a name that only it can match. A state's `onDone` is left out, since
    the chart raises that itself.
    """
    keys = (key for node in instance_state[0].nodes() for key in node.on)
    return {key.replace("*", "_"): None for key in keys if not key.startswith("xstate.done.state.")}


def _key(instance_state: InstanceState) -> object:
    configuration, context, extras = instance_state
    history = frozenset((node, tuple(nodes)) for node, nodes in extras.history.items())
    children = tuple(_key(activity.inner) for activity in extras.activities if activity.inner)
    try:
        check_bounded(context)
        text = repr(context)
    except (Unbounded, RecursionError) as error:
        why = error if isinstance(error, Unbounded) else TOO_DEEP
        raise ChartError(f"The context cannot be compared with others. {why}") from None
    return configuration.active, text, extras.status, history, children


def _unchain(path: Any) -> list[str]:
    events = []
    while path is not None:
        event, path = path
        events.append(event)
    return events[::-1]
