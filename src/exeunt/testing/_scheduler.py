"""A scheduler that takes each of its choices from a seed.

It only delays an actor's next step, and never reorders a mailbox or the loop's callbacks. So every
order that it makes is one that the rules allow.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop, CancelledError
from collections import deque
from random import Random
from typing import Any, NamedTuple, Protocol

from exeunt import DynamicSupervisor, Pool, Supervisor
from exeunt._runtime import Cause, Cell, Message, Node, signals, walk

# Each actor draws one of these as its chance of being passed over for a step. It keeps that, since
# many races need one party to be slow throughout.
_SKIP_RATES = (0.0, 0.0, 0.5, 0.9)
_CONTINUE_RATE = 0.75  # the chance of one more step before the rest of the loop has its turn
_MOST_AT_ONE_INSTANT = 1000  # strikes
_MAY_RUN_NO_CODE = ("", "drain", "on_exit_signal", "on_down")


class SimulatedPanic(BaseException):
    """The error of a panic that `strikes` has caused. No `@raises` or `Recorder` need list it."""


class FaultRates(NamedTuple):
    """The arguments of the `strikes()` block that is in force."""

    kills: float = 0.0
    panics: float = 0.0
    among: tuple[type[Any], ...] = ()
    losses: float = 0.0


class SimulatedNode(Protocol):
    """A node that `strikes(losses=...)` can cut off."""

    def lose(self) -> None: ...


class SeededScheduler:
    """Makes every random choice of one run. It is the `Simulation` of each node on its loop."""

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.rates = FaultRates()
        self.nodes: dict[SimulatedNode, None] = {}
        self._skip_rates: dict[int, float] = {}
        self._instant, self._strikes = 0.0, 0
        self._struck: dict[Cell, object] = {}  # the coroutines that are unwinding from a panic

    def happens(self, chance: float) -> bool:
        return chance > 0 and self.random.random() < chance

    def skips_step(self, cell: Cell) -> bool:
        if cell.number not in self._skip_rates:
            self._skip_rates[cell.number] = self.random.choice(_SKIP_RATES)
        return self.happens(self._skip_rates[cell.number])

    def panics(self, cell: Cell) -> bool:
        """Whether to inject a panic now. Never in a supervisor, whose turns are runtime code."""
        return (
            self.happens(self.rates.panics)
            and isinstance(cell.actor, self.rates.among)
            and not isinstance(cell.actor, (Supervisor, DynamicSupervisor, Pool))
            and not cell.life.force
            and self._may_strike(cell.node)
        )

    def choose(self, ready: deque[Cell]) -> Cell | None:
        while ready and self.happens(_CONTINUE_RATE):
            ready.rotate(self.random.randrange(len(ready)))
            cell = ready[0]
            if cell.busy or cell.context is None:
                return ready.popleft()
            if not self.skips_step(cell):
                self.may_kill(cell.node)
                return ready.popleft()
        return None

    def has_time(self) -> bool:
        """Whether to run on the spot. Never while faults are injected, since that skips them."""
        rates = self.rates
        return not (rates.kills or rates.panics or rates.losses) and self.happens(0.5)

    def delays(self, cell: Cell) -> bool:
        if self.skips_step(cell):
            return True
        self.may_kill(cell.node)
        return False

    def turn_begins(self, cell: Cell, message: Message) -> None:
        handler = message[0]
        is_code = handler.is_ordinary or handler.name not in _MAY_RUN_NO_CODE
        if cell.serving and is_code and self.panics(cell):
            raise SimulatedPanic("struck as the turn began")

    def turn_suspended(self, cell: Cell, coroutine: object) -> None:
        """Perhaps inject a panic, as a cancellation (X2), so locks and task groups can unwind."""
        if cell.runner and self._struck.get(cell) is not coroutine and self.panics(cell):
            self._struck[cell] = coroutine
            cell.runner.task.cancel()

    def turn_cancelled(self, cell: Cell, coroutine: object) -> None:
        if cell.runner and self._struck.get(cell) is coroutine and not cell.life.force:
            cell.runner.task.uncancel()

    def turn_raised(self, cell: Cell, coroutine: object, error: BaseException) -> BaseException:
        struck = self._struck.pop(cell, None) is coroutine and not cell.life.force
        if struck and isinstance(error, CancelledError):
            return SimulatedPanic("struck at an await").with_traceback(error.__traceback__)
        return error

    def jitter(self) -> float:
        return self.random.random()

    def may_kill(self, node: Node) -> None:
        if self.happens(self.rates.kills) and self._may_strike(node):
            living = (cell for cell, _ in walk(node.cells_at_top()) if not cell.dead)
            if victims := [cell for cell in living if issubclass(cell.table.cls, self.rates.among)]:
                victim = self.random.choice(victims)
                node.post(signals.send_kill, victim, Cause("struck by the simulation"))
        if self.nodes and self.happens(self.rates.losses) and self._may_strike(node):
            self.random.choice(list(self.nodes)).lose()

    def _may_strike(self, node: Node) -> bool:
        """Count a strike against the limit for this instant of virtual time.

        A restart's own steps can be struck, so without a limit the clock might never move.
        """
        if (now := node.loop.time()) != self._instant:
            self._instant, self._strikes = now, 0
        self._strikes += 1
        return self._strikes <= _MOST_AT_ONE_INSTANT


def scheduler_of(loop: AbstractEventLoop, wanted_by: str) -> SeededScheduler:
    scheduler: SeededScheduler | None = getattr(loop, "_exeunt_simulation", None)
    if scheduler is None:
        raise RuntimeError(
            f"{wanted_by} needs a simulation. Mark the test with @pytest.mark.simulate, "
            "or run it on a simulated_loop()."
        )
    return scheduler
