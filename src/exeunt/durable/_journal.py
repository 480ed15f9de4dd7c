"""One instance's steps in its stream: each is recorded as its input, and recovered by replay.

A record is `{"do": [method, ...], "states": [...], "digest": "..."}`, where the digest is of the
snapshot's states and contexts. While anything is running it also has `"due": {token: time}`, by the
wall clock; `"began": {token: identity}`, for what that step started; and any `"invokes": [token]`.
A checkpoint is a snapshot. An item is an effect still to be carried out: `[step, index, effect]`.

The step of a timer or a service cannot be replayed once that has left the machine. So it has a
*temporary* checkpoint, which the next such step deletes. At most one is left for each opening.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Any

from exeunt._hosting import end_activity
from exeunt.charts import ChartError, Instance, Machine, Result, Scope, StepError
from exeunt.durable._recorded import RecordedActivities, activities_of, identity
from exeunt.store import Stream
from exeunt.store._values import (
    CheckedDict,
    CheckedList,
    Unstorable,
    as_json,
    check_bounds,
    check_exact,
)

Input = list[Any]
# A step's write, and what `commit` applies after it: instance, step, timers' times, outbox items.
Pending = tuple[asyncio.Future[None], Instance[Any], int, dict[str, float], dict[str, Any]]

_canonical = json.JSONEncoder(allow_nan=False, sort_keys=True, separators=(",", ":")).encode
_SCALARS = frozenset({type(None), bool, int, str})


class RecoveryError(Exception):
    """What is stored does not fit the machine. Nothing was changed."""


class Journal:
    """Takes an instance's steps, writes them to its stream, and recovers them.

    Only its `Owner` and that actor's outbox change it. A `Handle` reads `instance` and `step`.
    Writes are pipelined: a step need not wait for the one before it, since if that write fails the
    store refuses this one too.

    Attributes:
        instance: The instance as of the last step that is on disk. `step` and `due` go with it.
        tip: The instance as it will be once the writes under way are done.
        due: Each timer's wall-clock time, by its token.
    """

    instance: Instance[Any]
    tip: Instance[Any]

    def __init__(self, stream: Stream, id: str, machine: Machine[Any], every: int) -> None:
        self.stream = stream
        self.step = self._tip_step = -1
        self.due: dict[str, float] = {}
        self._tip_due = self.due
        self._tip_tokens: Collection[str] = ()  # of its timers and invokes
        self._is_outdated = False  # the records are another machine's, so a checkpoint is next
        self._temporary_checkpoint: int | None = None  # its step; the next checkpoint deletes it
        self.outbox: dict[str, Any] = {}  # by the items' keys, in order
        self._id = id
        self._machine = machine
        self._every = every

    async def recover(self, scope: Scope) -> bool:
        """Load the instance and its outbox from the stream. Returns whether anything was stored."""
        checkpoint, records = await self.stream.read()
        if records:
            items = await self.stream.items()
            instance, recorded = self._replay(checkpoint, records, scope)
            self.instance = self.tip = instance
            self.step = self._tip_step = max(records)
            timers = (timer.token for timer in instance.timers)
            self.due = self._tip_due = {t: recorded.due[t] for t in timers if t in recorded.due}
            self._tip_tokens = set(activities_of(instance.snapshot()))
            self._is_outdated, self._temporary_checkpoint = recorded.is_outdated, None
            self.outbox = {key: items[key][2] for key in sorted(items, key=lambda k: items[k][:2])}
        return bool(records)

    async def at(self, step: int, scope: Scope) -> Instance[Any]:
        return self._replay(*await self.stream.read(step), scope)[0]

    def begin(self, instance: Instance[Any]) -> Pending:
        return self._write(instance, ["start"], instance.initial_effects, None)

    def take(self, input: Input, scope: Scope, key: str | None) -> tuple[Result, Pending]:
        """Take a step on a copy of `tip`, and begin its write. `commit` must follow the write."""
        instance, (method, name, value) = self.tip.__copy__(), input
        if type(value) not in _SCALARS:  # a callback may change it, and the record must not
            value = json.loads(json.dumps(value))
        result = _apply(instance, method, name, value, scope)
        return result, self._write(instance, input, result.effects, key)

    def commit(self, pending: Pending) -> None:
        """Make a step visible, and its effects due, now that its write is done."""
        _, self.instance, self.step, self.due, items = pending
        for name, item in items.items():
            self.outbox[name] = item[2]

    async def checkpoint(self) -> None:
        """Store a permanent checkpoint of `tip`.

        It includes the timers' times, since a record of Exeunt 0.1 may have other tokens for them.
        """
        if self._temporary_checkpoint == self._tip_step:
            self._temporary_checkpoint = None
        checkpoint = CheckedDict(self.tip.snapshot(), due=self._tip_due)
        await self.stream.write(checkpoint=(self._tip_step, checkpoint))

    def _write(
        self, instance: Instance[Any], input: Input, effects: Sequence[Any], key: str | None
    ) -> Pending:
        step, snapshot = self._tip_step + 1, _storable_snapshot(instance)
        record = CheckedDict(do=input, states=snapshot["states"], digest=_digest(snapshot))
        due, items, activities = {}, {}, {}
        if snapshot.get("running"):
            now, known = time.time(), self._tip_due
            due = {
                t.token: known.get(t.token, now + t.milliseconds / 1000) for t in instance.timers
            }
            activities, old = activities_of(snapshot), self._tip_tokens
            record["due"] = due
            record["began"] = {
                token: identity(activities[token]) for token in activities if token not in old
            }
            if len(activities) > len(due):
                record["invokes"] = [token for token in activities if token not in due]
        for index, effect in enumerate(effects):
            items[f"{step}:{index}"] = CheckedList([step, index, as_json(effect, "An effect")])
        is_permanent = self._is_outdated or not step % self._every
        has_checkpoint = is_permanent or input[0] != "fire"
        written = self.stream.write(
            record=(step, record),
            key=key,
            checkpoint=(step, CheckedDict(snapshot)) if has_checkpoint else None,
            put=items,
            _supersedes=self._temporary_checkpoint if has_checkpoint else None,
        )
        self.tip, self._tip_step, self._tip_due = instance, step, due
        self._tip_tokens, self._is_outdated = set(activities) if activities else (), False
        if has_checkpoint:
            self._temporary_checkpoint = None if is_permanent else step
        return written, instance, step, due, items

    def _replay(
        self, checkpoint: Any, records: dict[int, Any], scope: Scope
    ) -> tuple[Instance[Any], RecordedActivities]:
        first, *later = records
        step = first
        try:
            instance = self._machine.restore(checkpoint, scope=scope)
            recorded = RecordedActivities(checkpoint, records[first])
            for step in later:
                record = records[step]
                for state in record["states"]:
                    instance.matches(state)  # which refuses one that the machine no longer has
                method, _, value = record["do"]
                instance, name = recorded.prepare(instance, record)
                _apply(instance, method, name, value, scope)
                recorded.advance(instance, record)
                if _digest(instance.snapshot()) != record["digest"]:
                    if instance.states == record["states"]:
                        instance = recorded.align(instance)  # a child may have been added
                    if _digest(instance.snapshot()) != record["digest"]:
                        raise self._diverged(step, record["states"], instance.states)
            return recorded.align(instance), recorded
        except (ChartError, StepError, TypeError) as error:
            advice = " A replay has the scope that open() was given." * isinstance(error, StepError)
            raise RecoveryError(
                f"{self._id!r} cannot be recovered at step {step}. {error}{advice}"
            ) from error

    def _diverged(self, step: int, recorded: list[str], reached: list[str]) -> RecoveryError:
        how = f"ends in {reached}, and not in {recorded}"
        return RecoveryError(
            f"The replay of step {step} of {self._id!r} "
            f"{how if recorded != reached else 'gives another context than it did'}. Has the "
            "machine changed, or does a callback depend on the scope, the time or chance? Open it "
            "with the machine that wrote it, and call checkpoint()."
        )


def _storable_snapshot(instance: Instance[Any]) -> dict[str, Any]:
    """Take a snapshot, or raise `Unstorable` if it would not be read back the same.

    The context's size is checked first, since a snapshot copies it. A context of plain JSON is
    checked only once.
    """
    if not (is_plain := _is_plain(instance.context)):
        check_bounds(instance.context, "The context")
    try:
        snapshot = instance.snapshot()
    except RecursionError:
        raise Unstorable("A child's context cannot be stored, since it is too deep.") from None
    if not is_plain:
        check_exact(snapshot["context"], "The context")
    _check_parts(snapshot)
    return snapshot


def _is_plain(context: object) -> bool:
    if type(context) is not dict:
        return False
    try:
        check_exact(context, "The context")
    except Unstorable:  # it may hold a dataclass, which a snapshot flattens
        return False
    return True


def _check_parts(snapshot: dict[str, Any]) -> None:
    if "running" in snapshot:
        check_exact(snapshot["output"], "The output")
        for activity in snapshot["running"]:
            if "invoke" in activity:
                check_exact(activity["context"], "The context")
                check_exact(activity["event"][1], "The payload or input that an invoke began with")
            if "child" in activity:
                check_exact(activity["child"]["context"], "The context")
                _check_parts(activity["child"])


def _apply(instance: Instance[Any], method: str, name: str, value: Any, scope: Scope) -> Result:
    if method == "fire":
        return instance.fire(name, value, scope=scope)
    result: Result = end_activity(instance, method, name, value, scope)
    return result


def _digest(snapshot: dict[str, Any]) -> str:
    return blake2b(_canonical(_digest_input(snapshot)).encode(), digest_size=8).hexdigest()


def _digest_input(snapshot: dict[str, Any]) -> list[Any]:
    children = [
        _digest_input(activity["child"])
        for activity in snapshot.get("running", ())
        if "child" in activity
    ]
    return [snapshot["states"], snapshot["status"], snapshot["context"], children]
