import asyncio
import json
import signal
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.server import MCPServer

from exeunt.mcp import Host
from tests.mcp.conftest import ROOT
from tests.mcp.served import write
from tests.placement.machine import is_running
from tests.probe import Probe

MODERN = "2026-07-28"
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}
HELLO["clientInfo"] = {"name": "test", "version": "1"}
EAGER = pytest.param(
    "eager", marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
)


def rpc(method, params=None):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or {}}


def tool(name, **arguments):
    return rpc("tools/call", {"name": name, "arguments": arguments})


async def call(client, name, **arguments):
    """The tool's text, or that of the error."""
    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        return f"error: {error}"
    return ("error: " if result.is_error else "") + result.content[0].text


async def initialize(served, http):
    response = await http.post(served.url, json=rpc("initialize", HELLO))
    return {"Mcp-Session-Id": response.headers["Mcp-Session-Id"]}


def cleanup(reason):
    return ["stopped", "released", f"ended {reason}"]


@pytest.mark.parametrize("way", ["uvicorn", "fastapi", "placed", EAGER])
async def test_each_client_has_its_own_session_until_it_closes(serve, way):
    served = serve(way=way, placed=way == "placed")
    async with served.client() as first, served.client() as second:
        counts = [await call(c, "ask", what="add") for c in (first, first, second)]
        assert [*counts, await call(second, "ask_from_thread")] == ["1", "2", "1", "2"]
    await served.terminate()
    assert served.story() == [*["started"] * 2, *cleanup("Shutdown('closed')") * 2, "lifespan over"]


async def test_a_silent_client_with_an_open_stream_expires_but_not_during_a_call(serve):
    served = serve(idle=1000)
    async with served.client() as client:
        assert await call(client, "pass_time", seconds=2000) == "passed"
        async with served.client(MODERN) as other:
            assert await call(other, "pass_time", seconds=0) == "passed"
            assert served.story() == ["started"]
            await call(other, "pass_time", seconds=1001)
        await served.until("ended")
        assert (await call(client, "ask", what="add")).startswith("error")
    assert served.story() == ["started", *cleanup("Shutdown('expired')")]


@pytest.mark.parametrize("way", ["uvicorn", EAGER])
async def test_a_crash_ends_one_session_and_a_failing_tool_none(serve, way):
    served = serve(way=way)
    async with served.client() as crashing, served.client() as other, served.client(MODERN) as new:
        answer = await call(crashing, "ask", what="crash")
        assert answer.startswith("error") and "secret" not in answer
        await served.until("ended")
        assert served.story()[2:] == cleanup("Panic(OSError('a secret'))")
        for what in (
            "exit",
            "exit in a task",
            "exit in a group",
            "close",
            "cancel",
            "base",
            "plain",
        ):
            for client in (other, new):
                assert (await call(client, "throw", what=what)).startswith("error")
        assert await call(other, "ask", what="add") == "1"


async def test_one_that_will_not_stop_is_killed_and_still_released(serve):
    served = serve(patience=0.5)
    async with served.client() as client:
        hanging = asyncio.create_task(call(client, "ask", what="hang"))
        await served.until("hanging")
    assert (await hanging).startswith("error")
    await served.until("ended")
    assert served.story()[2:] == ["released", "ended Killed()"]


@pytest.mark.parametrize("json_response", [False, True])
async def test_sigterm_cuts_off_calls_and_streams_and_cleans_up(serve, json_response):
    served = serve(json_response=json_response)
    async with served.client() as old, served.client(MODERN) as new:
        handle = await call(new, "open")
        calls = [call(old, "wait"), call(new, "wait", handle=handle)]
        answers = asyncio.gather(*calls, call(old, "block"), call(new, "block"))
        async with new.listen(tools_list_changed=True):
            await served.until("waiting", 4)
            await served.terminate()
        assert [a for a in await answers if not a.startswith("error")] == []
        assert all("shutting down" in answer for answer in (await answers)[:2])
    assert sorted(served.story()[6:-1]) == sorted([*cleanup("Shutdown()"), "cancelled"] * 2)
    assert served.story()[-1] == "lifespan over"


@pytest.mark.parametrize("json_response", [False, True])
@pytest.mark.parametrize("name", ["wait", "block"])
async def test_a_call_that_a_delete_cuts_off_gets_an_error(serve, name, json_response):
    served = serve(json_response=json_response)
    async with served.http() as http:
        session = await initialize(served, http)
        cut = asyncio.create_task(http.post(served.url, json=tool(name), headers=session))
        await served.until("waiting")
        assert (await http.delete(served.url, headers=session)).status_code == 200
        assert "released" in served.story()
        assert "error" in json.loads((await cut).text.rpartition("data:")[2])
        assert (await http.post(served.url, json=rpc("ping"), headers=session)).status_code == 404
    await served.until("cancelled", count=name == "wait")
    assert ["ended", "Shutdown('closed')", session["Mcp-Session-Id"]] in served.entries()


async def test_only_an_accepted_initialize_starts_a_session_and_the_cap_refuses(serve):
    served = serve(limit=1)
    async with served.http() as http:
        hello = rpc("initialize", HELLO)
        refused = [
            await http.post(served.url, json=rpc("initialize")),
            await http.post(served.url, json=rpc("ping")),
            await http.post(served.url, content=b"{", headers={"Content-Type": "application/json"}),
            await http.post(served.url, json=hello, headers={"Origin": "http://evil.invalid"}),
            await http.post(served.url, json=hello, headers={"Host": "evil.invalid"}),
            await http.post(served.url, json=rpc("initialize", {"big": "x" * 5_000_000})),
            await http.get(served.url),
        ]
        assert [r.status_code for r in refused] == [200, 400, 400, 403, 421, 413, 400]
        assert not any("Mcp-Session-Id" in r.headers for r in refused) and served.story() == []
        session = await initialize(served, http)
        full = await http.post(served.url, json=hello)
        assert full.status_code == 503 and "already 1 sessions" in full.text
        foreign = session | {"Origin": "http://evil.invalid"}
        assert (await http.delete(served.url, headers=foreign)).status_code == 403
        assert served.story() == ["started"]


async def test_handles_have_the_same_life(serve):
    served = serve(idle=1000)
    async with served.client("auto") as client:
        assert "Use handles" in await call(client, "ask", what="add")
        first = await call(client, "open")
        assert await call(client, "ask_from_thread", handle=first) == "1"
        cut = asyncio.create_task(call(client, "wait", handle=first))
        await served.until("waiting")
        assert await call(client, "close", handle=first) == "Shutdown('closed')"
        assert "its session was closed" in await cut and "cancelled" in served.story()
        second = await call(client, "open")
        await call(client, "pass_time", seconds=1001)
        await served.until("ended", 2)
        assert "has expired" in await call(client, "ask", what="add", handle=second)
        assert served.story()[-3:] == cleanup("Shutdown('expired')")


async def test_sessions_and_handles_are_bound_to_their_user(serve):
    served = serve(auth=True)
    async with served.http("ann") as ann, served.http("bob") as bob, served.http("bad") as bad:
        session = await initialize(served, ann)
        pings = [
            await h.post(served.url, json=rpc("ping"), headers=session) for h in (ann, bob, bad)
        ]
        unknown = await bob.post(served.url, json=rpc("ping"), headers={"Mcp-Session-Id": "x"})
        assert [r.status_code for r in pings] == [200, 404, 401] and pings[1].text == unknown.text
    async with served.client(MODERN, "ann") as ann, served.client(MODERN, "bob") as bob:
        handle = await call(ann, "open")
        refusal = await call(bob, "close", handle="unknown")
        assert await call(bob, "close", handle=handle) == refusal
        assert await call(ann, "close", handle=session["Mcp-Session-Id"]) == refusal
        assert await call(ann, "ask", what="add", handle=handle) == "1"


async def test_a_shared_event_store_replays_to_its_own_session_alone(serve):
    served = serve(events=True)
    async with served.http() as http:
        mine, other = [await initialize(served, http) for _ in range(2)]
        version = {"MCP-Protocol-Version": "2025-11-25"}
        answer = await http.post(served.url, json=tool("wait", seconds=0), headers=mine | version)
        resume = {"Last-Event-ID": answer.text.split()[1]}
        assert (await http.get(served.url, headers=other | resume)).text == ""
        async with http.stream("GET", served.url, headers=mine | resume) as stream:
            assert "waited" in await anext(stream.aiter_text())


@pytest.mark.parametrize(("way", "mode"), [("stdio", "legacy"), ("stdio", "auto"), ("sdk", "auto")])
async def test_over_stdio_the_connection_is_the_session(serve, way, mode):
    served = serve(start=False, way=way, idle=0.01)
    command = StdioServerParameters(command=served.command[0], args=served.command[1:], cwd=ROOT)
    async with Client(command, mode=mode) as client:
        assert [await call(client, "ask", what="add") for _ in range(2)] == ["1", "2"]
    assert served.story() == ["started", *cleanup("Shutdown('closed')"), "lifespan over"]


async def test_sigterm_over_stdio_cleans_up_though_the_input_stays_open(serve):
    served = serve(way="stdio")
    served.send(rpc("initialize", HELLO), tool("wait"))
    await served.until("waiting")
    await served.terminate()
    assert served.story()[2:] == ["cancelled", *cleanup("Shutdown()"), "lifespan over"]
    assert b"shutting down" in served.process.stdout.read()


@pytest.mark.parametrize("late_signal", [None, signal.SIGTERM])
async def test_the_end_of_the_input_closes_though_a_tool_blocks(serve, late_signal):
    served = serve(way="stdio", late=late_signal)
    served.send(rpc("initialize", HELLO), tool("block"))
    await served.until("waiting")
    served.process.stdin.close()
    await served.until("lifespan over")
    assert served.story()[2:-1] == cleanup("Shutdown('closed')")
    if late_signal:
        assert await served.status() == -late_signal


async def test_an_initialize_that_is_given_up_leaves_no_session(serve):
    served = serve(held=True)
    async with served.http() as http:
        opening = asyncio.create_task(initialize(served, http))
        await served.until("started")
        opening.cancel()
        await asyncio.wait([opening])
        for _ in range(2):  # by these answers, the server has seen the first connection close
            await http.post(served.url, json=rpc("ping"))
        write(served.log, "go on")
        await served.until("ended")
    assert served.story() == ["started", "go on", *cleanup("Shutdown('closed')")]


async def test_it_can_run_in_a_given_system(system, actor_loop):
    server = MCPServer("test")
    host = Host(server, Probe.spec(), system=system)

    @server.tool()
    async def who() -> str:
        return str(host.current())

    async with Client(server, mode="legacy") as client:
        assert await call(client, "who") == str(system.snapshot()[-1].ref)
    assert not system.snapshot()


def test_bad_use_is_refused():
    server = MCPServer("test")
    with pytest.raises(TypeError, match="Use limit="):
        Host(server, Probe.spec(), max_sessions=1)
    with pytest.raises(RuntimeError, match="from a tool"):
        Host(server, Probe.spec()).current()
    with pytest.raises(ValueError, match="has a host already"):
        Host(server, Probe.spec())


async def test_the_example_takes_away_its_shell_its_children_and_its_folder(actor_loop):
    command = StdioServerParameters(
        command=sys.executable, args=["examples/shell_server.py"], cwd=ROOT
    )
    async with Client(command) as client:
        await call(client, "run", command="name=kept; setsid sleep 1000 &")
        name, folder, *pids = (await call(client, "run", command="echo $name $PWD $$ $!")).split()
        assert name == "kept" and Path(folder).is_dir() and all(is_running(int(p)) for p in pids)
    assert not Path(folder).exists() and [is_running(int(pid)) for pid in pids] == [False, False]


@pytest.mark.parametrize("placed", [False, True])
async def test_cancelling_a_tool_call_cancels_the_handler_or_stream_it_waits_on(serve, placed):
    served = serve(placed=placed)
    async with served.client() as client:
        for count, tool in enumerate([{"name": "ask", "what": "search"}, {"name": "follow"}], 1):
            calling = asyncio.create_task(call(client, **tool))
            await served.until("hanging", count)
            calling.cancel()
            await served.until("unwound", count)
        assert await call(client, "ask", what="add") == "1"


async def test_the_model_sees_why_an_ask_failed_but_nothing_of_a_panic(serve):
    async with serve().client() as client:
        slow, elsewhere = [await call(client, "fail", how=how) for how in ("slowly", "elsewhere")]
        crashed = await call(client, "fail", how="here")
    assert slow == "error: Error executing tool fail: The call timed out. The work may have begun."
    assert "A part of the server ended" in elsewhere and "session has ended" in crashed
    assert not any(word in elsewhere + crashed for word in ("secret", "OSError", "Tally"))
