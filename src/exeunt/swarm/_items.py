"""A task as an item of the store.

Format 1 has a fixed set of keys, since its first reader refuses any other. So an unfinished task
keeps the fields in `_WHILE_UNFINISHED` in place of the result that it has not yet, and output that
was cut has one character more than a task shows.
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
    """Each field is within its own limit, so whatever they come to together can be stored."""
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
