"""Whatever a program does, and in whatever order, every ending must be accounted for."""

import asyncio
import logging
import os
import traceback
from collections import Counter
from contextlib import nullcontext
from random import Random

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from exeunt import (
    ActorStopped,
    AskTimeout,
    ChildError,
    Deadlock,
    DynamicSupervisor,
    NameTaken,
    StartError,
    Supervisor,
    System,
)
from exeunt.events import ActorExited, ActorStarted
from exeunt.testing import Recorder, simulated_loop, strikes, virtual_loop
from tests.conftest import LOOPS
from tests.probe import Boom, Probe
from tests.runtime.programs import Program

BATCH = 100
BATCHES = range(int(os.environ.get("EXEUNT_PROGRAMS", "400")) // BATCH)
STEPS = 30
REFUSALS = (ActorStopped, AskTimeout, ChildError, Deadlock, NameTaken, StartError)

# The choices are drawn beforehand, since an actor would take Hypothesis's signals for panics.
TAPES = st.binary(min_size=400, max_size=400)
ODDS = st.sampled_from([0, 0.005, 0.03])


async def play(tape, **odds):
    """Run one program, check it, and return what happened."""
    async with System() as system:
        events, program = Recorder(system), Program(system, tape)
        events.expect_panic(Boom, *REFUSALS)
        program.refs.append(await system.spawn(Probe.spec()))
        for cls in (Supervisor, DynamicSupervisor):
            program.supervisors.append(top := await system.spawn(cls.spec(max_restarts=20)))
            program.replies.append(top.ask(Supervisor.start_child, program.tree()))
        with strikes(**odds) if odds else nullcontext():
            for _ in range(STEPS):
                if system.snapshot():
                    program.from_outside()
                await asyncio.sleep(program.pick(0, 0, 0, 0.1, 2))
            await system.shutdown()

    async with asyncio.timeout(0.001):
        outcomes = await asyncio.gather(*program.replies, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    assert all(isinstance(error, (*REFUSALS, asyncio.CancelledError)) for error in errors), errors
    exits = Counter(event.ref for event in events.of(ActorExited))
    assert set(exits.values()) == {1}
    assert set(exits) >= {*program.refs, *(event.ref for event in events.of(ActorStarted))}
    assert program.released == program.acquired and set(program.stops.values()) <= {1}
    assert not system.snapshot() and not events.unexpected_panics()
    assert not any(system.address(name, Probe).tell(Probe.note, 1) for name in program.names)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    return [repr(event) for event in events.events]


@pytest.fixture
def run(monkeypatch):
    """Runs a coroutine on a new loop, and fails if the runtime or the loop reports a fault."""
    faults = []
    log = logging.getLogger("exeunt")
    monkeypatch.setattr(log, "disabled", True)
    monkeypatch.setattr(log, "exception", lambda *args: faults.append(traceback.format_exc()))

    def run(loop, coroutine):
        faults.clear()
        loop.set_exception_handler(lambda _, context: faults.append(context))
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            result = runner.run(coroutine)
        assert faults == []
        return result

    return run


def many(number):
    quiet = list(HealthCheck)
    configured = settings(
        max_examples=BATCH, deadline=None, database=None, suppress_health_check=quiet
    )
    return lambda test: seed(number)(configured(test))


@pytest.mark.parametrize("batch", BATCHES)
def test_every_ending_is_accounted_for_under_simulation(run, batch):
    factory = list(LOOPS.values())[batch % len(LOOPS)]

    @many(batch)
    @given(tape=TAPES, order=st.integers(0, 2**32), kills=ODDS, panics=ODDS)
    def check(tape, order, kills, panics):
        run(simulated_loop(order, factory), play(tape, kills=kills, panics=panics))

    check()


def test_every_ending_is_accounted_for_in_the_usual_order(run, loop_name):
    @many(-1)
    @given(tape=TAPES)
    def check(tape):
        run(virtual_loop(LOOPS[loop_name]), play(tape))

    check()


@pytest.mark.parametrize("order", range(20))
def test_a_seed_replays_a_program_exactly(run, order):
    tape = Random(order).randbytes(400)
    first, again, other = (
        run(simulated_loop(seed), play(tape, kills=0.03, panics=0.03))
        for seed in (order, order, order + 1)
    )
    assert first == again != other
