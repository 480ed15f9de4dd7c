"""A host among signals and forks."""

import asyncio
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.mcp.test_host import HELLO, call, cleanup, rpc, tool
from tests.needs import lacking


@pytest.fixture
def as_pid_1():
    """The command that runs another as PID 1, as a container does."""
    own_user = ["--map-root-user"] if os.geteuid() else []
    command = ["unshare", *own_user, "--pid", "--fork", "--kill-child"]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        lacking("`unshare` cannot make a PID namespace here")
    return command


def only_child(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_as_pid_1_a_signal_cleans_up_and_exits(as_pid_1, serve, number):
    served = serve(way="stdio", under=as_pid_1)
    served.send(rpc("initialize", HELLO), tool("wait"))
    await served.until("waiting")
    os.kill(only_child(served.process), number)
    assert await served.status() == 128 + number
    assert served.story()[2:] == ["cancelled", *cleanup("Shutdown()"), "lifespan over"]
    assert b"shutting down" in served.process.stdout.read()


@pytest.mark.parametrize("pid_1", [True, False])
async def test_a_second_signal_of_either_kind_ends_a_shutdown_that_hangs(request, serve, pid_1):
    served = serve(way="stdio", under=request.getfixturevalue("as_pid_1") if pid_1 else ())
    served.send(rpc("initialize", HELLO), tool("ask", what="hang"), tool("wait") | {"id": 2})
    await served.until("hanging")
    await served.until("waiting")
    pid = only_child(served.process) if pid_1 else served.process.pid
    os.kill(pid, signal.SIGINT)
    await served.until("cancelled")
    os.kill(pid, signal.SIGTERM)
    assert await served.status() == (128 + signal.SIGTERM if pid_1 else -signal.SIGTERM)
    assert "released" not in served.story()


async def test_a_tool_that_ignores_its_cancellation_does_not_hold_up_the_exit(serve):
    served = serve(way="stdio")
    served.send(rpc("initialize", HELLO), tool("resist"))
    await served.until("waiting")
    await served.terminate()
    assert served.story()[2:] == cleanup("Shutdown()")
    assert "ignores its cancellation" in served.errors.read_text()


async def test_nor_does_it_hold_up_the_end_of_an_http_hosts_lifespan(serve):
    served = serve()
    async with served.client() as client:
        answer = asyncio.create_task(call(client, "resist"))
        await served.until("waiting")
        await served.terminate()
        assert (await answer).startswith("error")
    assert served.story()[2:] == [*cleanup("Shutdown()"), "lifespan over"]


async def test_a_client_that_never_reads_does_not_hold_up_the_exit(serve):
    served = serve(way="stdio")
    served.send(rpc("initialize", HELLO), *(tool("flood") | {"id": id} for id in range(2, 6)))
    await served.until("waiting", 4)
    await served.terminate()
    assert served.story()[5:] == [*cleanup("Shutdown()"), "lifespan over"]


async def test_a_pool_of_forks_in_a_stdio_tool_answers_and_the_host_lives_on(serve):
    served = serve(way="stdio")
    served.send(rpc("initialize", HELLO))
    served.process.stdout.readline()
    texts = []
    for request in (tool("fork"), tool("ask", what="add")):
        served.send(request)
        texts += json.loads(served.process.stdout.readline())["result"]["content"]
    assert "exeunt" not in texts[0]["text"] and texts[1]["text"] == "1"


async def test_a_fork_under_the_http_host_has_none_of_our_handlers(serve):
    async with serve().client() as client:
        assert await call(client, "fork_plainly") == "0"
        assert await call(client, "ask", what="add") == "1"


@pytest.mark.parametrize("how", ["signal", "end of input"])
async def test_answers_that_wait_for_a_slow_client_are_not_lost_at_the_end(serve, how):
    served = serve(way="stdio")
    too_long_for_the_pipe = rpc("ping") | {"id": "x" * 200_000}
    served.send(rpc("initialize", HELLO), too_long_for_the_pipe, tool("wait") | {"id": 2})
    await served.until("waiting")
    if how == "signal":
        served.process.terminate()
    else:
        served.process.stdin.close()
    await served.until("released")
    await asyncio.sleep(0.1)  # in which the SDK would drop them
    output = await asyncio.to_thread(served.process.stdout.read)
    assert "The call was cut off" in json.loads(output.splitlines()[-1])["error"]["message"]
