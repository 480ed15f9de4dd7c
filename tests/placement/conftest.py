"""A test that takes `placement` runs on each. These tests use real time, and leave no process."""

import pytest

from exeunt import OnProcess, OnThread
from tests.conftest import LOOPS
from tests.placement.cast import Stage
from tests.placement.machine import descendants, descriptors
from tests.probe import Probe
from tests.ray_cluster import cluster


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    if "where" in metafunc.fixturenames and not (only and not only.args):  # or it names its own
        places = list(only.args if only else ("inline", "thread", "process"))
        if metafunc.definition.get_closest_marker("ray_too"):
            places.append("ray")
        marked = [pytest.param(p, marks=[pytest.mark.ray] * (p == "ray")) for p in places]
        metafunc.parametrize("where", marked)


@pytest.fixture
def loop_name():
    return "asyncio"


@pytest.fixture
def actor_loop_factory(loop_name):
    return LOOPS[loop_name]


@pytest.fixture(autouse=True)
def patient_asks(monkeypatch):
    """On a real clock, the usual 5 s would be an assertion about the machine."""
    monkeypatch.setattr(Probe, "ask_timeout", 60)


@pytest.fixture(scope="session")
def ray_nodes():
    with cluster() as nodes:
        yield nodes


@pytest.fixture(autouse=True)
def nothing_is_left(request, loop_name):
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("ray_nodes")
        yield
        return
    LOOPS[loop_name]().close()  # uvloop's first opens a pipe for good
    before = descendants(), descriptors()
    yield
    assert descendants() <= before[0]
    assert descriptors() <= before[1]


@pytest.fixture
def placement(where):
    if where == "ray":
        from exeunt.ray import OnRay

        return OnRay(resources={"second": 1})
    return {"inline": None, "thread": OnThread(), "process": OnProcess()}[where]


@pytest.fixture
def stage(system, placement):
    return Stage(system, placement)
