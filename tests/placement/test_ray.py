"""What is special to Ray: scheduling, and machines that vanish or fall silent."""

import asyncio
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from exeunt import AskTimeout, Killed, NoConnection, Supervisor
from exeunt.events import ChildRestarted
from exeunt.futures import Executor, TaskTimeout
from tests.cli.test_inspect import rows, until
from tests.futures import calls
from tests.placement.cast import do, wait, whereabouts
from tests.placement.machine import ended, is_running, suspended
from tests.probe import Probe, forever, stopped
from tests.ray_cluster import add_node
from tests.test_otel import Telemetry

pytestmark = pytest.mark.ray


def on_ray(**options):
    from exeunt.ray import OnRay

    return OnRay(**options)


def machine_of(ref):
    return do(ref, lambda _: __import__("ray").get_runtime_context().get_node_id())


def python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=-1, text=True)


async def test_a_child_restarts_elsewhere_once_ray_has_declared_its_machine_dead(
    system, events, ray_nodes
):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    doomed = add_node(ray_nodes)
    there = NodeAffinitySchedulingStrategy(doomed.node_id, soft=True)
    spec = Probe.spec().options(name="it", placement=on_ray(scheduling_strategy=there))
    await system.spawn(Supervisor.spec(spec))
    address = system.address("it", Probe)
    assert await machine_of(address) == doomed.node_id
    pending = wait(address, forever)
    ray_nodes.remove_node(doomed, allow_graceful=False)
    assert (await stopped(pending)).reason == NoConnection()
    assert doomed.node_id not in [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    assert (await events.wait_for(ChildRestarted)).reason == NoConnection()
    assert await machine_of(address) != doomed.node_id


async def test_a_silent_machine_is_not_a_dead_one(system, ray_nodes):
    [second] = ray_nodes.worker_nodes
    raylet = second.all_processes["raylet"][0].process.pid
    placement = on_ray(resources={"second": 1})
    ref = await system.spawn(Probe.spec().options(placement=placement, shutdown_timeout=0.1))
    pid, _ = await do(ref, whereabouts)
    with suspended(raylet, pid):
        ref.tell(Probe.note, "kept")
        with pytest.raises(AskTimeout):
            await ref.with_timeout(1).ask(Probe.note, "withdrawn")
    assert (await do(ref, lambda self: self.log))[0] == "kept"

    with suspended(raylet, pid):
        settling = asyncio.ensure_future(ref.kill())
        await asyncio.wait([settling], timeout=3)
        assert ref.is_alive  # though Ray has called its actor dead
    assert await settling == Killed() and not is_running(pid)


async def test_a_failed_look_for_the_process_is_not_taken_for_its_end(system, events, monkeypatch):
    import ray

    from exeunt._placement.ray import worker

    def fail(pid):
        raise OSError("no room for the task")

    looks, real = asyncio.Queue(), worker._AWAIT_END
    failing, loop = ray.remote(fail), asyncio.get_running_loop()
    look = SimpleNamespace(
        options=lambda **options: (loop.call_soon_threadsafe(looks.put_nowait, 1), failing)[1]
    )
    monkeypatch.setattr(worker, "_AWAIT_END", look)
    await system.spawn(Supervisor.spec(Probe.spec().options(name="it", placement=on_ray())))
    ref = system.whereis("it", Probe)
    ref.tell(Probe.do, lambda _: os._exit(1))
    for _ in range(2):
        await looks.get()
    assert ref.is_alive and not events.of(ChildRestarted)
    monkeypatch.setattr(worker, "_AWAIT_END", real)
    assert (await events.wait_for(ChildRestarted)).reason == NoConnection()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_node_that_loses_its_host_ends(actor_loop, ray_nodes, number):
    from exeunt._placement.ray import node

    # It must be gone before Ray could call its machine dead. With its host suspended, nothing but
    # this deadline of its own can end it.
    assert node.LONGEST_SILENCE + node.HEARTBEAT / 4 + node.RELEASE_GRACE < 10
    code = """
import signal, sys, ray
from exeunt import System
from exeunt.ray import OnRay
from tests.placement.cast import Probe, do, spin, whereabouts
ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
with System() as system:
    ref = system.spawn(Probe.spec().options(placement=OnRay())).result()
    pid, _ = do(ref, whereabouts).result()
    do(ref, spin)
    print(pid, flush=True)
    signal.pause()
"""
    with python(code, ray_nodes.address) as host:
        try:
            pid = int(host.stdout.readline())
            host.send_signal(number)
            await ended(pid, within=60)
        finally:
            host.kill()


def test_without_a_connection_it_says_so_and_makes_none():
    code = """
import ray
from exeunt import Actor, StartError, System
from exeunt.ray import OnRay
ray.init = None
with System() as system:
    try:
        system.spawn(Actor.spec().options(placement=OnRay())).result()
    except StartError as error:
        print(error)
"""
    with python(code) as program:
        assert "Call ray.init() before" in program.communicate()[0]


def test_without_the_extra_it_says_how_to_install_it():
    code = """
import sys
sys.modules["ray"] = None
try:
    import exeunt.ray
except ImportError as error:
    print(error)
"""
    with python(code) as program:
        assert 'pip install ".[ray]"' in program.communicate()[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"max_restarts": 1}, "Supervisor"), ({"cpus": 1}, "cpus"), ({"num_cpus": -1}, "num_cpus")],
)
def test_bad_options_are_refused_at_the_call(options, words):
    with pytest.raises(ValueError, match=words):
        on_ray(**options)


async def test_a_ray_actor_can_be_inspected_and_traced(actor_loop):
    otel = Telemetry(inspect=True)
    async with otel.system as system:
        near = await system.spawn(Probe.spec())
        placed = Probe.spec().options(name="far", placement=on_ray(), shutdown_timeout=0.1)
        far = await system.spawn(placed)
        await far.ask(Probe.wait, lambda self: near.ask(Probe.note, 1))
        for _ in range(3):
            far.tell(Probe.wait, forever)
        row = await until(lambda: (row := rows()["far"])["turn"] and row["mailbox"] == 2 and row)
    assert (row["placement"], row["turn"]) == ("ray", "wait")
    inner, outer = otel.spans.get_finished_spans()
    assert (inner.name, inner.parent.span_id) == ("Probe.note", outer.context.span_id)


def test_the_executor_runs_the_same_program_on_ray(ray_nodes, tmp_path, caplog):
    board = calls.Board(tmp_path)
    with Executor(2, placement=on_ray(num_cpus=0)) as executor:
        assert list(executor.map(lambda n: asyncio.run(asyncio.sleep(0, n)), range(50))) == list(
            range(50)
        )
        assert isinstance(executor.submit(calls.fail).exception(), ValueError)
        late = executor.with_options(timeout=0.5).submit(calls.hang_in_c)
        running = executor.submit(board.wait)
        (pid,) = board.pids()
        assert running.cancel() and isinstance(late.exception(), TaskTimeout)
        assert [record for record in caplog.records if record.name == "exeunt"] == []
        assert executor.submit(os._exit, 1).exception().reason == NoConnection()
        assert executor.submit(abs, -1).result() == 1
    assert not is_running(pid)
