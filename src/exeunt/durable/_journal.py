"""One instance's steps in its stream: each is recorded as its input, and recovered by replay.

A record is `{"do": [method, ...], "states": [...], "digest": "...", "due": {token: time}}`, where
the digest is of the snapshot's states and contexts, and `due` is by the wall clock. A checkpoint is
a snapshot. An item is an effect that is still to be carried out: `[step, index, effect]`.

A step that starts or ends a timer or an invoke has a checkpoint, since a replay under a changed
machine would give their tokens to others.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from exeunt._hosting import conclude
from exeunt.charts import ChartError, Instance, Machine, Result, Scope, StepError
from exeunt.durable._due import match_times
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
# A step's write, with the instance, the number, the timers and the items that it makes true.
Pending = tuple[asyncio.Future[None], Instance[Any], int, dict[str, float], dict[str, Any]]

_canonical = json.JSONEncoder(allow_nan=False, sort_keys=True, separators=(",", ":")).encode
_SCALARS = frozenset({type(None), bool, int, str})


class RecoveryError(Exception):
    """What is stored does not fit the machine. Nothing was changed."""


class Journal:
    """`instance` is what is on disk, and `tip` what will be once the writes under way are done.

    A step need not wait for the one before it: if that write fails, the store refuses this one.
    """

    instance: Instance[Any]
    tip: Instance[Any]

    def __init__(self, stream: Stream, id: str, machine: Machine[Any], every: int) -> None:
        self.stream = stream
        self.step = self._tip_step = -1
        self.due: dict[str, float] = {}
        self._tip_due = self.due
        self._checkpointed: list[str] = []  # the tokens in the last checkpoint
        self.outbox: dict[str, Any] = {}  # by the items' keys, in order
        self._id = id
        self._machine = machine
        self._every = every

    async def recover(self, scope: Scope) -> bool:
        """Returns whether there was anything."""
        checkpoint, records = await self.stream.read()
        if records:
            items = await self.stream.items()
            due: dict[str, float] = {}
            self.instance = self.tip = self._replay(checkpoint, records, scope, due)
            self.step = self._tip_step = max(records)
            self.due = self._tip_due = due
            self._checkpointed = _tokens(checkpoint)
            self.outbox = {key: items[key][2] for key in sorted(items, key=lambda k: items[k][:2])}
        return bool(records)

    async def at(self, step: int, scope: Scope) -> Instance[Any]:
        return self._replay(*await self.stream.read(step), scope, {})

    def begin(self, instance: Instance[Any]) -> Pending:
        return self._write(instance, ["start"], instance.initial_effects, None)

    def take(self, input: Input, scope: Scope, key: str | None) -> tuple[Result, Pending]:
        instance, (method, name, value) = self.tip.__copy__(), input
        if type(value) not in _SCALARS:  # a callback may change it, and the record must not
            value = json.loads(json.dumps(value))
        result = _apply(instance, method, name, value, scope)
        return result, self._write(instance, input, result.effects, key)

    def commit(self, pending: Pending) -> None:
        """Its write is done."""
        _, self.instance, self.step, self.due, items = pending
        for name, item in items.items():
            self.outbox[name] = item[2]

    async def checkpoint(self) -> None:
        await self.stream.write(checkpoint=(self._tip_step, CheckedDict(self.tip.snapshot())))

    def _write(
        self, instance: Instance[Any], input: Input, effects: Sequence[Any], key: str | None
    ) -> Pending:
        step, snapshot = self._tip_step + 1, _storable_snapshot(instance)
        record = CheckedDict(do=input, states=snapshot["states"], digest=_digest(snapshot))
        due, items = {}, {}
        if snapshot.get("running"):
            now, known = time.time(), self._tip_due
            due = {
                t.token: known.get(t.token, now + t.milliseconds / 1000) for t in instance.timers
            }
            record["due"] = due
        for index, effect in enumerate(effects):
            items[f"{step}:{index}"] = CheckedList([step, index, as_json(effect, "An effect")])
        tokens = _tokens(snapshot)
        can_replay = step % self._every and tokens == self._checkpointed
        checkpoint = None if can_replay else (step, CheckedDict(snapshot))
        written = self.stream.write(
            record=(step, record), key=key, checkpoint=checkpoint, put=items
        )
        self.tip, self._tip_step, self._tip_due = instance, step, due
        self._checkpointed = tokens
        return written, instance, step, due, items

    def _replay(
        self, checkpoint: Any, records: dict[int, Any], scope: Scope, due: dict[str, float]
    ) -> Instance[Any]:
        """`due` is given the times of the timers that are running at the end."""
        first, *later = records
        step = first
        try:
            instance = self._machine.restore(checkpoint, scope=scope)
            times, seen = dict(records[first].get("due", {})), _lengths(instance)
            for step in later:
                record = records[step]
                for state in record["states"]:
                    instance.matches(state)  # which refuses one that the machine no longer has
                method, name, value = record["do"]
                _apply(instance, method, name, value, scope)
                if _digest(instance.snapshot()) != record["digest"]:
                    raise self._diverged(step, record["states"], instance.states)
                before, seen = seen, _lengths(instance)
                if started := {token: seen[token] for token in seen if token not in before}:
                    earlier = records[step - 1].get("due", {})
                    stored = {k: at for k, at in record.get("due", {}).items() if k not in earlier}
                    found = match_times(stored, started, now := time.time())
                    times |= {token: found.get(token, now + started[token]) for token in started}
            due |= {token: times[token] for token in seen if token in times}
        except (ChartError, StepError, TypeError) as error:
            advice = " A replay has the scope that open() was given." * isinstance(error, StepError)
            raise RecoveryError(
                f"{self._id!r} cannot be recovered at step {step}. {error}{advice}"
            ) from error
        return instance

    def _diverged(self, step: int, recorded: list[str], reached: list[str]) -> RecoveryError:
        how = f"ends in {reached}, and not in {recorded}"
        return RecoveryError(
            f"The replay of step {step} of {self._id!r} "
            f"{how if recorded != reached else 'gives another context than it did'}. Has the "
            "machine changed, or does a callback depend on the scope, the time or chance? Open it "
            "with the machine that wrote it, and call checkpoint()."
        )


def _storable_snapshot(instance: Instance[Any]) -> dict[str, Any]:
    check_bounds(instance.context, "The context")  # first, since a snapshot copies it
    try:
        snapshot = instance.snapshot()
    except RecursionError:
        raise Unstorable("A child's context cannot be stored, since it is too deep.") from None
    _check_parts(snapshot)
    return snapshot


def _check_parts(snapshot: dict[str, Any]) -> None:
    check_exact(snapshot["context"], "The context")
    if "running" in snapshot:
        check_exact(snapshot["output"], "The output")
        for wait in snapshot["running"]:
            if "invoke" in wait:
                check_exact(wait["context"], "The context")
                check_exact(wait["event"][1], "The payload or input that an invoke began with")
            if "child" in wait:
                _check_parts(wait["child"])


def _tokens(snapshot: dict[str, Any]) -> list[str]:
    """Those of its timers and invokes, and its children's."""
    tokens = []
    for wait in snapshot.get("running", ()):
        tokens.append(token := wait["token"])
        if "child" in wait:
            tokens += (f"{token}/{inner}" for inner in _tokens(wait["child"]))
    return tokens


def _lengths(instance: Instance[Any]) -> dict[str, float]:
    return {timer.token: timer.milliseconds / 1000 for timer in instance.timers}


def _apply(instance: Instance[Any], method: str, name: str, value: Any, scope: Scope) -> Result:
    if method == "fire":
        return instance.fire(name, value, scope=scope)
    result: Result = conclude(instance, method, name, value, scope)
    return result


def _digest(snapshot: dict[str, Any]) -> str:
    return blake2b(_canonical(_essence(snapshot)).encode(), digest_size=8).hexdigest()


def _essence(snapshot: dict[str, Any]) -> list[Any]:
    children = [_essence(wait["child"]) for wait in snapshot.get("running", ()) if "child" in wait]
    return [snapshot["states"], snapshot["status"], snapshot["context"], children]
