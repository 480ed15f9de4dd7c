"""A fork keeps none of our handlers or sockets, and cannot use the system that it inherited."""

import pytest

from tests.placement.scripts import output

FORK = """
import asyncio, contextlib, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
warnings.simplefilter("ignore", ResourceWarning)  # of the parent's processes, in the fork

def in_a_fork(function):
    if not (pid := os.fork()):
        print(function(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

def sockets():
    found = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/self/fd/{number}"))
    return [name for name in found if name.startswith("socket:")]

def handlers():
    ours = [signal.getsignal(number) for number in signal.valid_signals()]
    return [one for one in ours if "exeunt" in getattr(one, "__module__", "")]
"""


@pytest.mark.parametrize("placement", ["None", "OnThread()", "OnProcess()"])
def test_whatever_a_fork_does_with_its_parents_system_is_an_error_at_once(tmp_path, placement):
    text = f"""{FORK}
def refusals():
    count = 0
    for use in (
        lambda: ref.tell(Worker.call, int),
        lambda: ref.ask(Worker.call, int),
        lambda: address.tell(Worker.call, int),
        lambda: ref.kill(),
        lambda: ref.wait_exit().result(),
        lambda: system.spawn(Worker.spec()),
        lambda: system.whereis("it", Worker),
    ):
        try:
            use()
        except RuntimeError as error:
            count += "is a fork" in str(error)
    with System() as own:
        return count, spawn(own, None).ask(Worker.call, abs, -1).result()

async def main():
    global system, ref, address
    async with System() as system:
        ref = await system.spawn(Worker.spec().options(placement={placement}, name="it"))
        address = system.address("it", Worker)
        in_a_fork(refusals)
        print(await ref.ask(Worker.call, abs, -2))

asyncio.run(main())
"""
    assert output(tmp_path, text) == ["(7, 1)", "2"]


def test_a_fork_that_leaves_the_block_leaves_the_system_to_its_parent(tmp_path):
    text = f"""{FORK}
with System(inspect=True) as system:
    refs = [spawn(system, placement) for placement in (None, OnThread(), OnProcess())]
    if not (pid := os.fork()):
        print(sockets(), flush=True)
        sys.exit()
    print(os.waitpid(pid, 0)[1], [ref.ask(Worker.call, abs, -1).result() for ref in refs])
"""
    assert output(tmp_path, text) == ["[]", "0 [1, 1, 1]"]


@pytest.mark.parametrize("placement", ["None", "OnProcess()"])
def test_multiprocessing_works_in_an_actor_under_run(tmp_path, placement):
    text = f"""{FORK}
import multiprocessing

def double(number):
    return 2 * number

class Forker(Actor):
    def on_start(self):
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        in_a_fork(lambda: (handlers(), sockets()))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(double, [1, 2]), flush=True)
            pool.apply_async(signal.pause)  # which only its SIGTERM ends
        self.ctx.stop()

print(run(Forker.spec().options(placement={placement})))
"""
    assert output(tmp_path, text) == ["([], [])", "[2, 4]", "Normal()"]


def test_a_fork_keeps_the_programs_own_handlers(tmp_path):
    text = f"""{FORK}
def fork():
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    signal.signal(signal.SIGTERM, print)
    logging.root.addHandler(own := logging.NullHandler())
    in_a_fork(lambda: (signal.getsignal(signal.SIGTERM) is print, logging.root.handlers == [own]))

with System() as system:
    spawn(system, OnProcess()).ask(Worker.call, fork).result()
"""
    assert output(tmp_path, text) == ["(True, True)"]


def test_a_fork_does_not_keep_a_commands_input_open(tmp_path):
    text = f"""{FORK}
class Caller(Actor):
    async def call(self):
        process = await self.ctx.start_process(["cat"], stdin=-1, stdout=-1)
        if not (pid := os.fork()):
            signal.pause()
        try:
            return await process.communicate(b"echo")
        finally:
            os.kill(pid, signal.SIGKILL)

with System() as system:
    print(system.spawn(Caller.spec()).result().with_timeout(60).ask(Caller.call).result())
"""
    assert output(tmp_path, text) == ["(b'echo', None)"]
