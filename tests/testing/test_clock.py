import asyncio
import socket
import time
from contextlib import closing

import pytest

from exeunt import Normal, OnProcess
from exeunt.events import ActorExited, ActorStarted
from exeunt.testing import _clock, idle
from tests.probe import Probe, now, probe


async def test_time_jumps_from_timer_to_timer_in_order(actor_loop):
    fired = []
    for delay in (3600, 0.5, 60):
        actor_loop.call_later(delay, lambda: fired.append(now()))
    actor_loop.call_later(1, fired.append, "cancelled").cancel()
    await asyncio.sleep(10**6)
    assert fired == [0.5, 60, 3600]


@pytest.mark.parametrize("clock", ["virtual", pytest.param("real", marks=pytest.mark.real_time)])
async def test_idle_waits_for_all_that_can_run_and_for_no_timer(actor_loop, clock):
    async def work():
        for _ in range(1000):
            await asyncio.sleep(0)
        steps.append("worked")
        await asyncio.sleep(100)
        steps.append("slept")

    steps = []
    task = asyncio.create_task(work())
    await asyncio.gather(idle(), idle())
    assert steps == ["worked"]
    task.cancel()
    await idle()


async def test_time_does_not_jump_over_a_thread_or_over_input_that_is_ready(
    actor_loop, monkeypatch
):
    monkeypatch.setattr(_clock, "_THREAD_TIMEOUT", 100)  # however slow the thread is to start
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    async with asyncio.timeout(30):
        await asyncio.to_thread(time.sleep, 0.01)
        with theirs:
            theirs.send(b"line\n")
            assert await reader.readline() == b"line\n"
    writer.close()
    await writer.wait_closed()


@pytest.mark.parametrize("hops", range(4))
async def test_input_that_the_last_callback_made_ready_is_read_before_time_jumps(actor_loop, hops):
    def send_after(hops):
        if hops:
            loop.call_soon(send_after, hops - 1)
        else:
            theirs.send(b"line\n")

    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    loop.call_later(1, send_after, hops)
    with theirs, closing(writer):
        async with asyncio.timeout(30):
            assert await reader.readline() == b"line\n"
    await writer.wait_closed()


async def test_the_recorder_returns_each_event_once_past_or_to_come(system, events):
    (first, _), (second, _) = await probe(system), await probe(system)
    assert [(await events.wait_for(ActorStarted)).ref for _ in "ab"] == [first, second]
    for delay, ref in enumerate([first, second], 1):
        asyncio.get_running_loop().call_later(delay, ref.stop)
    assert (await events.wait_for(ActorExited, lambda event: event.ref == second)).ref == second
    with pytest.raises(TimeoutError, match="No such ActorStarted in 60 s"):
        await events.wait_for(ActorStarted)


async def test_the_clock_waits_for_a_placed_process(system, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_clock, "_THREAD_TIMEOUT", 100)  # however slow the process is to start
        spec = Probe.spec().options(placement=OnProcess(), start_timeout=60, shutdown_timeout=None)
        ref = await system.spawn(spec)
    await ref.with_timeout(None).ask(Probe.note, "a sign of life")
    await asyncio.sleep(3600)
    assert await ref.stop() == Normal()
