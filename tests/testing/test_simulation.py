import asyncio
import re
from pathlib import Path

import pytest

from exeunt import Actor, Killed, NoConnection, Normal, StartError, Supervisor, System
from exeunt.events import ActorExited
from exeunt.testing import OnSimulatedNode, SimulatedPanic, idle, simulated_loop, strikes
from tests.probe import Probe, forever, probe, stopped

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_last_seat.py"


def test_it_finds_a_race_that_the_plain_test_misses_and_replays_it(pytester):
    pytester.makepyfile(test_last_seat=EXAMPLE.read_text())
    output = pytester.runpytest_subprocess("-p", "no:hypothesispytest").stdout.str()
    replays = re.findall(r"It failed under seed \d+\. Replay it: pytest '(.*)' (.*)", output)
    assert 0 < len(replays) < 100 and all("::test_in_many_orders[" in test for test, _ in replays)
    assert f"{len(replays)} failed, {201 - len(replays)} passed" in output
    pytester.runpytest_subprocess(*replays[0]).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("marker", "fixture", "complaint"),
    [
        ("seeds=0", "actor_system", "*Write @pytest.mark.simulate(seeds=100)*"),
        ("seeds='ten'", "actor_system", "*Write @pytest.mark.simulate(seeds=100)*"),
        ("runs=3", "actor_system", "*Write @pytest.mark.simulate(seeds=100)*"),
        ("", "", "*so give it actor_system*"),
    ],
)
def test_a_wrong_marker_is_refused(pytester, marker, fixture, complaint):
    test = f"import pytest\n@pytest.mark.simulate({marker})\nasync def test_it({fixture}): pass"
    pytester.makepyfile(test)
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([complaint])


@pytest.mark.parametrize("handler", [Probe.note, Probe.note_async])
def test_seeds_reach_every_interleaving_but_keep_each_mailbox_in_order(handler):
    async def interleaving():
        log = []
        async with System() as system:
            for name, ref in [(name, await system.spawn(Probe.spec(log))) for name in "ab"]:
                ref.tell(handler, f"{name}1")
                ref.tell(handler, f"{name}2")
            await idle()
            return " ".join(log)

    found = set()
    for seed in range(100):
        with asyncio.Runner(loop_factory=lambda seed=seed: simulated_loop(seed)) as runner:
            found.add(runner.run(interleaving()))
    assert found == {
        *("a1 a2 b1 b2", "a1 b1 a2 b2", "a1 b1 b2 a2"),
        *("b1 b2 a1 a2", "b1 a1 b2 a2", "b1 a1 a2 b2"),
    }


@pytest.mark.simulate(seeds=5)
async def test_kills_strike_only_within_the_block_and_among_the_classes(system, events):
    class Victim(Actor):
        pass

    victim, (bystander, _) = await system.spawn(Victim.spec()), await probe(system)
    with strikes(kills=1, among=Victim):
        await bystander.ask(Probe.note, 1)
        assert await victim.wait_exit() == Killed()
    assert "struck by the simulation" in victim.explain()
    spared = await system.spawn(Victim.spec())
    await bystander.ask(Probe.note, 2)
    await idle()
    assert spared.is_alive and [event.ref for event in events.of(ActorExited)] == [victim]


@pytest.mark.simulate(seeds=5)
@pytest.mark.parametrize("handler", [Probe.do, Probe.wait])
async def test_a_panic_ends_a_turn_but_never_a_supervisors(system, handler):
    top = await system.spawn(Supervisor.spec())
    ref, log = await probe(system)
    with strikes(panics=1):
        error = await stopped(ref.ask(handler, forever))
        assert await top.ask(Supervisor.children) == []
    assert isinstance(error.__cause__, SimulatedPanic) and log == [("stop", error.reason)]


@pytest.mark.simulate(seeds=5)
async def test_panics_strike_async_handlers_but_not_where_no_code_runs(system):
    (ref, _), (quiet, _) = await probe(system), await probe(system)
    await ref.ask(Probe.note_async, "which gives it a task")
    with strikes(panics=1):
        await stopped(ref.ask(Probe.note_async, 1))
        assert await quiet.drain() == Normal()


@pytest.mark.simulate(seeds=1)
async def test_time_moves_however_many_kills_there_are(system):
    await system.spawn(Supervisor.spec(*[Probe.spec()] * 3, max_restarts=None))
    with strikes(kills=1, among=Probe):
        system.snapshot()[-1].ref.kill()
        await asyncio.sleep(1)
    assert len(system.snapshot()) == 4


async def test_bad_use_is_refused(system):
    for arguments, error, remedy in [
        ({"kills": 2}, ValueError, "from 0 to 1"),
        ({"among": "db"}, TypeError, "not a class"),
        ({"kills": 0.1}, RuntimeError, "Mark the test"),
    ]:
        with pytest.raises(error, match=remedy), strikes(**arguments):
            pass
    with pytest.raises(TypeError, match="whole number"):
        simulated_loop("7")


@pytest.mark.simulate(seeds=5)
async def test_a_simulated_node_copies_messages_and_can_be_lost(system, events):
    spec = Probe.spec().options(name="it", placement=OnSimulatedNode())
    await system.spawn(Supervisor.spec(spec))
    first, items = system.whereis("it", Probe), [1]
    echo = await first.ask(Probe.note, items)
    assert echo == items and echo is not items
    with strikes(losses=1):
        error = await stopped(first.ask(Probe.wait, forever))
    assert error.reason == NoConnection()
    assert await system.address("it", Probe).ask(Probe.note, 2) == 2


async def test_a_simulated_node_needs_a_simulation(system, events):
    events.expect_panic(RuntimeError)
    with pytest.raises(StartError, match="needs a simulation"):
        await system.spawn(Probe.spec().options(placement=OnSimulatedNode()))
