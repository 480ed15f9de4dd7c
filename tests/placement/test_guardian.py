"""What a process has started is gone before its actor settles, whatever befalls its guardian."""

import asyncio
import os
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

from exeunt import ActorStuck, Failure, Killed, Normal
from exeunt._placement.process.worker import WorkerProcess
from exeunt._runtime.base.guarded import Guarded
from tests.needs import lacking
from tests.placement.cast import do, family, start_family, wait, whereabouts
from tests.placement.machine import ended, is_running, parent_of, suspended
from tests.placement.scripts import PRELUDE, program
from tests.probe import stopped

pytestmark = pytest.mark.only("process")


async def test_a_killed_guardians_descendants_are_found_by_their_mark(stage):
    ref, _ = await stage.probe()
    pids = await do(ref, start_family)
    os.kill(await do(ref, lambda _: os.getppid()), signal.SIGKILL)
    assert await ref.wait_settled() == Failure("its process lost its guardian")
    assert not any(map(is_running, pids))


@pytest.mark.only("inline")
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_so_are_those_of_a_command_with_an_environment_of_its_own(stage, fate):
    ref, _ = await stage.probe(shutdown_timeout=0.2)
    process = await wait(ref, lambda self: self.ctx.start_process(family(), stdout=PIPE, env={}))
    pids = [int(pid) for pid in (await process.stdout.readline()).split()]
    os.kill(parent_of(process.pid), fate)
    ref.stop()
    assert await ref.wait_settled() == Normal() and not any(map(is_running, pids))


async def test_a_process_that_outlasts_its_kill_is_stuck_until_it_is_gone(stage, monkeypatch):
    ref, _ = await stage.probe(shutdown_timeout=0.1)
    pid, _ = await do(ref, whereabouts)
    monkeypatch.setattr(WorkerProcess, "kill_timeout", 0.1)
    monkeypatch.setattr(Guarded, "kill", lambda self: None)
    os.kill(pid, signal.SIGSTOP)
    waiting = do(ref, whereabouts)
    assert await ref.kill() == Killed() == (await stopped(waiting)).reason
    with pytest.raises(ActorStuck, match="stuck in its process"):
        await ref.wait_settled()
    os.kill(pid, signal.SIGKILL)
    while stage.system.snapshot()[1:]:
        await asyncio.sleep(0.01)
    assert await ref.wait_settled() == Killed()


def test_a_suspended_guardian_still_ends_its_worker_when_the_host_is_killed(tmp_path):
    text = """
with System() as system:
    print(spawn(system, OnProcess()).ask(Worker.call, os.getpid).result(), flush=True)
    spawn(system, None).tell(Worker.block)
    signal.pause()
"""
    with program(tmp_path, text) as host:
        guardian = parent_of(worker := int(host.stdout.readline()))
        os.kill(worker, signal.SIGSTOP)
        with suspended(guardian):
            host.kill()
            asyncio.run(ended(worker, guardian, within=60))


def test_a_guardian_finds_what_proc_hides_from_it(tmp_path):
    """Under `hidepid`, a process that cannot be traced is hidden even from its own user."""
    hider = (
        "import ctypes, os, signal; ctypes.CDLL(None).prctl(4, 0); print(os.getpid(), flush=True)"
    )
    text = f"""
def hide():
    command = [sys.executable, "-c", {hider + "; signal.pause()"!r}]
    Worker.child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    ctypes.CDLL(None).prctl(4, 0)
    return int(Worker.child.stdout.readline())

with System() as system:
    ref = spawn(system, OnProcess(), shutdown_timeout=0.1)
    pid = ref.ask(Worker.call, hide).result()
    assert not os.path.exists(f"/proc/{{pid}}")
    ref.kill()
    ref.wait_settled().result()
try:
    os.kill(pid, signal.SIGKILL)
except ProcessLookupError:
    print("gone")
"""
    unshare = ["unshare", "--mount", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        lacking("This user may not make namespaces")
    # Without its capabilities, and outside the group that `hidepid` spares, root sees as little.
    drop = "setpriv --regid 65534 --clear-groups --bounding-set -all --inh-caps -all"
    script = f'mount -t proc -o hidepid=2 proc /proc && exec {drop} "$@"'
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, "-c", PRELUDE + text]
    assert subprocess.run(command, stdout=PIPE, text=True).stdout == "gone\n"
