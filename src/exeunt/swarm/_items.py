"""Converts a task to an item of the store, and back.

An item has the same keys as in format 1. So an unfinished task, which has no result yet, stores the
fields in `_WHILE_UNFINISHED` under "result". And truncation has no flag: output that was cut is
stored with one character more than a task shows.
"""

from __future__ import annotations

from typing import Any

from exeunt.store._values import CheckedDict
from exeunt.swarm._table import TaskEntry
from exeunt.swarm._task import UNFINISHED, Tail

_KEYS = (
    *("id", "team", "agent", "text", "number", "seat", "status", "result", "error", "attempts"),
    *("note", "predecessor", "successor", "previous_output", "inbox", "lingers", "stuck_in"),
    "output",
)
_WHILE_UNFINISHED = ("handoffs", "mark", "is_cancelled")


def to_item(entry: TaskEntry, changes: dict[str, Any]) -> dict[str, Any]:
    """The item for `entry` with `changes` applied.

    Each field has been checked against its own limit, so the store's limit is not applied to the
    whole.
    """
    item = CheckedDict({name: getattr(entry, name) for name in (*_KEYS, *_WHILE_UNFINISHED)})
    item.update(changes)
    extras = {name: value for name in _WHILE_UNFINISHED if (value := item.pop(name))}
    if item["status"] in UNFINISHED:
        item["result"] = extras or None
    item["output"] = item["output"].kept()
    return item


def to_entry(item: dict[str, Any]) -> TaskEntry:
    fields: dict[str, Any] = item | {"output": Tail(item["output"]), "inbox": tuple(item["inbox"])}
    if item["status"] in UNFINISHED:
        fields |= {"result": None} | (item["result"] or {})
    return TaskEntry(**fields)
