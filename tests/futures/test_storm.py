"""Thousands of calls, with every kind of trouble mixed in."""

import concurrent.futures as futures
import os
from collections import Counter
from random import Random

import pytest

from exeunt.futures import Executor, TaskTimeout, WorkerLost
from tests.futures.calls import act

CALLS = 5000
ODDS = {
    "nothing": 4750,
    "nap": 100,
    "raise": 100,
    "hang": 8,
    "segfault": 5,
    "exit": 5,
    "sigkill": 5,
    "leak": 8,
}
ERRORS = {"raise": ValueError, "hang": TaskTimeout} | dict.fromkeys(
    ("segfault", "exit", "sigkill"), WorkerLost
)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXEUNT_STORMS", "2"))))
def test_each_future_ends_once_and_rightly(board, seed):
    chance, endings = Random(seed), Counter()
    # Under `retire_above` no call goes in a batch, so only every other storm has it.
    retries, limit = seed % 2, 100 * 2**20 if seed % 2 else None
    whats = chance.choices(list(ODDS), list(ODDS.values()), k=CALLS)
    with Executor(3, retries=retries, retire_above=limit, max_tasks_per_child=700) as executor:
        limited, submitted = executor.with_options(timeout=1), []
        for number, what in enumerate(whats):
            future = (limited if what == "hang" else executor).submit(
                act, str(board.folder), number, what
            )
            if number % 2:
                future.add_done_callback(lambda _, number=number: endings.update([number]))
            submitted.append(future)
        cancelled = set()
        for number in range(0, CALLS, 50):
            futures.wait([submitted[number]])
            if chance.random() < 0.1:
                executor.resize(chance.randint(1, 4))
            victim = number + chance.choice([1, 2, 5, 20, 49])
            if chance.random() < 0.3 and submitted[victim].cancel():
                cancelled.add(victim)

    runs = Counter(map(int, board.read("ran")))
    assert endings == Counter(range(1, CALLS, 2)) and cancelled
    for number, (what, future) in enumerate(zip(whats, submitted, strict=True)):
        tries = 1 + retries * (ERRORS.get(what) in (TaskTimeout, WorkerLost))
        if number in cancelled:
            assert future.cancelled() and runs[number] <= tries
        elif what in ERRORS:
            assert (type(future.exception(0)), runs[number]) == (ERRORS[what], tries)
        else:
            assert (future.result(0), runs[number]) == (number, 1)
