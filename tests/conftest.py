"""Every test that uses `system` runs on asyncio and on uvloop, in virtual time unless marked."""

import asyncio
import itertools
import signal
import sys
from functools import partial

import pytest

from exeunt.testing import virtual_loop
from tests import postgres

_DATABASES = itertools.count()

# A shell's `&` has SIGINT ignored, which the programs that tests interrupt would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

LOOPS = {"asyncio": asyncio.new_event_loop}
if sys.platform != "win32":
    import uvloop

    LOOPS["uvloop"] = uvloop.new_event_loop


@pytest.fixture(params=LOOPS)
def loop_name(request):
    return request.param


@pytest.fixture
def actor_loop_factory(request, loop_name):
    factory = LOOPS[loop_name]
    real = request.node.get_closest_marker("real_time")
    return factory if real else partial(virtual_loop, factory)


@pytest.fixture
def system(actor_system):
    return actor_system


@pytest.fixture
def events(actor_events):
    return actor_events


@pytest.fixture
def boom(actor_events):
    """Declares that the test's actors may panic with `Boom`."""
    from tests.probe import Boom

    actor_events.expect_panic(Boom)


@pytest.fixture(scope="session")
def postgres_url():
    with postgres.server() as url_of:
        yield url_of


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/state.db"
    url_of, name = request.getfixturevalue("postgres_url"), f"test_{next(_DATABASES)}"
    postgres.execute(url_of("postgres"), f"CREATE DATABASE {name}")
    return url_of(name)
