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
