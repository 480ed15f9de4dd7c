"""What the tests on every placement cannot show of R3: exact times, and asyncio's own tools."""

import asyncio
import functools
import gc
import pickle
import weakref
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from exeunt import (
    Actor,
    ActorStopped,
    AskTimeout,
    Deadlock,
    Killed,
    Normal,
    Panic,
    Shutdown,
    Supervisor,
    raises,
)
from exeunt._runtime.base.sizes import size_of
from exeunt.testing import idle
from tests.probe import Boom, Probe, Source, block, explode, forever, now, pending, probe, read_all


async def source(system, **options):
    log = []
    return await system.spawn(Source.spec(log).options(**options)), log


def logged(handler):
    @functools.wraps(handler)
    def wrapper(self, *args):
        return handler(self, *args)

    return wrapper


class Ticker(Actor):
    def __init__(self):
        self.log = []

    def read_log(self):
        return self.log

    async def tick(self, every, count, unwind=0):
        try:
            for number in range(count):
                await asyncio.sleep(every)
                yield number
        finally:
            await asyncio.sleep(unwind)
            self.log.append("unwound")

    @raises(TimeoutError)
    async def for_a_second(self):
        async with asyncio.timeout(1):
            while True:
                yield

    async def in_a_group(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(forever())
            while True:
                yield

    async def fails_to_close(self):
        try:
            while True:
                yield
        finally:
            explode()

    async def reply(self, other):
        try:
            async for item in other.stream(Ticker.tick, 0, 2):
                yield item
        finally:
            await asyncio.sleep(2)
            self.log.append("saved")

    async def poll(self):
        while await asyncio.sleep(100, True):
            async with self._connection():
                yield

    @asynccontextmanager
    async def _connection(self):
        yield
        await asyncio.sleep(2)
        self.log.append("disconnected")

    @logged
    def wrapped(self):
        yield from "ab"

    async def relay(self, other):
        async for item in other.stream(Ticker.tick, 0, 1000):
            yield item


async def test_the_timeout_bounds_each_wait_and_not_the_whole(system):
    ticker = await system.spawn(Ticker.spec())
    assert await read_all(ticker.stream(Ticker.tick, 4.9, 10)) == (list(range(10)), None)
    began = now()
    items, error = await read_all(ticker.stream(Ticker.tick, 5.1, 10))
    assert items == [] and isinstance(error, AskTimeout) and now() - began == pytest.approx(5)


async def test_a_stream_that_ends_before_its_turn_is_never_begun(system):
    ref, log = await source(system, mailbox=1)
    gate = await block(ref)
    ref.stream(Source.count).close()
    _, error = await read_all(ref.with_timeout(1).stream(Source.count))
    assert not error.may_have_run and ref.tell(Probe.note, "it has left the mailbox")
    gate.set()
    await idle()
    assert log == ["it has left the mailbox"]


async def test_a_stream_is_one_turn_whose_timeout_counts_only_its_own_time(system):
    ticker = await system.spawn(Ticker.spec().options(turn_timeout=100))
    stream = ticker.stream(Ticker.tick, 1, 1000)
    await asyncio.sleep(1000)
    items, error = await read_all(stream)
    assert len(items) in (99, 100) and error.reason == Killed()
    assert "tick() outlasted its turn_timeout" in ticker.explain()


@pytest.mark.parametrize("how", ["stop", "drain"])
async def test_once_an_exit_is_requested_its_waits_add_up_to_one_grace(system, how):
    ref, _ = await source(system)
    stream = ref.stream(Source.count)
    await asyncio.sleep(100)
    began, exiting = now(), asyncio.ensure_future(getattr(ref, how)())
    while not exiting.done():
        await anext(stream)
        await asyncio.sleep(0.01)
    assert now() - began == pytest.approx(5, abs=0.02) and exiting.result() == Normal()


async def test_stalled_streams_do_not_get_their_actor_killed_at_a_shutdown(system):
    log = []
    top = await system.spawn(Supervisor.spec(Source.spec(log).options(name="source")))
    streams = [system.address("source", Source).stream(Source.count) for _ in range(50)]
    began = now()
    await top.stop()
    assert log == [("closed", 64)] * 50 + [("stop", Shutdown())]
    assert now() - began == pytest.approx(2.5)
    for stream in streams:
        items, error = await read_all(stream)
        assert len(items) == 64 and error.reason == Shutdown()


@pytest.mark.parametrize("every", [0, 0.5])
async def test_a_finally_may_await_for_up_to_the_grace(system, every):
    ticker = await system.spawn(Ticker.spec())
    async with ticker.stream(Ticker.tick, every, 1000, 4) as stream:
        await anext(stream)
        await asyncio.sleep(0.1)
    assert await ticker.ask(Ticker.read_log) == ["unwound"]
    async with ticker.stream(Ticker.tick, every, 1000, 6) as stream:
        await anext(stream)
    assert await ticker.wait_exit() == Killed()


async def test_cleanup_that_the_producer_has_run_ahead_into_is_not_cut_short(system):
    ticker, other = [await system.spawn(Ticker.spec()) for _ in "ab"]
    for stream in (
        ticker.stream(Ticker.reply, other),
        ticker.with_timeout(None).stream(Ticker.poll),
    ):
        async with stream:
            await anext(stream)
            await asyncio.sleep(1)
    began = now()
    assert await ticker.ask(Ticker.read_log) == ["saved", "disconnected"]
    assert now() - began == pytest.approx(1, abs=0.02)  # and the next await was cancelled


async def test_an_error_in_a_finally_is_a_panic(system, boom):
    ticker = await system.spawn(Ticker.spec())
    await anext(ticker.stream(Ticker.fails_to_close))
    assert await ticker.wait_exit() == Panic(Boom("boom"))


async def test_asyncios_scopes_work_around_a_yield(system):
    ticker = await system.spawn(Ticker.spec())
    stream = ticker.stream(Ticker.for_a_second)
    await asyncio.sleep(2)
    items, error = await read_all(stream)
    assert len(items) == 64 and type(error) is TimeoutError
    async with ticker.stream(Ticker.in_a_group) as stream:
        await anext(stream)
        await idle()
    assert await ticker.ask(Ticker.read_log) == []


async def test_a_decorated_generator_can_be_streamed_and_still_be_asked(system):
    ticker = await system.spawn(Ticker.spec())
    assert await read_all(ticker.stream(Ticker.wrapped)) == (["a", "b"], None)
    assert list(await ticker.ask(Ticker.wrapped)) == ["a", "b"]


async def test_closing_a_chain_of_streams_closes_its_source(system):
    first, second = [await system.spawn(Ticker.spec()) for _ in "ab"]
    assert await read_all(second.stream(Ticker.relay, first)) == (list(range(1000)), None)
    async with second.stream(Ticker.relay, first) as stream:
        await anext(stream)
    assert await first.ask(Ticker.read_log) == ["unwound"] * 2


async def test_an_actor_can_listen_to_one(system):
    (ref, closed), (listener, log) = await source(system), await probe(system)
    await listener.ask(Probe.do, lambda me: me.ctx.listen(ref.stream(Source.count, 200), me.note))
    await idle()
    assert log == list(range(1, 201)) and closed == [("closed", 200)]


async def test_a_stream_waits_at_an_address_for_the_replacement(system):
    await system.spawn(Supervisor.spec(Source.spec().options(name="source")))
    await system.whereis("source", Source).kill()
    address = system.address("source", Source)
    assert await read_all(address.stream(Source.count, 2)) == ([1, 2], None)
    _, error = await read_all(system.address("no one", Source).stream(Source.count))
    assert isinstance(error, ActorStopped)


async def test_it_has_one_reader_at_a_time_and_stays_in_its_process(system):
    ref, _ = await source(system)
    stream = ref.stream(Source.count, 0, forever)
    reading = await pending(read_all(stream))
    with pytest.raises(RuntimeError, match="is being read already"):
        await anext(stream)
    with pytest.raises(TypeError, match="cannot leave its process"):
        pickle.dumps(stream)
    stream.close()
    assert await reading == ([], None)
    with pytest.raises(Deadlock, match="would block the event loop"):
        next(ref.stream(Source.count))


async def test_a_stream_that_is_handed_on_is_its_new_readers(system):
    (ref, _), (maker, _) = await source(system), await probe(system)

    async def read_slowly(stream):
        return [await asyncio.sleep(0.001, item) async for item in stream]

    async with ref.stream(Source.count, 2000) as stream:
        await anext(stream)
        rest = asyncio.create_task(read_slowly(stream))
        assert await ref.ask(Probe.note, "no deadlock") == "no deadlock"
        assert len(await rest) == 1999

    kept, lost = [
        await maker.ask(Probe.do, lambda _: ref.stream(Source.count_beside, 100)) for _ in "ab"
    ]
    await anext(kept)
    await maker.stop()
    assert await read_all(kept) == (list(range(2, 101)), None)
    assert "its reader Probe#2 has ended" in str((await read_all(lost))[1])


async def test_nor_is_it_closed_when_its_earlier_reader_is_cancelled(system):
    async def read_one():
        await anext(stream)
        await forever()

    async def read_the_rest():
        return [await asyncio.sleep(1, item) async for item in stream]

    stream = (await source(system))[0].stream(Source.count, 100)
    first, rest = await pending(read_one()), await pending(read_the_rest())
    first.cancel()
    assert await rest == list(range(2, 101))


async def test_a_reader_may_ask_if_the_stream_can_end_by_itself(system):
    ticker = await system.spawn(Ticker.spec())
    async with ticker.stream(Ticker.tick, 0, 70) as stream:
        await idle()
        for _ in range(10):
            await anext(stream)
        assert await ticker.ask(Ticker.read_log) == ["unwound"]
    async with ticker.stream(Ticker.tick, 3, 5) as stream:
        began = now()
        with pytest.raises(Deadlock):
            await ticker.ask(Ticker.read_log)
        assert now() - began == pytest.approx(0.5)


async def test_neither_end_keeps_the_loop(system):
    ref, _ = await source(system)
    reading = asyncio.create_task(read_all(ref.stream(Source.count_plainly)))
    for _ in range(20):
        await asyncio.sleep(0)
    reading.cancel()
    await asyncio.wait([reading])
    assert await ref.ask(Probe.note, 1) == 1


async def test_nothing_is_kept_of_a_stream_that_has_ended(system):
    class Item:
        def __init__(self, _):
            made.add(self)

    made, (ref, _), (reader, _) = weakref.WeakSet(), await source(system), await probe(system)

    async def read(self):
        for generator in (Source.count, Source.count_beside):
            await read_all(ref.stream(generator, 100, None, Item))
            await anext(ref.stream(generator, None, None, Item))
            await idle()

    await reader.ask(Probe.wait, read)
    gc.collect()
    assert not made and not ref._target.pending and not reader._target.watchers
    assert not any(system._node.readers.values())


@dataclass(slots=True)
class Chunk:
    number: int
    data: object


class Unmeasurable:
    def __sizeof__(self):
        explode()


def test_an_items_size_is_estimated_through_its_parts():
    data = bytes(10**6)
    views = (memoryview(data), bytearray(data), deque([data]), ["x" * 1000] * 1000)
    deep = {"choices": [{"delta": Chunk(1, {"audio": Chunk(2, data)})}]}
    wide = dict.fromkeys(range(50)) | {"last": data}
    for item in (data, Chunk(1, data), {"a": [Chunk(1, data)]}, Boom(data), deep, wide, *views):
        assert 10**6 <= size_of(item) < 1.1 * 10**6
    circle = []
    circle.append(circle)
    assert all(size_of(item) < 1000 for item in (circle, Unmeasurable(), Chunk, Chunk(1, "a")))
