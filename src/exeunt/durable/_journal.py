"""One instance's steps in its stream: each is recorded as its input, and recovered by replay.

A record is `{"do": [method, ...], "states": [...], "digest": "...", "due": {token: time}}`, where
the digest is of the snapshot's states and contexts, and `due` is by the wall clock. A checkpoint is
a snapshot. An item is an effect that is still to be carried out: `[step, index, effect]`.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Sequence
from hashlib import blake2b
from math import isfinite
from typing import Any

from exeunt._hosting import conclude
from exeunt.charts import ChartError, Instance, Machine, Result, Scope, StepError
from exeunt.store import Stream

Input = list[Any]
# A step's write, with the instance, the number, the timers and the items that it makes true.
Pending = tuple[asyncio.Future[None], Instance[Any], int, dict[str, float], dict[str, Any]]

_to_json = json.JSONEncoder(allow_nan=False).encode
_canonical = json.JSONEncoder(allow_nan=False, sort_keys=True, separators=(",", ":")).encode
_SCALARS = frozenset({type(None), bool, int, str})
_DEEPEST = 200
_TEXT = frozenset({str})


class RecoveryError(Exception):
    """What is stored does not fit the machine. Nothing was changed."""


class NotJson(TypeError):
    """A value would not be read back as it was written."""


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
        self.outbox: dict[str, Any] = {}  # by the items' keys, in order
        self._id = id
        self._machine = machine
        self._every = every

    async def recover(self, scope: Scope) -> bool:
        """Returns whether there was anything."""
        checkpoint, records = await self.stream.read()
        if records:
            items = await self.stream.items()
            self.instance = self.tip = self._replay(checkpoint, records, scope)
            self.step = self._tip_step = max(records)
            self.due = self._tip_due = records[self.step].get("due", {})
            self.outbox = {key: items[key][2] for key in sorted(items, key=lambda k: items[k][:2])}
        return bool(records)

    async def at(self, step: int, scope: Scope) -> Instance[Any]:
        return self._replay(*await self.stream.read(step), scope)

    def begin(self, instance: Instance[Any]) -> Pending:
        return self._write(instance, ["start"], instance.initial_effects, None)

    def take(self, input: Input, scope: Scope, key: str | None) -> tuple[Result, Pending]:
        instance, (method, name, value) = self.tip.__copy__(), input
        if type(value) not in _SCALARS:  # a callback may change it, and the record must not
            value = as_json(value, "The payload")
        result = _apply(instance, method, name, value, scope)
        return result, self._write(instance, input, result.effects, key)

    def commit(self, pending: Pending) -> None:
        """Its write is done."""
        _, self.instance, self.step, self.due, items = pending
        for name, item in items.items():
            self.outbox[name] = item[2]

    async def checkpoint(self) -> None:
        await self.stream.write(checkpoint=(self._tip_step, self.tip.snapshot()))

    def _write(
        self, instance: Instance[Any], input: Input, effects: Sequence[Any], key: str | None
    ) -> Pending:
        step, snapshot = self._tip_step + 1, instance.snapshot()
        _check_exact(snapshot if "running" in snapshot else snapshot["context"])
        record = {"do": input, "states": snapshot["states"], "digest": _digest(snapshot)}
        due, items = {}, {}
        if snapshot.get("running"):
            now, known = time.time(), self._tip_due
            due = {
                t.token: known.get(t.token, now + t.milliseconds / 1000) for t in instance.timers
            }
            record["due"] = due
        for index, effect in enumerate(effects):
            items[f"{step}:{index}"] = [step, index, as_json(effect, "An effect")]
        checkpoint = None if step % self._every else (step, snapshot)
        written = self.stream.write(
            record=(step, record), key=key, checkpoint=checkpoint, put=items
        )
        self.tip, self._tip_step, self._tip_due = instance, step, due
        return written, instance, step, due, items

    def _replay(self, checkpoint: Any, records: dict[int, Any], scope: Scope) -> Instance[Any]:
        first, *later = records
        step = first
        try:
            instance = self._machine.restore(checkpoint, scope=scope)
            for step in later:
                record = records[step]
                for state in record["states"]:
                    instance.matches(state)  # which refuses one that the machine no longer has
                method, name, value = record["do"]
                _apply(instance, method, name, value, scope)
                if _digest(instance.snapshot()) != record["digest"]:
                    raise self._diverged(step, record["states"], instance.states)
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


def as_json(value: Any, what: str) -> Any:
    """A copy, as it would be read back."""
    if type(value) in _SCALARS:
        return value
    try:
        return json.loads(_to_json(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise NotJson(f"{what} cannot be stored, since it is not JSON: {error}") from None


def _check_exact(snapshot: dict[str, Any]) -> None:
    """A tuple, a `Counter` or an enum could be written, but would be read back as another type."""
    pending: list[tuple[Any, int]] = [(snapshot, 0)]
    while pending:
        value, depth = pending.pop()
        kind = type(value)
        if kind is dict and _TEXT.issuperset(map(type, value)):
            value = value.values()
        elif kind in _SCALARS or (kind is float and isfinite(value)):
            continue
        elif kind is not list:
            raise NotJson(f"The context cannot be stored, since {value!r:.200} is not plain JSON.")
        if depth > _DEEPEST:
            raise NotJson(f"The context cannot be stored, since it is nested over {_DEEPEST} deep.")
        if not _SCALARS.issuperset(map(type, value)):
            pending += ((item, depth + 1) for item in value)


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
