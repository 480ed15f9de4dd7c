"""A scheduler that takes each of its choices from a seed.

It only delays an actor's next step, and never reorders a mailbox or the loop's callbacks. So every
order that it makes is one that the rules allow.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, CancelledError
from math import inf
from random import Random
from typing import Any, NamedTuple, Protocol

from exeunt import DynamicSupervisor, Pool, Supervisor
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.lifecycle import signals, turns
from exeunt._runtime.lifecycle.cell import Cell
from exeunt._runtime.lifecycle.node import Node
from exeunt._runtime.lifecycle.root import walk
from exeunt._runtime.messaging.requests import BEGUN
from exeunt._runtime.runner import Runner
from exeunt._runtime.scheduler import Scheduler

# The chance that an actor lets a step go by. Many races need one party to be slow throughout.
_SLOTH = (0.0, 0.0, 0.5, 0.9)
_GOES_ON = 0.75  # the chance of one more step before the rest of the loop has its turn
_MOST_AT_ONE_INSTANT = 1000
_MAY_RUN_NO_CODE = ("", "drain", "on_exit_signal", "on_down")


class SimulatedPanic(BaseException):
    """The error of a panic that `strikes` has caused. No `@raises` or `Recorder` need list it."""


class Odds(NamedTuple):
    kills: float = 0.0
    panics: float = 0.0
    among: tuple[type[Any], ...] = ()
    losses: float = 0.0


class Losable(Protocol):
    """A simulated node."""

    def lose(self) -> None: ...


class Fate:
    """The choices of one run."""

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.odds = Odds()
        self.nodes: dict[Losable, None] = {}
        self._sloth: dict[int, float] = {}
        self._instant, self._strikes = 0.0, 0

    def happens(self, chance: float) -> bool:
        return chance > 0 and self.random.random() < chance

    def dawdles(self, cell: Cell) -> bool:
        if cell.number not in self._sloth:
            self._sloth[cell.number] = self.random.choice(_SLOTH)
        return self.happens(self._sloth[cell.number])

    def panics(self, cell: Cell) -> bool:
        """A supervisor's turns are the runtime's own code, so it is only ever killed."""
        return (
            self.happens(self.odds.panics)
            and isinstance(cell.actor, self.odds.among)
            and not isinstance(cell.actor, (Supervisor, DynamicSupervisor, Pool))
            and not cell.life.force
            and self._may_strike(cell.node)
        )

    def step(self, cell: Cell, until: float, in_task: bool) -> turns.Turn | None:
        """`turns.step`, but the handler that is next may panic as it begins."""
        if cell.serving and cell.mailbox:
            handler, _, _, request = cell.mailbox[0]
            begins = (in_task or not handler.is_async) and not (request and request._outcome)
            is_code = handler.invoke is None or handler.name not in _MAY_RUN_NO_CODE
            if begins and is_code and self.panics(cell):
                request = cell.mailbox.popleft()[3]
                if request is not None:
                    request.stage = BEGUN
                cell.busy, cell.turn, cell.request = True, handler, request
                turns.take_over(cell, None, SimulatedPanic("struck as the turn began"))
        return turns.step(cell, until, in_task)

    def may_kill(self, node: Node) -> None:
        if self.happens(self.odds.kills) and self._may_strike(node):
            living = (cell for cell, _ in walk(node.cells_at_top()) if not cell.dead)
            if victims := [cell for cell in living if issubclass(cell.table.cls, self.odds.among)]:
                victim = self.random.choice(victims)
                node.post(signals.send_kill, victim, Cause("struck by the simulation"))
        if self.nodes and self.happens(self.odds.losses) and self._may_strike(node):
            self.random.choice(list(self.nodes)).lose()

    def _may_strike(self, node: Node) -> bool:
        """A restart's own steps can be struck, so without a limit the clock might never move."""
        if (now := node.loop.time()) != self._instant:
            self._instant, self._strikes = now, 0
        self._strikes += 1
        return self._strikes <= _MOST_AT_ONE_INSTANT


def fate_of(loop: AbstractEventLoop, wanted_by: str) -> Fate:
    fate: Fate | None = getattr(loop, "_exeunt_fate", None)
    if fate is None:
        raise RuntimeError(
            f"{wanted_by} needs a simulation. Mark the test with @pytest.mark.simulate, "
            "or run it on a simulated_loop()."
        )
    return fate


class _ShuffledRunner(Runner):
    """A panic comes as a cancellation (X2), which locks and task groups know how to unwind from."""

    __slots__ = ("_fate", "_struck")

    def __init__(self, cell: Cell, *args: Any) -> None:
        super().__init__(cell, *args)
        assert isinstance(cell.node.scheduler, ShuffledScheduler)
        self._fate = cell.node.scheduler.fate
        self._step = self._fate.step
        self._struck: object = None  # the turn

    def _advance(self, thrown: BaseException | None, until: float) -> object:
        cell, fate = self._cell, self._fate
        if thrown is None and fate.dawdles(cell):
            return None
        fate.may_kill(cell.node)
        struck = self.turn is not None and self.turn is self._struck
        if struck and thrown is not None and not cell.life.force:
            self.task.uncancel()
        awaited = super()._advance(thrown, until)
        if self.turn is not None and self.turn is not self._struck and fate.panics(cell):
            self._struck = self.turn
            self.task.cancel()
        return awaited

    def _end(self, result: object, error: BaseException | None) -> None:
        struck = self.turn is self._struck and not self._cell.life.force
        if struck and isinstance(error, CancelledError):
            error = SimulatedPanic("struck at an await").with_traceback(error.__traceback__)
        super()._end(result, error)


class ShuffledScheduler(Scheduler):
    """The real clock is still read, but each deadline is either long past or never comes."""

    __slots__ = ("fate",)

    slice = -inf
    runner = _ShuffledRunner

    def __init__(self, node: Node, fate: Fate) -> None:
        self.fate = fate
        super().__init__(node)

    @property
    def until(self) -> float:
        """Decides whether a waiter runs a step on the spot. That would dodge a strike."""
        odds = self.fate.odds
        return (
            inf
            if not (odds.kills or odds.panics or odds.losses) and self.fate.happens(0.5)
            else 0.0
        )

    @until.setter
    def until(self, value: float) -> None:
        pass

    def random(self) -> float:
        return self.fate.random.random()

    def overran(self, cell: Cell, late: float) -> None:
        pass

    def _next(self) -> Cell | None:
        ready, fate = self.ready, self.fate
        while ready and fate.happens(_GOES_ON):
            ready.rotate(fate.random.randrange(len(ready)))
            if not fate.dawdles(ready[0]):
                return ready.popleft()
        return None

    def _take_steps(self) -> None:
        while cell := self._next():
            cell.queued = False
            if not cell.busy and cell.context is not None:
                self.fate.may_kill(self._node)
                self.current = cell
                cell.context.run(self.fate.step, cell, 0.0, False)
