"""Whole programs, as scripts with no `__main__` guard, under signals from outside."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.placement.machine import descendants, ended

PRELUDE = """
import ctypes, os, signal, subprocess, sys, threading
from exeunt import *

class Worker(Actor):
    def rest(self):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)

    def hog(self):
        print("hogging", flush=True)
        ctypes.PyDLL(None).sleep(1000)

    def block(self):
        print("blocked", flush=True)
        threading.Event().wait()

    def on_stop(self, reason):
        print("stopped with", reason, flush=True)

def spawn(system, placement, **options):
    return system.spawn(Worker.spec().options(placement=placement, **options)).result()
"""


@contextmanager
def program(tmp_path, text):
    (tmp_path / "script.py").write_text(PRELUDE + text)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-W", "error", tmp_path / "script.py"]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_workers_and_their_descendants_end_when_the_host_is_killed(tmp_path):
    text = """
with System() as system:
    spawn(system, OnProcess()).ask(Worker.rest).result()
    spawn(system, OnProcess()).tell(Worker.hog)
    signal.pause()
"""
    with program(tmp_path, text) as host:
        assert host.stdout.readline() == "hogging\n"
        pids = descendants(host.pid)
        assert len(pids) == 5  # two guardians, two workers and the sleeper
        host.kill()
        asyncio.run(ended(*pids, within=2))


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
