"""The pytest plugin. An `async def` test that uses one of its fixtures runs on `actor_loop`.

pytest loads it in every project of an environment that has Exeunt. So it is outside the package,
imports that only once a fixture is used, and leaves every other test alone. Its hook wrappers are
of the old style, which is all that pluggy has before 1.1.
"""

from __future__ import annotations

import inspect
import os
import re
import shlex
from argparse import ArgumentError
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from exeunt import System
    from exeunt.testing import Recorder
    from exeunt.testing._plugin import Harness

_SEEDS = 100
_OPTION = "--actor-seed"
_IN_USE = "_exeunt_in_use"


@pytest.fixture
def _exeunt_in_use() -> None:
    """Tells our fixtures from a project's own that have the same names."""


@pytest.fixture
def actor_loop_factory() -> Callable[[], AbstractEventLoop]:
    """Makes `actor_loop`. Override it for real time, or for uvloop."""
    from exeunt.testing import virtual_loop

    return virtual_loop


@pytest.fixture
def actor_seed() -> int | None:
    """The seed of this run of a test that is marked `simulate`, and otherwise `None`."""
    return None


@pytest.fixture
def actor_loop(
    actor_loop_factory: Callable[[], AbstractEventLoop],
    actor_seed: int | None,
    _exeunt_in_use: None,
) -> Iterator[AbstractEventLoop]:
    """The event loop that the test runs on. By default its time is virtual."""
    from exeunt.testing import simulated_loop

    if actor_seed is None:
        loop = actor_loop_factory()
    else:
        loop = simulated_loop(actor_seed, actor_loop_factory)
    yield loop
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture
def _actor_harness(actor_loop: AbstractEventLoop, _exeunt_in_use: None) -> Iterator[Harness]:
    from exeunt.testing._plugin import Harness

    harness = Harness(actor_loop)
    yield harness
    harness.check()


@pytest.fixture
def actor_system(_actor_harness: Harness) -> System:
    """A running system. It fails the test on a leak, a stuck actor or an unexpected panic."""
    return _actor_harness.system


@pytest.fixture
def actor_events(_actor_harness: Harness) -> Recorder:
    """The events of `actor_system`."""
    return _actor_harness.recorder


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Iterator[None]:
    """Add our option after the project's own, so that one of the same name wins."""
    yield
    _add_option(parser, early_config)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    """Add our option now if a conftest.py loaded this plugin, too late for the hook above."""
    if any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin()):
        _add_option(parser, pluginmanager.get_plugin("pytestconfig"))


def _add_option(parser: pytest.Parser, config: object) -> None:
    """Add the option unless its name is taken.

    A new pytest raises at once for a taken name. An old one fails later, so look in its
    `_opt2dest`.
    """
    text = "run each test that is marked `simulate` under this one seed"
    if _OPTION not in getattr(config, "_opt2dest", ()):
        with suppress(ArgumentError):
            group = parser.getgroup("exeunt")
            group.addoption(_OPTION, dest="exeunt_seed", type=int, metavar="SEED", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = f"simulate(seeds={_SEEDS}): run the test under so many seeds, or under those in a list"
    config.addinivalue_line("markers", text)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("simulate")
    if marker is None or _IN_USE not in metafunc.fixturenames:
        return
    seeds = _seeds_of(marker)
    if (replayed := metafunc.config.getoption("exeunt_seed", None)) is not None:
        seeds = [replayed]
    metafunc.parametrize("actor_seed", seeds, ids=lambda seed: f"seed{seed}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Explain our marker on an `async def` test that nothing would run, for lack of a fixture."""
    fixtures = set(getattr(item, "fixturenames", ()))
    if _IN_USE in fixtures or item.get_closest_marker("simulate") is None:
        return
    declared = [line for line in item.config.getini("markers") if re.match(r"simulate\b", line)]
    runners = {hook.plugin_name for hook in item.ihook.pytest_pyfunc_call.get_hookimpls()}
    if (
        len(declared) == 1
        and inspect.iscoroutinefunction(getattr(item, "obj", None))
        and runners <= {"python", "anyio", "asyncio", "exeunt", __name__}
        and "anyio_backend" not in fixtures
        and item.get_closest_marker("asyncio") is None
    ):
        pytest.fail(f"{item.name} is marked `simulate`, so give it actor_system.", pytrace=False)


def _seeds_of(marker: pytest.Mark) -> list[int]:
    given = [*marker.args, *marker.kwargs.values()] or [_SEEDS]
    seeds = range(given[0]) if type(given[0]) is int else given[0]
    listed = isinstance(seeds, (list, tuple, range)) and {type(seed) for seed in seeds} == {int}
    if not listed or len(given) > 1 or set(marker.kwargs) - {"seeds"}:
        advice = "Write @pytest.mark.simulate(seeds=100), or list them, as in seeds=[3, 17]."
        pytest.fail(advice, pytrace=False)
    return list(seeds)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    if outcome.excinfo or _IN_USE not in getattr(item, "fixturenames", ()):
        return
    report = outcome.get_result()
    seed = item.callspec.params.get("actor_seed") if hasattr(item, "callspec") else None
    if report.failed and seed is not None:
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        test = f"{path}::{item.nodeid.partition('::')[2]}"
        replay = f"pytest {shlex.quote(test)} {_OPTION}={seed}"
        report.sections.append(("simulation", f"It failed under seed {seed}. Replay it: {replay}"))


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    """Wrap an async test in a plain function, so no other plugin runs it, in any load order."""
    original = pyfuncitem.obj
    plain = _as_plain_function(pyfuncitem) if _IN_USE in pyfuncitem.funcargs else None
    if plain is None:
        yield
        return
    pyfuncitem.obj = plain
    try:
        yield
    finally:
        pyfuncitem.obj = original


def _as_plain_function(item: pytest.Function) -> Callable[..., None] | None:
    fixtures: dict[str, Any] = item.funcargs
    # Another plugin may have wrapped the test, to run it on a loop of its own.
    test = inspect.unwrap(item.obj, stop=inspect.iscoroutinefunction)
    if not inspect.iscoroutinefunction(test):
        return None
    if (
        inspect.isfunction(test)
        and item.instance is not None
        and "self" in inspect.signature(test).parameters
    ):
        test = test.__get__(item.instance)

    def run(**arguments: object) -> None:
        if harness := fixtures.get("_actor_harness"):
            harness.run(test(**arguments))
        else:
            fixtures["actor_loop"].run_until_complete(test(**arguments))

    return run
