"""The pytest fixtures. An `async def` test that uses one of them runs on `actor_loop`."""

from __future__ import annotations

import asyncio
import inspect
import os
import shlex
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any

import pytest

from exeunt import ShutdownIncomplete, System
from exeunt.testing._clock import other_threads, virtual_loop
from exeunt.testing._recorder import Recorder
from exeunt.testing._simulation import simulated_loop

_THREAD_GRACE = 1.0
_SEEDS = 100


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
def actor_seed() -> int | None:
    """The seed of this run of a test that is marked `simulate`, and otherwise `None`."""
    return None


@pytest.fixture
def actor_loop(
    actor_loop_factory: Callable[[], asyncio.AbstractEventLoop], actor_seed: int | None
) -> Iterator[asyncio.AbstractEventLoop]:
    """The event loop that the test runs on. By default its time is virtual."""
    if actor_seed is None:
        loop = actor_loop_factory()
    else:
        loop = simulated_loop(actor_seed, actor_loop_factory)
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


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run each test that is marked `simulate` under this one seed"
    parser.getgroup("exeunt").addoption("--actor-seed", type=int, metavar="SEED", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = f"simulate(seeds={_SEEDS}): run the test under so many seeds, or under those in a list"
    config.addinivalue_line("markers", text)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("simulate")
    if marker is None:
        return
    seeds = _seeds_of(marker)
    if "actor_loop" not in metafunc.fixturenames:
        _fail_on([f"{metafunc.definition.name} is marked `simulate`, so give it actor_system."])
    if (replayed := metafunc.config.getoption("actor_seed")) is not None:
        seeds = [replayed]
    metafunc.parametrize("actor_seed", seeds, ids=lambda seed: f"seed{seed}")


def _seeds_of(marker: pytest.Mark) -> list[int]:
    given = [*marker.args, *marker.kwargs.values()] or [_SEEDS]
    seeds = range(given[0]) if type(given[0]) is int else given[0]
    listed = isinstance(seeds, (list, tuple, range)) and {type(seed) for seed in seeds} == {int}
    if not listed or len(given) > 1 or set(marker.kwargs) - {"seeds"}:
        _fail_on(["Write @pytest.mark.simulate(seeds=100), or list them, as in seeds=[3, 17]."])
    return list(seeds)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, object]:
    report = yield
    seed = item.callspec.params.get("actor_seed") if hasattr(item, "callspec") else None
    if report.failed and seed is not None:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = f"{path}::{item.nodeid.partition('::')[2]}"
        replay = f"pytest {shlex.quote(test)} --actor-seed={seed}"
        report.sections.append(("simulation", f"It failed under seed {seed}. Replay it: {replay}"))
    return report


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
