"""How time and memory grow, and how late a busy actor makes a timer."""

import asyncio
import gc
import json
import logging
import resource
import sys
import time
from collections.abc import AsyncIterator, Callable
from statistics import median
from typing import Any

from bench.contenders.exeunt import Counter, ask_async, ask_plain
from bench.measure import (
    blocks_kept,
    bytes_kept,
    cpu_seconds,
    in_fresh_process,
    on_stock_loop,
    print_table,
)
from exeunt import Actor, ActorStopped, DynamicSupervisor, Ref, Supervisor, System

SMALL, LARGE = 10_000, 100_000


class Worker(Actor):
    def link(self, peer: Ref[Any]) -> None:
        self.ctx.link(peer)

    def crash(self) -> None:
        raise ValueError

    def spin(self, seconds: float) -> None:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
        self.ctx.ref.tell(Worker.spin, seconds)

    async def spin_async(self, seconds: float) -> None:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until:
            pass
        self.ctx.ref.tell(Worker.spin_async, seconds)


# Each of these builds n things, yields, and takes them down again.


async def children(system: System, n: int) -> AsyncIterator[None]:
    supervisor = await system.spawn(Supervisor.spec(*[Worker.spec()] * n))
    yield
    await supervisor.stop()


async def dynamic_children(system: System, n: int) -> AsyncIterator[None]:
    supervisor = await system.spawn(DynamicSupervisor.spec())
    refs = [await supervisor.ask(DynamicSupervisor.start_child, Worker.spec()) for _ in range(n)]
    yield
    for ref in refs:
        await supervisor.ask(DynamicSupervisor.terminate_child, ref)


async def links(system: System, n: int) -> AsyncIterator[None]:
    refs = [await system.spawn(Worker.spec())]
    for index in range(n):  # half of them make a star, and half a chain
        refs.append(await system.spawn(Worker.spec()))
        await refs[-1].ask(Worker.link, refs[0 if index < n // 2 else -2])
    yield
    refs[0].kill()
    for ref in refs:
        await ref.wait_exit()


async def queued_messages(system: System, n: int) -> AsyncIterator[None]:
    counter = await system.spawn(Counter.spec())
    replies = [counter.with_timeout(60).ask(Counter.add, 1) for _ in range(n)]
    yield
    assert await replies[-1] == n


Shape = Callable[[System, int], AsyncIterator[None]]
SHAPES: list[Shape] = [children, dynamic_children, links, queued_messages]


async def built(shape: Shape, n: int, *, and_taken_down: bool) -> AsyncIterator[None]:
    async with System() as system:
        steps = shape(system, n)
        yield
        await anext(steps)
        if and_taken_down:
            await anext(steps, None)
        yield
        await anext(steps, None)


def growth(name: str, n: int) -> list[float]:
    shape = globals()[name]
    seconds = median(cpu_seconds(built(shape, n, and_taken_down=True)) for _ in range(3))
    return [seconds / n, bytes_kept(built(shape, n, and_taken_down=False)) / n]


async def restarts(n: int) -> AsyncIterator[None]:
    async with System() as system:
        await system.spawn(Supervisor.spec(Worker.spec().options(name="w"), max_restarts=None))
        worker = system.address("w", Worker)
        crashes = 0
        yield
        for _ in range(n):
            try:
                await worker.ask(Worker.crash)
            except ActorStopped as error:
                crashes += error.may_have_run
        yield
        assert crashes == n


def leak(name: str, n: int) -> float:
    workloads = {"ask_plain": ask_plain, "ask_async": ask_async, "restarts": restarts}
    return blocks_kept(workloads[name](n))


async def million() -> list[float]:
    def resident() -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    before, began = resident(), time.perf_counter()
    async with System() as system:
        refs = [await system.spawn(Counter.spec()) for _ in range(1_000_000)]
        spawned, size = time.perf_counter(), resident() - before
    stopped = time.perf_counter()
    assert not any(ref.is_alive for ref in refs)
    return [spawned - began, stopped - spawned, size]


async def lateness(how: str, handler: float) -> list[float]:
    """The median and the worst lateness of a sleeping task, beyond one handler's length."""

    async def flood() -> None:
        while True:
            await counter.ask(Counter.add, 1)

    async with System() as system:
        worker, counter = await system.spawn(Worker.spec()), await system.spawn(Counter.spec())
        task = asyncio.create_task(flood() if how == "asks" else asyncio.sleep(0))
        if how == "crowd":
            for _ in range(100):
                (await system.spawn(Worker.spec())).tell(Worker.spin_async, handler)
        elif how != "asks":
            worker.tell(Worker.spin if how == "plain" else Worker.spin_async, handler)
        gc.collect()
        delays = []
        for _ in range(100):
            began = time.perf_counter()
            await asyncio.sleep(0.003)
            delays.append(max(0, time.perf_counter() - began - 0.003 - handler))
        task.cancel()
        for actor in system.snapshot():
            actor.ref.kill()
    return [median(delays), max(delays)]


def main() -> None:
    def measured(*arguments: object) -> Any:
        return in_fresh_process("bench.scale", json.dumps(arguments))

    up, down, size = measured("million")
    print(
        f"A million idle actors: {size / 1e6:,.0f} MB resident, {up:.1f} s up, {down:.1f} s down\n"
    )

    rows = []
    for shape in SHAPES:
        small, large = (measured("growth", shape.__name__, n) for n in (SMALL, LARGE))
        time_, size = (f"{large[i] / small[i]:.2f}" for i in (0, 1))
        each = f"{large[0] * 1e6:.0f} µs, {large[1]:,.0f} B"
        rows.append([shape.__name__.replace("_", " "), each, time_, size])
    print_table(
        [
            "Built and taken down",
            "Each, at 100,000",
            "Time each / at 10,000",
            "Memory each / at 10,000",
        ],
        rows,
    )

    rows = []
    for name, n in [("ask_plain", 10**6), ("ask_async", 10**6), ("restarts", 10**5)]:
        kept = (f"{measured('leak', name, count):,}" for count in (n // 10, n))
        rows.append(
            [
                f"{n:,} {name}".replace("ask_plain", "plain asks").replace(
                    "ask_async", "async asks"
                ),
                *kept,
            ]
        )
    print_table(["Objects left allocated", "After a tenth", "After all"], rows)

    rows = []
    for how, handler in [
        ("asks", 0),
        ("crowd", 0),
        *((how, s) for how in ("plain", "async") for s in (0, 0.005, 0.02)),
    ]:
        titles = {"asks": "a loop of asks", "crowd": "100 busy async actors"}
        title = titles.get(how, f"{how} handlers of {handler * 1000:g} ms")
        rows.append(
            [title, *(f"{late * 1000:.1f} ms" for late in measured("lateness", how, handler))]
        )
    print_table(["A timer's delay beyond one handler, beside", "Median", "Worst of 100"], rows)


if __name__ == "__main__":
    logging.disable()
    if sys.argv[1:]:
        function, *arguments = json.loads(sys.argv[1])
        result = globals()[function](*arguments)
        print(json.dumps(on_stock_loop(result) if asyncio.iscoroutine(result) else result))
    else:
        main()
