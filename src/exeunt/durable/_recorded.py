"""Limits a replay to the timers and invokes that were recorded, though the machine has changed.

A replay starts whatever the machine has now, under new tokens. The records say what was really
started, so the two are matched by the rules of `machine.restore`, and the rest is dropped.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from exeunt.charts import Delay, Instance, Invocation, Machine
from exeunt.charts._matching import Entry, match_invokes, match_timers
from exeunt.charts._state import Activities, Activity, InstanceState
from exeunt.durable._legacy_timers import match_times

_IDENTITY = ("state", "after", "invoke", "src", "input")


def activities_of(snapshot: Mapping[str, Any], prefix: str = "") -> dict[str, Entry]:
    """A snapshot's running timers and invokes, its children's too, by their prefixed tokens."""
    activities = {}
    for activity in snapshot.get("running", ()):
        activities[token := prefix + activity["token"]] = activity
        if "child" in activity:
            activities |= activities_of(activity["child"], f"{token}/")
    return activities


def identity(activity: Entry) -> dict[str, Any]:
    """What a record keeps of a timer or an invoke, so that it can be recognised."""
    return {key: activity[key] for key in (*_IDENTITY, "milliseconds") if key in activity}


class RecordedActivities:
    """The timers and invokes that were running, as of the last record given to `advance`.

    Attributes:
        due: The timers' times, by their tokens in an instance that has been through `align`.
        is_outdated: The records describe them differently than this machine does.
    """

    _activities: dict[str, Entry]
    # By a child's token prefix and a state: all that the state started, whether running or ended.
    _entries: dict[tuple[str, str], list[tuple[str, Entry]]]

    def __init__(self, checkpoint: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        self.due: dict[str, float] = checkpoint.get("due", record.get("due", {}))
        self.is_outdated = False
        self._record = record
        self._stored_as = {token: token for token in self.due}  # only 0.1's records differ
        self._adopt(checkpoint)

    def prepare(self, instance: Instance[Any], record: Mapping[str, Any]) -> tuple[Any, str]:
        """Return the instance to replay this record on, and the event or token to give it."""
        method, name, _ = record["do"]
        if method != "fire" or _is_legacy(record):
            instance = self.align(instance)
        if method == "elapse":
            name = next((new for new, old in self._stored_as.items() if old == name), "")
        return instance, name

    def advance(self, instance: Instance[Any], record: Mapping[str, Any]) -> None:
        """Move on to this record, whose step `instance` has just taken."""
        if _is_legacy(record):
            self._guess(instance, record["due"])
        else:
            self.due = record.get("due", {})
            self._stored_as = {token: token for token in self.due}
            began = record.get("began", {})
            self._entries |= _by_state(began.items())
            known = self._activities | began
            tokens = (*self.due, *record.get("invokes", ()))
            self._activities = {token: known[token] for token in tokens if token in known}
        self._record = record

    def align(self, instance: Instance[Any]) -> Instance[Any]:
        """The instance with only the recorded activities, under the recorded tokens."""
        if _names(activities_of(instance.snapshot())) == _names(self._activities):
            return instance
        self.is_outdated = True
        instance_state = self._aligned(instance.machine, instance._state, "")
        return Instance(instance.machine, instance_state, ())

    def _adopt(self, snapshot: Mapping[str, Any]) -> None:
        self._activities = activities_of(snapshot)
        self._entries = _by_state(_all_of(snapshot, ""))

    def _guess(self, instance: Instance[Any], stored: Mapping[str, float]) -> None:
        """`advance` for a record of Exeunt 0.1, whose timers are matched by their times.

        It does not say which invokes were running, so all are kept.
        """
        self.is_outdated = True
        timers, earlier = instance.timers, self._record.get("due", {})
        found = {
            token: (old, self.due[token]) for token, old in self._stored_as.items() if old in stored
        }
        begun = {token: at for token, at in stored.items() if token not in earlier}
        found |= match_times(begun, [t for t in timers if t.token not in self.due], time.time())
        kept = {timer.token: found[timer.token] for timer in timers if timer.token in found}
        self._stored_as = {token: old for token, (old, _) in kept.items()}
        self.due = {token: at for token, (_, at) in kept.items()}
        self._adopt(instance.snapshot())
        for timer in timers:
            if timer.token not in kept:
                del self._activities[timer.token]

    def _aligned(
        self, machine: Machine[Any], instance_state: InstanceState, prefix: str
    ) -> InstanceState:
        configuration, context, extras = instance_state
        found: dict[str, Activity | None] = {}
        for (owner, state), stored in self._entries.items():
            if owner != prefix or self._activities.keys().isdisjoint(token for token, _ in stored):
                continue
            node = machine._node(state) if state else machine._tree.root
            entries = [self._entry(token, activity) for token, activity in stored]
            for token, event in match_timers(node, [e for e in entries if "after" in e]).items():
                found[token] = extras.activities.timer(node, event)
            for token, id in match_invokes(node, [e for e in entries if "after" not in e]).items():
                found[token] = extras.activities.invoked(id)
        activities = Activities()
        for token in sorted(found, key=int):
            if (activity := found[token]) is not None:
                item: Delay | Invocation = replace(activity.item, token=token)
                inner = activity.inner
                if inner is not None and isinstance(item, Invocation) and item.machine is not None:
                    inner = self._aligned(item.machine, inner, f"{prefix}{token}/")
                activities.put(Activity(activity.node, item, inner))
        serial = max([extras.serial, *map(int, found)])
        return configuration, context, extras._replace(activities=activities, serial=serial)

    def _entry(self, token: str, activity: Entry) -> Entry:
        """An activity as a snapshot has it, where one that has ended has no token."""
        entry = {key: value for key, value in activity.items() if key != "token"}
        return entry | {"token": token.rpartition("/")[2]} if token in self._activities else entry


def _is_legacy(record: Mapping[str, Any]) -> bool:
    """Whether Exeunt 0.1 wrote this record, with something running."""
    return "due" in record and "began" not in record


def _names(activities: Mapping[str, Entry]) -> dict[str, list[Any]]:
    return {
        token: [activity.get(key) for key in _IDENTITY] for token, activity in activities.items()
    }


def _all_of(snapshot: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Entry]]:
    for activity in (*snapshot.get("running", ()), *snapshot.get("over", ())):
        yield (token := prefix + activity.get("token", "")), activity
        if "child" in activity:
            yield from _all_of(activity["child"], f"{token}/")


def _by_state(
    activities: Iterable[tuple[str, Entry]],
) -> dict[tuple[str, str], list[tuple[str, Entry]]]:
    grouped = defaultdict(list)
    for token, activity in activities:
        grouped[token[: token.rfind("/") + 1], activity["state"]].append((token, activity))
    return dict(grouped)
