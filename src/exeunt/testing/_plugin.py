"""The system behind the pytest fixtures, and the checks on what a test has left."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

import pytest

from exeunt import ShutdownIncomplete, System
from exeunt.testing._clock import other_threads
from exeunt.testing._recorder import Recorder

pytest_plugins = ["_exeunt_pytest"]  # so that naming this module to pytest loads the fixtures too

_THREAD_GRACE = 1.0


class Harness:
    """One test's system and recorder. It fails the test on a leak or an unexpected panic."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.system = System()
        self.recorder = Recorder(self.system)
        self._threads = set(threading.enumerate())
        self._tasks = asyncio.all_tasks(loop)
        self._finished = False
        loop.run_until_complete(self.system.__aenter__())

    def run(self, test: Coroutine[Any, Any, object]) -> None:
        self._threads = set(threading.enumerate())  # those of other fixtures are theirs to end
        try:
            self.loop.run_until_complete(test)
        finally:
            problems = self.finish()
        _fail_on(problems)

    def check(self) -> None:
        _fail_on(self.finish())

    def finish(self) -> list[str]:
        """Shut the system down, and list what the test should not have left."""
        if self._finished:
            return []
        self._finished = True
        problems = []
        try:
            self.loop.run_until_complete(self.system.__aexit__(None, None, None))
        except ShutdownIncomplete as error:
            problems.append(str(error))
        for panic in self.recorder.unexpected_panics():
            advice = f"If it is meant, call actor_events.expect_panic({panic.type_name})."
            problems.append(f"An actor panicked. {advice}\n{panic.traceback}")
        if tasks := asyncio.all_tasks(self.loop) - self._tasks:
            problems += [f"A task was left running: {task!r}" for task in tasks]
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        for thread in other_threads() - self._threads:
            thread.join(_THREAD_GRACE)
            if thread.is_alive():
                problems.append(f"A thread was left running: {thread.name}")
        return problems


def _fail_on(problems: list[str]) -> None:
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
