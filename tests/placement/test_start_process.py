"""`ctx.start_process`."""

import asyncio
import signal
import sys
from subprocess import PIPE

import pytest

from exeunt import Killed, Normal
from tests.placement.cast import family, wait
from tests.placement.machine import descendants, is_running
from tests.probe import Probe, probe


@pytest.fixture(params=["asyncio", "uvloop"])
def loop_name(request):
    return request.param


def start(ref, argv, **options):
    return wait(ref, lambda self: self.ctx.start_process(argv, **options))


async def pids_of(process):
    return [int(pid) for pid in (await process.stdout.readline()).split()]


async def test_it_has_streams_a_folder_and_an_environment(system, tmp_path):
    ref, _ = await probe(system)
    script = 'cat; echo "$1 $WHO $PWD"; echo oops >&2; exit 4'
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "cwd": tmp_path}
    argv = ["/bin/sh", "-c", script, "sh", "$(no) ;"]
    process = await start(ref, argv, env={"WHO": "me", "PATH": "/bin:/usr/bin"}, **options)
    out, err = await process.communicate(b"x" * 1_000_000)
    assert (out, err) == (b"x" * 1_000_000 + f"$(no) ; me {tmp_path}\n".encode(), b"oops\n")
    assert process.returncode == 4


@pytest.mark.parametrize(
    ("words", "end", "status"),
    [((), "stop", -signal.SIGTERM), (("deaf",), "kill", -signal.SIGKILL)],
)
async def test_it_ends_with_its_actor_descendants_included(system, words, end, status):
    ref, _ = await probe(system, shutdown_timeout=0.3 if words else 60)
    process = await start(ref, family(*words), stdout=PIPE)
    pids = await pids_of(process)
    assert pids[0] == process.pid and process.returncode is None
    getattr(ref, end)()
    assert await ref.wait_settled() in (Normal(), Killed())
    assert process.returncode == status and not any(map(is_running, pids)) and not descendants()
    assert ref.cleanup_failure is None


async def test_no_one_waits_on_a_pipe_that_a_grandchild_holds(system):
    ref, _ = await probe(system)
    process = await start(ref, family("deaf", "leave"), stdout=PIPE)
    out, _ = await process.communicate()
    assert process.returncode == 3 and not is_running(int(out.split()[1]))


async def test_a_line_may_be_as_long_as_the_limit(system):
    ref, _ = await probe(system)
    argv = [sys.executable, "-S", "-c", "print('x' * 130_000)"]
    assert len(await (await start(ref, argv, stdout=PIPE)).stdout.readline()) == 130_001
    with pytest.raises(ValueError, match="limit"):
        await (await start(ref, argv, stdout=PIPE, limit=100_000)).stdout.readline()


@pytest.mark.only("thread", "process")
async def test_a_placed_actor_has_it_too(stage):
    async def begin(self):
        return await pids_of(await self.ctx.start_process(family("deaf"), stdout=PIPE))

    ref, _ = await stage.probe(shutdown_timeout=0.2)
    pids = await wait(ref, begin)
    ref.stop()
    assert await ref.wait_settled() == Normal() and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("argv", "error"),
    [
        (["no-such-program"], FileNotFoundError),
        ([__file__], PermissionError),
        ("ls -l", TypeError),
        ([], TypeError),
        (["ls", 1], TypeError),
        (["ls", "\0"], ValueError),
    ],
)
async def test_a_bad_command_is_an_error(system, argv, error):
    async def attempt(self):
        with pytest.raises(error):
            await self.ctx.start_process(argv, stdout=PIPE)

    ref, _ = await probe(system)
    await wait(ref, attempt)
    assert await ref.stop() == Normal()


async def test_a_kill_at_any_iteration_of_the_start_leaves_nothing(system):
    for iterations in range(12):
        ref, _ = await probe(system, shutdown_timeout=1)
        argv = [sys.executable, "-S", "-c", "input()"]
        ref.tell(
            Probe.wait, lambda self, a=argv: self.ctx.start_process(a, stdin=PIPE, stdout=PIPE)
        )
        for _ in range(iterations):
            await asyncio.sleep(0)
        ref.kill()
        assert await ref.wait_settled() == Killed() and not descendants()
