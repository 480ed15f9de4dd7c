import pytest

PRELUDE = """
import asyncio, contextlib, threading
from exeunt import Actor

class Worker(Actor):
    def crash(self):
        raise KeyError("oops")

    def untidy(self):
        self.ctx.on_release(self.crash)

    def leak_task(self):
        self.task = asyncio.create_task(asyncio.Event().wait())

    def leak_thread(self):
        threading.Thread(target=threading.Event().wait, name="stray", daemon=True).start()

    async def resist(self):
        for _ in range(100):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    def behave(self):
        pass

class TestIt:
    async def test_it(self, actor_system, actor_events):
        actor_events.expect_panic({expected})
        (await actor_system.spawn(Worker.spec())).tell(Worker.{handler})
        await asyncio.sleep(3600)
"""


@pytest.mark.parametrize(
    ("handler", "expected", "complaint"),
    [
        ("behave", "OSError", None),
        ("crash", "LookupError", None),
        ("crash", "OSError", "*An actor panicked*expect_panic(KeyError)*"),
        ("untidy", "OSError", "*An actor panicked*"),
        ("leak_task", "OSError", "*A task was left running*"),
        ("leak_thread", "OSError", "*A thread was left running: stray*"),
        ("resist", "OSError", "*Worker#1 is stuck in resist()*"),
    ],
)
def test_the_fixture_fails_a_test_that_leaks_or_panics(pytester, handler, expected, complaint):
    pytester.makepyfile(PRELUDE.format(handler=handler, expected=expected))
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=int(not complaint), failed=int(bool(complaint)))
    if complaint:
        result.stdout.fnmatch_lines([complaint])


def run_with(pytester, monkeypatch, plugins, *options):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return pytester.runpytest_subprocess(*(f"-p{name}" for name in plugins.split()), *options)


@pytest.mark.parametrize("plugins", ["exeunt anyio", "anyio exeunt"])
def test_beside_anyio_each_test_runs_on_its_own_plugins_loop(pytester, monkeypatch, plugins):
    pytester.makepyfile("""
        import asyncio, pytest, anyio.pytest_plugin

        pytestmark = pytest.mark.anyio

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        async def test_ours(actor_loop, actor_system):
            assert asyncio.get_running_loop() is actor_loop

        @pytest.mark.simulate
        async def test_theirs():
            assert anyio.pytest_plugin._current_runner.get_loop() is asyncio.get_running_loop()
    """)
    run_with(pytester, monkeypatch, plugins).assert_outcomes(passed=2)


def test_a_projects_own_marker_fixtures_and_option_are_left_alone(pytester, monkeypatch):
    pytester.makeconftest("""
        import asyncio, pytest

        def pytest_addoption(parser):
            parser.addoption("--actor-seed")

        @pytest.fixture
        def actor_loop():
            return "the project's"

        @pytest.fixture
        def actor_system(actor_loop):
            return "the project's"

        @pytest.fixture
        def anyio_backend():
            return "asyncio"
    """)
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.simulate("rain", days=3)
        def test_marker(request):
            assert request.config.getoption("actor_seed") == "theirs"

        @pytest.mark.anyio
        @pytest.mark.simulate(seeds=3)
        async def test_fixtures(actor_loop, actor_system):
            assert actor_loop == actor_system == "the project's"

        @pytest.mark.parametrize("actor_seed", [1])
        def test_failure(actor_seed):
            assert False

        def test_nothing_of_the_package_is_imported():
            assert "exeunt" not in sys.modules
    """)
    result = run_with(pytester, monkeypatch, "anyio exeunt", "--actor-seed=theirs")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.no_fnmatch_line("*Replay it*")


@pytest.mark.parametrize("module", ["_exeunt_pytest", "exeunt.testing._plugin"])
def test_a_conftest_can_load_it(pytester, monkeypatch, module):
    pytester.makeconftest(f"pytest_plugins = [{module!r}]")
    pytester.makepyfile("""
        import pytest

        @pytest.mark.simulate
        async def test_it(actor_system, actor_seed):
            assert actor_seed == 7
    """)
    run_with(pytester, monkeypatch, "", "--actor-seed=7").assert_outcomes(passed=1)
