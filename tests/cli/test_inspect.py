import asyncio
import ctypes
import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from textual.widgets import DataTable

from exeunt import ActorStopped, DynamicSupervisor, OnProcess, Supervisor, System
from exeunt._cli import main
from exeunt._cli.inspector import ask
from exeunt._cli.live_view import ROWS, Top
from exeunt._runtime.inspection import answers, server
from exeunt.events import LoopBlocked
from exeunt.testing import Recorder, idle
from tests.cli import hung
from tests.cli.hung import MARKUP, Worker, named
from tests.needs import lacking
from tests.probe import Probe, Source, forever

ROOT = Path(__file__).parents[2]
PID = str(os.getpid())
HERE = f"{hung.__file__}:{Worker.block.__code__.co_firstlineno + 1}"


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


def exeunt(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert not isinstance(result.exception, Exception)
    return result.output


def rows(pid=PID):
    return {row["name"]: row for row in json.loads(exeunt("tree", "--json", pid))}


async def until(holds):
    while not (value := await asyncio.to_thread(holds)):
        await asyncio.sleep(0.02)
    return value


async def test_the_tree_tells_what_each_node_is_doing_even_if_it_is_blocked(actor_loop):
    def is_all_there():
        found, keys = rows(), ("depth", "placement", "mailbox", "restarts", "turn")
        table = {name: tuple(row[key] for key in keys) for name, row in found.items()}
        print(table)  # for the report, if it never is
        return (
            table
            == {
                "app": (0, "main", 0, 0, None),
                "api": (1, "main", 2, 0, "wait"),
                "slow": (1, "thread", 0, 0, "hello"),
                "far": (1, "process", 0, 0, None),
                "db": (2, "process", 0, 1, None),
                "waiter": (2, "process", 2, 0, "wait"),
                "deep": (2, "process", found["deep"]["mailbox"], 0, "block"),
                MARKUP: (1, "main", 0, 0, None),
            }
            and all(found[name]["seconds"] > 0 for name in ("api", "slow", "waiter", "deep"))
            and all(found[name]["line"] for name in ("slow", "deep"))
        )

    free = threading.Event()
    async with System(inspect=True) as system:
        await system.spawn(hung.tree())
        with pytest.raises(ActorStopped):
            await system.address("db", Worker).ask(Worker.query)
        await system.address("db", Worker).ask(Worker.hello)
        for name, handler in (
            ("api", Worker.wait),
            ("waiter", Worker.wait),
            ("deep", Worker.block),
        ):
            for _ in range(3):
                system.address(name, Worker).tell(handler)
        system.address("slow", Worker).tell(Worker.hello, free)
        await until(is_all_there)  # a worker that is slow to answer is listed without details
        text = await until(lambda: f"blocking at {HERE}" in (t := exeunt("tree", PID)) and t)
        free.set()
    assert MARKUP in text
    assert "No process" in exeunt("tree", PID) and not list(server.folder().glob(f"{PID}-*"))


async def test_why_goes_back_to_the_root_in_another_process(actor_loop, monkeypatch):
    monkeypatch.setattr(answers, "HISTORY", 5)
    async with System(inspect=True) as system:
        far = Supervisor.spec(named("db"), max_restarts=0).options(placement=hung.OnProcess())
        api = named("api").options(shutdown_timeout=None)
        app = await system.spawn(Supervisor.spec(api, far, max_restarts=0))
        await system.spawn(named("alive"))
        system.address("db", Worker).tell(Worker.query)
        await app.wait_exit()
        for _ in range(10):
            await (await system.spawn(Probe.spec())).stop()
        text, alive, unknown = [
            await asyncio.to_thread(exeunt, "why", PID, name)
            for name in ("api", "alive", "Probe#6")
        ]
    chain, _, traceback = text.partition("\n\n")
    assert "api#2 stopped with Shutdown()" in chain and "panic in query(): OSError" in chain
    assert "raise OSError(NASTY)" in traceback and "\x1b" not in text
    assert "is alive" in alive and "no longer in the history" in unknown


@pytest.mark.parametrize("where", ["turn", "job"])
async def test_a_blocked_loop_is_named_while_it_is_held(actor_loop, caplog, where):
    def look():
        while f"is keeping the event loop, at {line}" not in caplog.text:
            free.wait(0.01)
        seen.update(rows()["it"])
        free.set()

    def hold(self):
        free.wait()

    async def job():
        hold(None)

    line = f"{__file__}:{hold.__code__.co_firstlineno + 1}"
    free, seen, looker = threading.Event(), {}, threading.Thread(target=look)
    async with System(inspect=True) as system:
        events, ref = Recorder(system), await system.spawn(Probe.spec().options(name="it"))
        looker.start()
        action = hold if where == "turn" else lambda self: self.ctx.start_job(job())
        await ref.with_timeout(None).ask(Probe.do, action)
        event = await events.wait_for(LoopBlocked, lambda event: event.line == line)
        await idle()
        told = events.of(LoopBlocked)  # a busy machine can hold up an earlier turn too
    looker.join()
    assert (event.ref, seen["line"], told[told.index(event) :]) == (ref, line, [event])


async def test_code_that_holds_the_gil_is_told_of_but_a_crowd_of_short_turns_is_not(actor_loop):
    async def brief(self):
        starts.append((time.monotonic(), self.ctx.ref))
        ctypes.PyDLL(None).usleep(2000)

    async with System(inspect=True) as system:
        events, refs = Recorder(system), [await system.spawn(Probe.spec()) for _ in range(150)]
        starts = [(time.monotonic(), None)]
        await asyncio.gather(*(ref.with_timeout(None).ask(Probe.wait, brief) for ref in refs[1:]))
        starts.append((time.monotonic(), None))
        await refs[0].ask(Probe.do, lambda self: ctypes.PyDLL(None).usleep(200_000))
        await events.wait_for(LoopBlocked, lambda event: (event.ref, event.turn) == (refs[0], "do"))
    # A busy machine can make a turn long, and then it is right to tell of it.
    around = zip(starts, starts[1:], starts[2:], strict=False)
    long = {ref for (before, _), (_, ref), (after, _) in around if after - before > 0.07}
    assert {event.ref for event in events.of(LoopBlocked) if event.turn == "wait"} <= long


async def test_the_socket_is_private_and_outlives_bad_requests(actor_loop):
    def send(data):
        with socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as lines:
            client.connect(str(path))
            client.sendall(data)
            return json.loads(lines.readline())

    async with System(inspect=True):
        [path] = server.folder().glob(f"{PID}-*")
        assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o600]
        for data in (b"\xff\n", b"[]\n", b'{"ask": "kill"}\n', b"[" * 4096):
            assert set(await asyncio.to_thread(send, data)) == {"error"}
        assert await asyncio.to_thread(send, b'{"ask": "tree"}\n') == {"actors": []}


async def test_another_user_is_refused_whatever_the_modes(actor_loop):
    if os.getuid() != 0:
        lacking("only root can be another user")
    code = r"""if True:
        import contextlib, os, socket, sys
        client, answer = socket.socket(socket.AF_UNIX), b""
        os.seteuid(65534)
        client.connect(sys.argv[1])
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            client.sendall(b'{"ask": "tree"}\n')
            answer = client.recv(9)
        print(answer)
    """
    async with System(inspect=True):
        [path] = server.folder().glob(f"{PID}-*")
        with tempfile.TemporaryDirectory() as open_folder:
            os.chmod(open_folder, 0o777)
            os.link(path, exposed := f"{open_folder}/s")
            os.chmod(exposed, 0o777)
            command = [sys.executable, "-c", code, exposed]
            assert await asyncio.to_thread(subprocess.check_output, command) == b"b''\n"


def test_it_is_on_under_exeunt_run():
    command = [sys.executable, "-m", "exeunt", "run", "tests.cli.hung:tree"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as service:
        try:
            assert any("app#1 started" in line for line in service.stderr)
            assert rows(str(service.pid))["deep"]["state"] == "running"
        finally:
            service.terminate()
    assert not list(server.folder().glob(f"{service.pid}-*"))


async def test_top_sorts_a_crowd_and_shows_the_selected_actors_stack(actor_loop):
    async def shows(part, words):
        while words not in str(app.query_one(f"#{part}").content):
            await pilot.pause(0.02)

    async with System(inspect=True) as system:
        crowd = await system.spawn(DynamicSupervisor.spec())
        await asyncio.gather(
            *(crowd.ask(DynamicSupervisor.start_child, Probe.spec()) for _ in range(999))
        )
        caller, nasty = await system.spawn(named("caller")), await system.spawn(named(MARKUP))
        db = await system.spawn(named("db", hung.OnProcess()))
        caller.tell(Worker.call, "db")
        for _ in range(7):
            caller.tell(Worker.hello)
        nasty.tell(Worker.query)
        async with (app := Top(int(PID))).run_test(size=(120, 40)) as pilot:
            await pilot.press("m")
            await shows("chosen", f"Waiting on {db}.block()")
            await shows("summary", "1,002 running")
            await shows("exits", rf"{MARKUP}#1002 panic in query(): OSError('[bold]\x1b[2J\n')")
            table = app.query_one(DataTable)
            assert table.row_count == ROWS and str(table.get_row_at(0)[3]) == "7"
            await pilot.press("slash", "d", "b", "enter")
            await shows("chosen", "threading.Event().wait()  # here")
            assert table.row_count == 1
        caller.kill(), db.kill()


@pytest.mark.parametrize("placement", [None, OnProcess()])
async def test_streams_and_concurrent_calls_are_shown(actor_loop, placement):
    def chosen(name):
        [answer] = ask(os.getpid(), ask="top", sort="actor", limit=9, chosen=rows()[name]["id"])
        return answer["chosen"]

    async with System(inspect=True) as system:
        spec = Source.spec().options(placement=placement, shutdown_timeout=0)
        stalled, slow, busy = [await system.spawn(spec.options(name=name)) for name in "abc"]
        streams = [stalled.stream(Source.count), slow.stream(Source.count, 1, forever)]
        for _ in range(5):
            busy.tell(Source.in_pairs, forever)
        await until(lambda: chosen("a")["waiting_on"] == "its stream's reader")
        await until(lambda: "yield item(made)" in (chosen("a")["stack"] or ""))
        await until(lambda: "await waiting" in (chosen("b")["stack"] or ""))
        await until(lambda: "in in_pairs" in (chosen("c")["stack"] or ""))
        await until(lambda: rows()["c"]["mailbox"] == 3)
        await until(lambda: "in_pairs() x 2" in exeunt("tree", PID))
        assert all("open" in repr(stream) for stream in streams)
