"""R3, sentence by sentence, on every placement."""

import asyncio
import os
import signal
import threading
from functools import partial

import pytest

from exeunt import (
    ActorStopped,
    AskTimeout,
    Deadlock,
    Killed,
    Normal,
    OnProcess,
    OnThread,
    Panic,
    Pool,
    Shutdown,
    Supervisor,
    System,
)
from tests.placement.cast import TENANT, Freight, Stage, do, hold_the_gil, wait
from tests.probe import Boom, Declared, Probe, Source, explode, forever, read_all, refuse

GENERATORS = (Source.count, Source.count_plainly, Source.count_beside)


def upto(count):
    return list(range(1, count + 1))


@pytest.mark.ray_too
async def test_items_arrive_once_and_in_order_through_a_ref_an_address_and_a_pool(stage):
    ref, log = await stage.source(name="source")
    pool = await stage.system.spawn(Pool.spec(stage.source_spec(log), size=1))
    for recipient in (ref, stage.system.address("source", Source), pool):
        for generator in GENERATORS:
            for count in (0, 1, 64, 500):
                async with recipient.stream(generator, limit=count) as stream:
                    assert await read_all(stream) == (upto(count), None)
    assert await log.read(36) == [("closed", count) for count in (0, 1, 64, 500)] * 9


@pytest.mark.ray_too
async def test_a_thread_reads_it_by_blocking(stage):
    ref, log = await stage.source()

    def read():
        with ref.stream(Source.count) as endless:
            first = next(endless)
        with pytest.raises(Declared):
            list(ref.stream(Source.count, 3, refuse))
        return first, list(ref.stream(Source.count_plainly, 500))

    assert await asyncio.to_thread(read) == (1, upto(500))
    assert len(await log.read(3)) == 3


@pytest.mark.ray_too
async def test_a_placed_actor_reads_it_from_its_host_and_from_another_node(stage):
    reader, _ = await stage.probe()
    here, _ = await stage.source(placement=None)
    there, _ = await stage.source(name="there")

    async def read(self):
        for ref in (here, there):
            with pytest.raises(TypeError, match=r"ref\.stream"):
                ref.ask(Source.count)
        sources = (here, there, self.ctx.system.address("there", Source))
        heavy = partial(Freight, size=100_000)
        streams = [await read_all(one.stream(Source.count, 200, None, heavy)) for one in sources]
        return [([int(item) for item in items], error) for items, error in streams]

    assert await wait(reader, read) == [(upto(200), None)] * 3


@pytest.mark.ray_too
async def test_only_stream_takes_a_generator_and_it_takes_nothing_else(stage):
    ref, _ = await stage.source()
    for generator in GENERATORS:
        for how in (ref.ask, ref.tell, ref.send):
            with pytest.raises(TypeError, match=r"is a generator.*ref\.stream\(Source\.count"):
                how(generator)
    with pytest.raises(TypeError, match=r"does not yield.*ref\.ask"):
        ref.stream(Source.note, 1)


@pytest.mark.ray_too
async def test_a_declared_error_or_a_timeout_comes_after_the_items_and_only_once(stage):
    ref, log = await stage.source()
    for generator in GENERATORS:
        stream = ref.stream(generator, 100, refuse)
        items, error = await read_all(stream)
        assert items == upto(100) and isinstance(error, Declared)
        assert await read_all(stream) == ([], None)

    stream = ref.with_timeout(0.2).stream(Source.count, 3, lambda self: self.log.gate())
    await log.reached()
    items, error = await read_all(stream)
    assert items == upto(3) and isinstance(error, AskTimeout) and error.may_have_run
    assert "did not yield an item of count() in 0.2 s" in str(error)
    assert (await log.read(4))[-1] == ("closed", 3)
    assert await ref.ask(Probe.note, "alive") == "alive"


@pytest.mark.ray_too
@pytest.mark.parametrize("generator", [Source.count, Source.count_beside])
async def test_a_panic_comes_after_the_items_as_the_actors_one_reason(stage, boom, generator):
    ref, _ = await stage.source()
    stream = ref.stream(generator, 50, explode)
    reason = await ref.wait_exit()
    items, error = await read_all(stream)
    assert items == upto(50) and isinstance(error, ActorStopped) and error.may_have_run
    assert error.reason == reason == Panic(Boom("boom"))


@pytest.mark.ray_too
async def test_a_kill_closes_the_generator_and_ends_the_streams_behind_it(stage):
    ref, log = await stage.source()
    first, second = (ref.stream(Source.count, 5, lambda self: self.log.gate()) for _ in "ab")
    await log.reached()
    await ref.kill()
    (items, error), (none, unbegun) = await read_all(first), await read_all(second)
    assert items == upto(5) and error.reason == Killed() and error.may_have_run
    assert none == [] and unbegun.reason == Killed() and not unbegun.may_have_run
    assert await log.read(1) == [("closed", 5)]


def noting(self, item):
    return lambda number: (self.append(number), item(number))[1]


@pytest.mark.ray_too
async def test_the_producer_runs_at_most_64_items_ahead_and_fewer_if_they_are_large(stage):
    ref, _ = await stage.source()
    for item, ahead in [
        (int, 64),
        (lambda n: bytes(2**20), 4),
        (lambda n: {"chunk": Freight(n, 10_000_000)}, 1),
    ]:
        made = await stage.log()
        async with ref.stream(Source.count_beside, None, None, noting(made, item)) as stream:
            await made.read(ahead)
            for read in range(1, 2 * ahead + 1):
                await ref.ask(Probe.note, "a round trip, in which it could run on")
                assert len(await made.read()) <= read - 1 + ahead
                await anext(stream)


@pytest.mark.ray_too
async def test_an_item_is_never_held_back_to_fill_a_batch(stage):
    ref, _ = await stage.source()
    for generator in (Source.count, Source.count_beside):
        async with ref.stream(generator, 3, forever) as stream:
            assert [await anext(stream) for _ in range(3)] == upto(3)


@pytest.mark.only("thread", "process")
async def test_nor_while_the_generator_blocks(stage, where):
    ref, _ = await stage.source(shutdown_timeout=0.1)
    freed = threading.Event()
    block = hold_the_gil if where == "process" else lambda self: freed.wait()
    stream = ref.stream(Source.count_plainly, 3, block)
    assert [await anext(stream) for _ in range(3)] == upto(3)
    freed.set()
    await ref.kill()


@pytest.mark.ray_too
async def test_the_readers_own_time_counts_toward_neither_timeout(stage):
    ref, _ = await stage.source(turn_timeout=1, shutdown_timeout=0.2)
    await ref.ask(Probe.note, "started")
    stream = ref.with_timeout(1).stream(Source.count, 200)
    await asyncio.sleep(1.5)
    assert await read_all(stream) == (upto(200), None)
    assert ref.is_alive


async def close(stream):
    await anext(stream[0])
    stream.pop().close()


async def leave_the_block(stream):
    await anext(stream[0])
    async with stream[0]:
        pass


async def drop(stream):
    await anext(stream[0])
    stream.clear()


async def cancel_a_read(stream):
    await anext(stream[0])
    reading = asyncio.create_task(read_all(stream[0]))
    await asyncio.sleep(0)
    reading.cancel()
    await asyncio.wait([reading])


async def cancel_between_reads(stream):
    async def read_one():
        await anext(stream[0])
        has_read.set()
        await forever()

    has_read = asyncio.Event()
    reading = asyncio.create_task(read_one())
    await has_read.wait()
    reading.cancel()


@pytest.mark.ray_too
async def test_the_generator_is_closed_when_its_reader_leaves_and_the_actor_lives(stage):
    ref, log = await stage.source()
    ways = [close, leave_the_block, drop, cancel_a_read, cancel_between_reads]
    cases = [(one, None, None) for one in GENERATORS]  # these wait for room
    cases += [(one, 2, forever) for one in (Source.count, Source.count_beside)]
    for number, (way, case) in enumerate(((w, c) for w in ways for c in cases), 1):
        stream = [ref.stream(*case)]
        await way(stream)
        assert [entry[0] for entry in await log.read(number)] == ["closed"] * number
    assert await ref.ask(Probe.note, "alive") == "alive"


async def keep_a_stream(source, self):
    self.stream, self.cycle = source.stream(Source.count), self
    await anext(self.stream)
    return os.getpid()


@pytest.mark.ray_too
async def test_it_is_closed_when_its_readers_actor_ends(stage):
    for reader_is_placed in (True, False):
        reader, _ = await stage.probe(**{} if reader_is_placed else {"placement": None})
        source, log = await stage.source(**{"placement": None} if reader_is_placed else {})
        await wait(reader, partial(keep_a_stream, source))
        await reader.stop()
        assert (await log.read(1))[0][0] == "closed"
        assert await source.ask(Probe.note, "alive") == "alive"


@pytest.mark.ray_too
async def test_a_reader_whose_worker_gets_sigkill_frees_the_producer(stage):
    source, log = await stage.source()
    reader, _ = await stage.probe(placement=OnProcess())
    os.kill(await wait(reader, partial(keep_a_stream, source)), signal.SIGKILL)
    assert (await log.read(1))[0][0] == "closed"
    assert await source.ask(Probe.note, "alive") == "alive"


@pytest.mark.only("process")
async def test_a_producer_whose_worker_gets_sigkill_has_its_items_read_first(stage):
    ref, _ = await stage.source()
    stream = ref.stream(Source.count_plainly, 40, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    items, error = await read_all(stream)
    assert items == upto(40) and error.reason == await ref.wait_exit()


@pytest.mark.ray_too
@pytest.mark.parametrize("how", ["stop", "drain", "shutdown", "pool"])
async def test_a_stalled_stream_is_closed_once_an_exit_is_requested(stage, how):
    log = await stage.log()
    spec = stage.source_spec(log, shutdown_timeout=3 if how == "shutdown" else 0.3, name="source")
    if how == "pool":
        spec = Pool.spec(spec.options(name=None), size=1).options(name="source")
    top = await stage.system.spawn(Supervisor.spec(spec.options(restart="temporary")))
    ref = stage.system.whereis("source", Source)
    stream = ref.stream(Source.count)
    assert await anext(stream) == 1
    ref.tell(Probe.note, "behind")
    await {"stop": ref.stop, "shutdown": top.stop}.get(how, ref.drain)()

    reason = Shutdown() if how == "shutdown" else Normal()
    items, error = await read_all(stream)
    assert ref.exit_reason == reason and isinstance(error, ActorStopped)
    (closed, made), *rest = await log.read(2 if how == "stop" else 3)
    assert [1, *items] == upto(made) and closed == "closed"
    assert rest == ["behind"] * (how != "stop") + [("stop", error.reason)]


@pytest.mark.ray_too
async def test_a_stop_lets_a_stream_finish_whose_reader_keeps_up(stage):
    ref, _ = await stage.source(shutdown_timeout=60)
    stream = ref.stream(Source.count, 300)
    assert await anext(stream) == 1
    ref.stop()
    assert await read_all(stream) == (upto(300)[1:], None)
    assert await ref.wait_exit() == Normal()


@pytest.mark.ray_too
async def test_a_reader_that_asks_the_actor_which_its_stream_holds(stage):
    ref, log = await stage.source(name="source")
    for recipient in (ref, stage.system.address("source", Source)):
        async with recipient.stream(Source.count) as stream:
            await anext(stream)
            with pytest.raises(Deadlock, match=r"note\(\) waits for the stream .*count\(\)"):
                await recipient.ask(Probe.note, "never")
            with pytest.raises(Deadlock):
                await anext(recipient.stream(Source.count_beside))
            with pytest.raises(AskTimeout, match=r"the stream count\(\)"):  # a task lies between
                await asyncio.gather(recipient.with_timeout(0.1).ask(Probe.note, "never"))
            assert await anext(stream) == 2

    def from_a_thread():
        with ref.stream(Source.count) as stream, pytest.raises(Deadlock):
            ref.ask(Probe.note, next(stream)).result()

    await asyncio.to_thread(from_a_thread)
    assert [entry[0] for entry in await log.read(3)] == ["closed"] * 3


@pytest.mark.ray_too
async def test_it_is_no_deadlock_if_the_stream_can_end_or_holds_no_turn(stage):
    ref, _ = await stage.source()
    async with ref.stream(Source.count_beside) as stream:
        assert await ref.ask(Probe.note, await anext(stream)) == 1
    earlier = ref.ask(Source.beside, lambda self: asyncio.sleep(0.1, "answered"))
    async with ref.stream(Source.count) as stream:
        await anext(stream)
        assert await earlier == "answered"


@pytest.mark.ray_too
async def test_a_turn_that_reads_from_its_own_actor_gets_deadlock(stage):
    ref, _ = await stage.source(name="source")

    async def read_from_itself(self):
        recipients = (self.ctx.ref, self.ctx.system.address("source", Source))
        streams = [one.stream(generator) for one in recipients for generator in GENERATORS]
        return [type((await read_all(stream))[1]) for stream in streams]

    assert await wait(ref, read_from_itself) == [Deadlock] * 6
    assert await ref.ask(
        Source.beside, lambda self: read_all(self.ctx.ref.stream(Source.count, 2))
    ) == ([1, 2], None)


class Unloadable:
    def __reduce__(self):
        return explode, ()


@pytest.mark.only("process")
@pytest.mark.ray_too
async def test_an_item_that_cannot_travel_ends_only_its_stream(stage):
    ref, log = await stage.source()
    for bad, kind in [(threading.Lock, TypeError), (Unloadable, Boom)]:
        item = partial(lambda bad, n: bad() if n == 3 else n, lambda bad=bad: bad())
        items, error = await read_all(ref.stream(Source.count, None, None, item))
        assert items == [1, 2] and isinstance(error, kind)
    assert len(await log.read(2)) == 2 and await ref.ask(Probe.note, "alive") == "alive"


@pytest.mark.only("process")
async def test_an_item_is_what_it_was_when_it_was_yielded(stage):
    ref, _ = await stage.source()
    growing = partial(lambda seen, n: (seen.append(n), seen)[1], [])
    items, _ = await read_all(ref.stream(Source.count, 3, None, growing))
    assert items == [[1], [1, 2], [1, 2, 3]]


@pytest.mark.only("process")
async def test_from_a_thread_in_a_worker_and_from_a_workers_worker(stage):
    parent, log = await stage.probe()
    for placement in (OnThread(), OnProcess()):
        spec = Source.spec(log).options(placement=placement)
        ref = await wait(parent, lambda self, spec=spec: self.ctx.spawn(spec))
        assert await read_all(ref.stream(Source.count, 300)) == (upto(300), None)
        async with ref.stream(Source.count) as stream:
            with pytest.raises(Deadlock):
                await ref.ask(Probe.note, await anext(stream))
    assert len(await log.read(4)) == 4


async def test_propagated_variables_reach_a_generator(actor_loop, placement):
    async with System(propagate=[TENANT]) as system:
        ref, _ = await Stage(system, placement).source()
        TENANT.set("acme")
        streams = [ref.stream(one, 100, None, lambda _: TENANT.get()) for one in GENERATORS]
        for stream in streams:
            assert await read_all(stream) == (["acme"] * 100, None)
        TENANT.set(None)
        assert await do(ref, lambda _: TENANT.get()) is None
