"""Whole programs, as scripts with no `__main__` guard, under signals from outside."""

import asyncio
import os
import signal

import pytest

from exeunt._runtime.base import guardian
from tests.placement.machine import descendants, ended
from tests.placement.scripts import output, program


def test_workers_and_their_descendants_end_when_the_host_is_killed(tmp_path):
    text = """
with System() as system:
    spawn(system, OnProcess()).ask(Worker.rest).result()
    spawn(system, OnProcess()).tell(Worker.hog)
    signal.pause()
"""
    assert guardian._POLL_INTERVAL < 2  # the docs' limit; nothing but a guardian can end these
    with program(tmp_path, text) as host:
        assert host.stdout.readline() == "hogging\n"
        pids = descendants(host.pid)
        assert len(pids) == 5  # two guardians, two workers and the sleeper
        host.kill()
        asyncio.run(ended(*pids, within=60))


def test_ctrl_c_reaches_a_worker_only_as_a_shutdown(tmp_path):
    text = """
try:
    with System() as system:
        spawn(system, OnProcess())
        print("ready", flush=True)
        while True:
            threading.Event().wait(0.1)
except KeyboardInterrupt:
    pass
"""
    with program(tmp_path, text) as host:
        assert host.stdout.readline() == "ready\n"
        os.killpg(host.pid, signal.SIGINT)
        assert host.communicate() == ("stopped with Shutdown()\n", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("first", ["host", "workers"])
def test_a_signal_to_every_process_is_the_same_orderly_shutdown(tmp_path, number, first):
    text = """
class Boss(Worker):
    async def on_start(self):
        await self.ctx.spawn(Worker.spec().options(placement=OnProcess()))
        print("ready", flush=True)

print(run(Supervisor.spec(Boss.spec().options(placement=OnProcess()))))
"""
    with program(tmp_path, text) as host:
        assert host.stdout.readline() == "ready\n"
        pids = [host.pid, *sorted(descendants(host.pid))]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)  # so that they all get it before any acts on it
        for sent in (number, signal.SIGCONT):
            for pid in pids if first == "host" else reversed(pids):
                os.kill(pid, sent)
        assert host.communicate() == ("stopped with Shutdown()\n" * 2 + "Shutdown()\n", "")


def test_a_ctrl_c_at_any_call_of_a_blocking_program_is_an_orderly_shutdown(tmp_path):
    text = """
class Stoppable(Actor):
    def ping(self):
        pass

    def on_stop(self, reason):
        stops.append(reason)

def interrupt(frame, event, _):
    global left
    if event != "c_call" and frame.f_code.co_name not in ("__exit__", "finish"):
        left -= 1
        if not left:
            raise KeyboardInterrupt

import gc
gc.disable()  # Python drops an interrupt that lands in a collector's callback
for place in range(1, 10_000):
    gc.collect(0)
    stops, left = [], place
    try:
        with System() as system:
            ref = system.spawn(Stoppable.spec()).result()
            sys.setprofile(interrupt)
            ref.tell(Stoppable.ping)
            ref.ask(Stoppable.ping).result()
            system.spawn(Actor.spec()).result()
        sys.setprofile(None)
    except KeyboardInterrupt:
        assert stops == [Shutdown()], place
    else:
        break
print(place > 100, stops)
"""
    assert output(tmp_path, text) == ["True [Shutdown()]"]


@pytest.mark.parametrize("form", ["with", "async with"])
def test_a_thread_that_blocks_for_good_is_named_and_lets_the_program_exit(tmp_path, form):
    spec = 'Worker.spec().options(placement=OnThread(), name="culprit", shutdown_timeout=0.1)'
    texts = {
        "with": f"""
with System() as system:
    system.spawn({spec}).result().tell(Worker.block)
    while True:
        threading.Event().wait(0.1)
""",
        "async with": f"""
import asyncio
async def main():
    async with System() as system:
        (await system.spawn({spec})).tell(Worker.block)
        while True:
            await asyncio.sleep(0.1)
asyncio.run(main())
""",
    }
    with program(tmp_path, texts[form]) as host:
        assert host.stdout.readline() == "blocked\n"
        os.killpg(host.pid, signal.SIGINT)
        last = host.communicate()[1].splitlines()[-1]
        assert "ShutdownIncomplete" in last and "culprit#1 is stuck in block()" in last


def test_windows_gets_a_clear_message(monkeypatch):
    from exeunt import OnProcess

    with monkeypatch.context() as patch, pytest.raises(NotImplementedError, match="WSL"):
        patch.setattr(os, "name", "nt")
        OnProcess()
