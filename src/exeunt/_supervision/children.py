"""What every kind of supervisor does with its children."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

from exeunt._rules.checks import check_count, check_seconds
from exeunt._rules.reasons import GAVE_UP, ExitReason, Failure, Shutdown
from exeunt._rules.restart import Intensity
from exeunt._runtime import (
    ActorStuck,
    Cause,
    Cell,
    Context,
    NameTaken,
    Ref,
    Spec,
    StartAborted,
    StartError,
    check_id,
    explanations,
    seconds,
    show,
    signals,
)
from exeunt._supervision.child import Child, id_of

START_ERRORS = (StartError, NameTaken, ActorStuck)


def check_intensity(max_restarts: int | None, period: float) -> None:
    check_count("max_restarts", max_restarts, least=0, none=True)
    check_seconds("period", period, zero=False)


class Children:
    """Kept apart from the supervisor itself, whose attributes belong to its subclasses."""

    def __init__(self, ctx: Context[Any], max_restarts: int | None, period: float) -> None:
        self.ctx = ctx
        self.cell = ctx._cell
        self.children: dict[Hashable, Child] = {}
        self._intensity = Intensity(max_restarts, period)
        self._unnamed = 0
        self._on_exit = self.child_exited  # one bound method for all the children
        ctx.on_release(self.pass_buffers_up)

    def child_exited(self, child: Child, cell: Cell) -> None:
        """Called at the publication of a child that had started."""
        raise NotImplementedError

    def new_child(self, spec: Spec[Any]) -> Child:
        id = id_of(spec)
        while id is None or (id in self.children and id_of(spec) is None):
            self._unnamed += 1
            id = f"{spec._table.cls.__name__}-{self._unnamed}"
        return Child(self.cell, id, spec, self._on_exit)

    def find(self, key: Hashable) -> Child | None:
        """The child that has this id, or whose latest actor this ref is."""
        check_id(key)
        record = key._target.record if isinstance(key, Ref) else None
        if isinstance(record, Child) and self.children.get(record.id) is record:
            return record
        return self.children.get(key)

    def allows_restart(self, child: Child) -> bool:
        """Count a restart. If it is one too many, give up."""
        intensity = self._intensity
        if intensity.allows(self.cell.node.loop.time()):
            return True
        count = (intensity.max_restarts or 0) + 1
        restarts = f"{count} restart{'s' * (count > 1)}"
        why = Cause("{} in {}", restarts, seconds(intensity.period), earlier=child.why)
        self.end(GAVE_UP, "gave up", why)
        return False

    def end_as_stuck(self, predecessor: Cell) -> None:
        why = Cause("{} is stuck", str(predecessor), earlier=explanations.cause_chain(predecessor))
        self.end(Failure("stuck"), "could not replace a child", why)

    def end(self, reason: ExitReason, what: str, why: Cause | None) -> None:
        signals.stop(self.cell, reason, Cause(what, earlier=why))

    def abort_start(self, child: Child) -> NoReturn:
        why = Cause("its child {} failed to start", show(child.id), earlier=child.why)
        error = StartAborted(f"{self.cell}: {why}", reason=Shutdown("failed_to_start_child"))
        raise error._because(why)

    def pass_buffers_up(self) -> None:
        for child in self.children.values():
            if child.buffers:
                child.pass_buffers_up()
