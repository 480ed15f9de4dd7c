"""Processes under load are killed at random. The fixtures check that nothing is left."""

import asyncio
import itertools
import os
import random
import signal
from collections import Counter

import pytest

from exeunt import ActorStopped, OnProcess, Pool
from exeunt.events import ActorExited, ActorStarted
from tests.placement.cast import Tallyman
from tests.placement.machine import descendants

KILLS = int(os.environ.get("EXEUNT_KILLS", "60"))


@pytest.mark.timeout(600)
async def test_every_request_is_answered_once(system, events, tmp_path):
    chance, answers = random.Random(1), Counter()
    numbers, killing = itertools.count(), True
    pids = asyncio.Queue()
    seen = set()

    async def load():
        while killing:
            number = next(numbers)
            try:
                echo, pid, ref = await pool.ask(Tallyman.count, number)
            except ActorStopped as error:
                assert error.reason.is_abnormal
                answers[number, "maybe" if error.may_have_run else "never"] += 1
                continue
            answers[echo, "ran"] += 1
            if ref not in seen:
                seen.add(ref)
                pids.put_nowait((pid, ref))

    worker = Tallyman.spec(tmp_path / "runs").options(placement=OnProcess())
    pool = await system.spawn(Pool.spec(worker, size=4, max_restarts=None))
    async with asyncio.TaskGroup() as group:
        for _ in range(8):
            group.create_task(load())
        for _ in range(KILLS):
            pid, ref = await pids.get()
            await asyncio.sleep(chance.random() / 200)
            if chance.random() < 0.2:
                ref.kill()
            else:
                os.kill(pid, chance.choice([signal.SIGKILL, signal.SIGTERM]))
            assert (await ref.wait_exit()).is_abnormal
        killing = False
    await system.shutdown()

    runs = Counter(map(int, (tmp_path / "runs").read_text().split()))
    assert sorted(number for number, _ in answers.elements()) == list(range(next(numbers)))
    allowed = {"ran": {1}, "maybe": {0, 1}, "never": {0}}
    assert [key for key in answers if runs[key[0]] not in allowed[key[1]]] == []
    assert sum(outcome == "maybe" for _, outcome in answers) > KILLS / 10
    exits = Counter(event.ref for event in events.of(ActorExited))
    assert {exits[event.ref] for event in events.of(ActorStarted)} == {1}
    assert not descendants()
