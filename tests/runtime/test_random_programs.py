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
    Shutdown,
    StartError,
    Supervisor,
    System,
)
from exeunt.events import ActorExited, ActorStarted
from exeunt.testing import OnSimulatedNode, Recorder, simulated_loop, strikes, virtual_loop
from tests.conftest import LOOPS
from tests.probe import Boom, Probe
from tests.runtime import promises
from tests.runtime.programs import Player, Program

BATCH = 100
BATCHES = range(int(os.environ.get("EXEUNT_PROGRAMS", "400")) // BATCH)
PLACED_BATCHES = range(int(os.environ.get("EXEUNT_PLACED_PROGRAMS", "200")) // BATCH)
STEPS = 30
EVERY_GRACE = 120
REFUSALS = (ActorStopped, AskTimeout, ChildError, Deadlock, NameTaken, StartError)

# The choices are drawn beforehand, since an actor would take Hypothesis's signals for panics.
TAPES = st.binary(min_size=600, max_size=600)
ODDS = st.sampled_from([0, 0.005, 0.03])


async def play(tape, placed=False, **odds):
    """Run one program, check it, and return what happened."""
    async with System() as system:
        events, program = Recorder(system), Program(system, tape, placed)
        events.expect_panic(Boom, *REFUSALS)
        with promises.family_ties() as parents, promises.struck_letters_counted():
            await set_the_stage(system, program)
            with strikes(**odds) if odds else nullcontext():
                for _ in range(STEPS):
                    if system.snapshot():
                        program.from_outside()
                    await asyncio.sleep(program.pick(0, 0, 0, 0.1, 2))
                    assert promises.stray_deadlines(system._node) == []
                if program.pick(False, True):  # or else the end comes in the thick of it
                    await asyncio.sleep(EVERY_GRACE)
                assert not (harmed := promises.harmed_bystanders(program, events, parents)), harmed
                await (stop_all(system) if program.pick(False, True) else system.shutdown())

    async with asyncio.timeout(31):  # which a reader may stall for
        await asyncio.wait([*program.readers, asyncio.create_task(asyncio.sleep(0))])
    assert all(reader.cancelled() or not reader.exception() for reader in program.readers)
    assert not (misread := promises.misread_streams(program)), misread
    exited = [event.ref for event in events.of(ActorExited)]
    lost_a_node = any(promises.NODE_LOST in ref.explain() for ref in exited)
    lost, repeated = promises.unaccounted_messages(program, events, lost_a_node)
    assert lost == [] and repeated == []
    async with asyncio.timeout(0.001):
        outcomes = await asyncio.gather(*program.replies, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    assert all(isinstance(error, (*REFUSALS, asyncio.CancelledError)) for error in errors), errors
    exits = Counter(exited)
    assert set(exits.values()) == {1}
    assert set(exits) >= {event.ref for event in events.of(ActorStarted)}
    assert set(exits) >= set(program.refs) or lost_a_node
    assert program.released == program.acquired and set(program.stops.values()) <= {1}
    assert not system.snapshot() and not events.unexpected_panics()
    assert not any(system.address(name, Probe).tell(Probe.note, 1) for name in program.names)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    return [repr(event) for event in events.events]


async def set_the_stage(system, program):
    program.refs.append(first := await system.spawn(Player.spec()))
    program.known[system].append(first)
    for placement in (None, OnSimulatedNode() if program.placed else None):
        spec = DynamicSupervisor.spec(max_restarts=None).options(placement=placement)
        program.shelters.append(shelter := await system.spawn(spec))
        await shelter.ask(Supervisor.start_child, Player.spec())  # a bystander
    for cls in (Supervisor, DynamicSupervisor):
        program.supervisors.append(top := await system.spawn(cls.spec(max_restarts=20)))
        program.replies.append(top.ask(Supervisor.start_child, program.tree()))


async def stop_all(system):
    """Unlike a shutdown, this leaves the alarms to be looked at."""
    while tops := [actor.ref for actor in system.snapshot() if actor.parent is None]:
        for ref in tops:
            ref.stop(Shutdown())
        await asyncio.gather(*(ref.wait_settled() for ref in tops))
    await asyncio.sleep(0.2)  # for a ping, and the clocks of requests that have been answered
    assert promises.alarms_of(system._node) == []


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


@pytest.mark.parametrize("batch", PLACED_BATCHES)
def test_every_ending_is_accounted_for_on_placed_nodes(run, batch):
    """Its tapes are plain seeds, since every byte matters and so little can be shrunk."""
    factory = list(LOOPS.values())[batch % len(LOOPS)]
    for number in range(batch * BATCH, (batch + 1) * BATCH):
        print("program", number)
        run(simulated_loop(number, factory), play_placed(number))


def play_placed(number):
    chance = Random(number)
    odds = {name: chance.choice([0, 0, 0.005, 0.03]) for name in ("kills", "panics")}
    return play(chance.randbytes(600), True, losses=chance.choice([0, 0, 0.005]), **odds)


def test_every_ending_is_accounted_for_in_the_usual_order(run, loop_name):
    @many(-1)
    @given(tape=TAPES)
    def check(tape):
        run(virtual_loop(LOOPS[loop_name]), play(tape))

    check()


@pytest.mark.parametrize("order", range(20))
def test_a_seed_replays_a_program_exactly(run, order):
    tape, placed = Random(order).randbytes(400), order % 2 == 1
    first, again, other = (
        run(simulated_loop(seed), play(tape, placed, kills=0.03, panics=0.03, losses=0.005))
        for seed in (order, order, order + 1)
    )
    assert first == again != other
