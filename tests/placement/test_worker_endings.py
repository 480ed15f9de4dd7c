"""A process ends whichever of its code blocks, and what it had begun is not lost when it does."""

import asyncio
import logging
import os
import signal
from contextlib import asynccontextmanager

import pytest

from exeunt import Actor, Failure, Killed, Pool, Supervisor, raises
from exeunt.events import DeadLetter
from tests.placement.cast import do, hold, hold_the_gil, wait, whereabouts
from tests.placement.machine import is_running
from tests.probe import Probe, forever, stopped

pytestmark = pytest.mark.only("process")


def blocking_cleanups():
    async def job():
        try:
            await forever()
        finally:
            hold_the_gil()

    async def release():
        hold_the_gil()

    @asynccontextmanager
    async def manager():
        try:
            yield
        finally:
            hold_the_gil()

    async def start_job(self):
        self.ctx.start_job(job())
        await asyncio.sleep(0)

    def destructor(self):
        self.__class__ = type("Slow", (Probe,), {"__del__": hold_the_gil})

    return {
        "job": start_job,
        "release": lambda self: self.ctx.on_release(release),
        "manager": lambda self: self.ctx.enter(manager()),
        "destructor": destructor,
    }


@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.parametrize("cleanup", blocking_cleanups())
async def test_a_cleanup_that_blocks_ends_with_its_process(stage, cleanup, how):
    ref, _ = await stage.probe(blocking_cleanups()[cleanup], shutdown_timeout=0.2)
    pid, _ = await do(ref, whereabouts)
    getattr(ref, how)()
    await ref.wait_settled()
    assert not is_running(pid)


@pytest.mark.ray_too
@pytest.mark.parametrize("blocks_in", ["a turn", "on_stop", "a pool"])
async def test_a_placed_supervisor_shuts_down_though_its_child_blocks(stage, blocks_in):
    stop = hold_the_gil if blocks_in == "on_stop" else None
    child = Probe.spec(None, None, stop).options(shutdown_timeout=0.2)
    if blocks_in == "a pool":
        tree = Pool.spec(child, size=1).options(name="it")
    else:
        tree = Supervisor.spec(child.options(name="it"))
    tree = tree.options(id="tree", placement=stage.placement)
    top = await stage.system.spawn(Supervisor.spec(tree))
    ref = stage.system.whereis("it", Probe)
    if stop is None:
        ref.tell(Probe.do, hold_the_gil)
    await top.ask(Supervisor.terminate_child, "tree")
    assert await ref.wait_settled() == Killed() and "its node was blocked" in ref.explain()


async def test_a_shutdown_that_begins_inside_the_process_has_its_deadline_too(stage):
    child = Probe.spec(None, None, hold_the_gil).options(id="child", shutdown_timeout=0.2)
    top = await stage.system.spawn(Supervisor.spec(child).options(placement=stage.placement))
    assert (await stopped(top.ask(Supervisor.terminate_child, "child"))).reason == Killed()


async def test_a_slow_shutdown_that_does_not_block_is_given_its_time(stage):
    def slow(self):
        return asyncio.sleep(0.05)

    children = [
        Probe.spec(None, None, slow).options(shutdown_timeout=1)
    ] * 50  # longer than any one has
    tree = Supervisor.spec(*children).options(id="tree", placement=stage.placement)
    top = await stage.system.spawn(Supervisor.spec(tree))
    [child] = await top.ask(Supervisor.children)
    await top.ask(Supervisor.terminate_child, "tree")
    assert not child.ref.exit_reason.is_abnormal


async def test_a_fork_that_logs_leaves_the_channel_alone(stage, caplog):
    def fork(_):
        if not (pid := os.fork()):
            logging.getLogger("app").warning("from the fork")
            os._exit(0)
        os.waitpid(pid, 0)
        logging.getLogger("app").warning("from the worker")

    ref, _ = await stage.probe()
    await do(ref, fork)
    assert caplog.messages == ["from the worker"]


async def test_a_tell_that_returned_true_is_handled(stage, events):
    ref, log = await stage.probe(mailbox=3)
    for number in range(2000):
        while not ref.tell(Probe.note, number):
            await asyncio.sleep(0)
    await ref.ask(Probe.note, "last")
    assert await log.read() == [*range(2000), "last"]
    assert {letter.why for letter in events.of(DeadLetter)} == {"full"}


@pytest.mark.only("inline", "thread", "process")
async def test_what_an_actor_asked_or_forwarded_outlives_it(stage):
    other, log = await stage.probe(placement=None)
    await hold(other, log)
    ref, _ = await stage.probe()

    def last_words(self):
        self.ctx.stop()
        return other.ask(Probe.note, "forwarded")

    answer = do(ref, last_words)
    await ref.wait_exit()
    log.open()
    assert await answer == "forwarded"

    busy, log = await stage.probe(placement=None)
    await hold(busy, log)
    ref, _ = await stage.probe()
    await do(ref, lambda self: (busy.ask(Probe.note, "unawaited"), self.ctx.stop())[1])
    await ref.wait_settled()
    log.open()
    await wait(busy, lambda _: asyncio.sleep(0))
    assert await log.read() == ["unawaited"]


async def test_an_error_keeps_its_message(stage):
    class Wordy(Exception):
        def __init__(self, what):
            super().__init__(f"bad input: {what}")

    class Picky(Actor):
        @raises(Wordy)
        def take(self):
            raise Wordy("x")

    ref = await stage.system.spawn(Picky.spec().options(placement=stage.placement))
    with pytest.raises(Wordy, match=r"^bad input: x$"):
        await ref.ask(Picky.take)


async def test_code_that_travels_by_value_keeps_its_file_and_line(stage, events):
    events.expect_panic(ZeroDivisionError)
    ref, _ = await stage.probe()
    reason = (await stopped(do(ref, lambda self: 1 / 0))).reason
    assert __file__ in reason.traceback and "lambda self: 1 / 0" in reason.traceback


async def test_an_outside_sigint_is_a_failure_like_any_signal(stage):
    ref, _ = await stage.probe()
    pid, _ = await do(ref, whereabouts)
    os.kill(pid, signal.SIGINT)
    assert await ref.wait_exit() == Failure("its process was ended by SIGINT")
