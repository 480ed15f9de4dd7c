"""An instance as plain data, and back. The format is stored by users, so it may only grow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

from exeunt.charts._engine import Run
from exeunt.charts._errors import ChartError, show
from exeunt.charts._family import run_child
from exeunt.charts._shapes import choice, milliseconds
from exeunt.charts._state import USUAL, Rest, Standing, Status, Wait
from exeunt.charts._step import Delay, Event, Invocation
from exeunt.charts._tree import Node
from exeunt.charts._values import detach, flatten, flatten_context, rebuild

if TYPE_CHECKING:
    from exeunt.charts._machine import Machine

FORMAT = 1
RESTORE = Event("xstate.restore")


def take(machine: Machine[Any], standing: Standing) -> dict[str, Any]:
    configuration, context, rest = standing
    snapshot = {
        "format": FORMAT,
        "machine": machine.id,
        "status": rest.status,
        "states": configuration.paths.copy(),
        "context": flatten_context(context),
    }
    if rest is not USUAL:
        snapshot["output"], snapshot["serial"] = flatten(rest.output), rest.serial
        snapshot["history"] = {h.path: [n.path for n in ns] for h, ns in rest.history.items()}
        snapshot["running"] = [_take_wait(wait) for wait in rest.waits]
    return snapshot


def _take_wait(wait: Wait) -> dict[str, Any]:
    node, item, inner = wait
    saved: dict[str, Any] = {"token": item.token, "state": node.path}
    if isinstance(item, Delay):
        index = list(node.delays).index(item.event)
        return saved | {"after": item.event, "index": index, "milliseconds": item.milliseconds}
    event = [item.step.event.type, flatten(item.step.event.payload)]
    saved |= {"invoke": item.id, "event": event, "context": flatten_context(item.step.context)}
    if inner is not None and item.machine is not None:
        saved["child"] = take(item.machine, inner)
    return saved


def restore(snapshot: Any, run: Run) -> None:
    """Work: become what `snapshot` says. Only child factories are called."""
    if not isinstance(snapshot, Mapping) or type(snapshot.get("format")) is not int:
        raise ChartError(f"{show(snapshot)} is not a snapshot. Pass what snapshot() returned.")
    if snapshot["format"] > FORMAT:
        raise ChartError(
            f"The snapshot has format {snapshot['format']}. Upgrade Exeunt to read it."
        )
    try:
        _restore(snapshot, run)
    except ChartError:
        raise
    except (AttributeError, LookupError, NameError, TypeError, ValueError, RecursionError) as error:
        raise ChartError(f"The snapshot does not fit this machine: {show(error)}") from error


def _restore(snapshot: Mapping[str, Any], run: Run) -> None:
    machine = run.machine
    if snapshot["machine"] != machine.id:
        raise ChartError(f"The snapshot is of {show(snapshot['machine'])}, not {show(machine.id)}.")
    active = {node for path in snapshot["states"] for node in _node(machine, path).lineage()}
    for node in active or {machine._tree.root}:
        wanted = {"compound": 1, "parallel": len(node.children)}.get(node.kind, 0)
        if len(active.intersection(node.states.values())) != wanted or node.kind == "history":
            where = show(node.path or node.id)
            raise ChartError(f"The snapshot's states do not fit what is now inside {where}.")
    run.configuration = machine._planner.configuration(active)
    waits = [_restore_wait(saved, run) for saved in snapshot.get("running", ())]
    history = {}
    for path, paths in snapshot.get("history", {}).items():
        if (node_of_history := machine._tree.find(path)) is not None:
            history[node_of_history] = [_node(machine, path) for path in paths]
    status = choice(snapshot["status"], "status", get_args(Status))
    output, serial = detach(snapshot.get("output")), int(snapshot.get("serial", 0))
    if status == "done" and output == snapshot["context"]:
        output = _context(machine, output)
    rest = Rest(status, output, history, tuple(filter(None, waits)), serial, run.rest.hosted)
    run.rest = USUAL if rest == USUAL else rest
    run.context, run.event = _context(machine, snapshot["context"]), RESTORE


def _restore_wait(saved: Mapping[str, Any], run: Run) -> Wait | None:
    node, token = _node(run.machine, saved["state"]), str(saved["token"])
    if node not in run.configuration.active:
        raise ValueError(f"{node.path!r} is not active")
    if "after" in saved:
        # A delay that has been edited has another event. Its timer keeps the old length.
        events = [saved["after"]] if saved["after"] in node.delays else []
        events += list(node.delays)[saved["index"] :]
        if (delay := milliseconds(saved["milliseconds"])) is None:
            raise ValueError("a timer has no length")
        return Wait(node, Delay(token, events[0], delay)) if events else None
    if (id := saved["invoke"]) not in node.invokes:
        raise ChartError(
            f"The snapshot has {show(id)} running, which the machine no longer invokes."
        )
    run.context, run.event = _context(run.machine, saved["context"]), Event(*detach(saved["event"]))
    item = run.invocation(node.invokes[id], token, id)
    if item.machine is None or run.rest.hosted:
        return Wait(node, item)
    return Wait(node, item, _restore_child(saved.get("child"), item, run))


def _restore_child(snapshot: Any, item: Invocation, run: Run) -> Standing:
    assert item.machine is not None
    if snapshot is None:
        raise ChartError(
            f"The snapshot lacks the child {show(item.id)}, which its host was running."
        )
    unborn = (item.machine._planner.nowhere, item.machine._context, USUAL)
    child = run_child(run, item, unborn, RESTORE, partial(restore, snapshot))
    return child.configuration, child.context, child.rest


def _node(machine: Machine[Any], path: str) -> Node:
    if (node := machine._tree.find(path)) is None:
        raise ChartError(f"The snapshot has the state {show(path)}, which the machine does not.")
    return node


def _context(machine: Machine[Any], saved: Any) -> Any:
    kind = type(machine._context)
    context = rebuild(kind, saved) if is_dataclass(kind) else detach(saved)
    if not isinstance(context, kind):
        raise TypeError(f"the context is not a {kind.__name__}")
    return context
