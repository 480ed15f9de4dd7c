"""The pytest fixtures. An `async def` test that uses one of them runs on `actor_loop`."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import pytest

from exeunt import ShutdownIncomplete, System
from exeunt.testing._clock import other_threads, virtual_loop
from exeunt.testing._recorder import Recorder

_THREAD_GRACE = 1.0


class _Harness:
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


@pytest.fixture
def actor_loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    """Makes `actor_loop`. Override it for real time, or for uvloop."""
    return virtual_loop


@pytest.fixture
def actor_loop(
    actor_loop_factory: Callable[[], asyncio.AbstractEventLoop],
) -> Iterator[asyncio.AbstractEventLoop]:
    """The event loop that the test runs on. By default its time is virtual."""
    loop = actor_loop_factory()
    yield loop
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture
def _actor_harness(actor_loop: asyncio.AbstractEventLoop) -> Iterator[_Harness]:
    harness = _Harness(actor_loop)
    yield harness
    _fail_on(harness.finish())


@pytest.fixture
def actor_system(_actor_harness: _Harness) -> System:
    """A running system. It fails the test on a leak, a stuck actor or an unexpected panic."""
    return _actor_harness.system


@pytest.fixture
def actor_events(_actor_harness: _Harness) -> Recorder:
    """The events of `actor_system`."""
    return _actor_harness.recorder


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    fixtures: dict[str, Any] = pyfuncitem.funcargs
    if "actor_loop" not in fixtures:
        return None
    # Another plugin may have wrapped the test, to run it on a loop of its own.
    test = inspect.unwrap(pyfuncitem.obj, stop=inspect.iscoroutinefunction)
    if not inspect.iscoroutinefunction(test):
        return None
    if (
        inspect.isfunction(test)
        and pyfuncitem.instance is not None
        and "self" in inspect.signature(test).parameters
    ):
        test = test.__get__(pyfuncitem.instance)
    coroutine = test(**{name: fixtures[name] for name in pyfuncitem._fixtureinfo.argnames})
    if harness := fixtures.get("_actor_harness"):
        harness.run(coroutine)
    else:
        fixtures["actor_loop"].run_until_complete(coroutine)
    return True
