"""What `concurrent.futures` documents. Each test also runs on the standard pool."""

import asyncio
import concurrent.futures as futures
import contextvars
import multiprocessing
import operator
import os
import signal
import threading
import traceback
from concurrent.futures.process import BrokenProcessPool
from functools import partial

import pytest

from exeunt.futures import Executor
from tests.futures.calls import call, echo, fail, pid_of
from tests.placement.scripts import output

VARIABLE = contextvars.ContextVar("variable")
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(autouse=True)
def nothing_is_left():
    """The standard pool leaves its resource tracker."""


@pytest.fixture(params=[Executor, futures.ProcessPoolExecutor], ids=["ours", "standard"])
def make(request):
    return lambda size=2, *args, **options: request.param(size, SPAWN, *args, **options)


def test_submit_and_the_futures_methods(make, board):
    with make() as executor:
        assert isinstance(executor, futures.Executor)
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        future, called = executor.submit(board.wait), []
        assert isinstance(future, futures.Future)
        board.read("began")
        assert future.running() and not future.done()
        for wait in (future.result, future.exception):
            with pytest.raises(TimeoutError):
                wait(0.01)
        future.add_done_callback(lambda _: called.append(1) or fail())
        future.add_done_callback(lambda one: called.append(one.result()))
        board.write("gate")
        assert future.exception() is None and not future.cancel() and not future.running()
    future.add_done_callback(lambda _: called.append(3))
    assert called == [1, future.result(), 3]


def test_whatever_a_call_raises_is_its_own_with_the_remote_traceback(make):
    with make(1) as executor:
        for error in (OSError(2, "gone"), SystemExit(3), KeyboardInterrupt(), StopIteration(4)):
            raised = executor.submit(fail, error).exception()
            assert type(raised) is type(error) and raised.args == error.args
            assert "in fail\n    raise error" in str(raised.__cause__)
            assert "calls.py" in "".join(traceback.format_exception(raised))
        assert isinstance(executor.submit(None).exception(), TypeError)
        assert executor.submit(echo, None).result() is None


def test_map(make, board):
    with make() as executor:
        for chunksize in (1, 7):
            sums = executor.map(operator.add, range(50), iter(range(99)), chunksize=chunksize)
            assert list(sums) == list(range(0, 100, 2))
        assert list(executor.map(echo, [])) == list(executor.map(echo)) == []
        results = executor.map(operator.truediv, [1, 1, 1], [1, 0, 1])
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError):
            next(results)
        with pytest.raises(ValueError):
            executor.map(echo, [1], chunksize=0)

        executor.map(board.write, ["eager"] * 3)
        assert len(board.read("eager", 3)) == 3
        with pytest.raises(TimeoutError):
            next(executor.map(board.wait, ["gate"], timeout=0.05))
        board.write("gate")


def test_wait_and_as_completed(make, board):
    with make() as executor:
        slow, quick, bad = (
            executor.submit(board.wait),
            executor.submit(abs, 1),
            executor.submit(fail),
        )
        assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED).done == {quick}
        assert futures.wait([slow, bad], return_when=futures.FIRST_EXCEPTION).not_done == {slow}
        in_order = futures.as_completed([slow, quick, quick])
        assert next(in_order) is quick
        board.write("gate")
        assert list(in_order) == [slow]


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown(make, board, cancel_futures):
    executor = make(1)
    running, *waiting = [executor.submit(board.wait) for _ in range(9)]
    board.read("began")
    assert waiting[-1].cancel() and waiting[-1].cancelled()
    with pytest.raises(futures.CancelledError):
        waiting[-1].result()
    executor.shutdown(wait=False, cancel_futures=cancel_futures)
    for refused in (partial(executor.submit, abs, 1), partial(executor.map, abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused()
    board.write("gate")
    assert running.result()
    while not waiting[-2].done():
        futures.wait([waiting[-2]], 0.01)
    assert waiting[-2].cancelled() == cancel_futures
    executor.shutdown()


def prepare(value):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which only a main thread can
    VARIABLE.set(value)


def surroundings():
    with pytest.raises(RuntimeError):
        asyncio.get_running_loop()
    is_main = threading.current_thread() is threading.main_thread()
    return VARIABLE.get(), is_main, asyncio.run(asyncio.sleep(0, "ran"))


def test_the_initializer_and_the_calls_run_on_a_main_thread_with_no_loop(make):
    with make(1, prepare, ("ready",)) as executor:
        assert set(executor.map(call, [surroundings] * 200)) == {("ready", True, "ran")}


def test_a_failing_initializer_breaks_it(make):
    with make(2, fail) as executor:
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1).result()
        with pytest.raises(futures.BrokenExecutor):
            executor.submit(abs, 1)


def test_max_tasks_per_child(make):
    with make(1, max_tasks_per_child=2) as executor:
        pids = [executor.submit(os.getpid).result() for _ in range(5)]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 2, 1]


def test_bad_arguments(make):
    for options, kind in [
        ({"size": 0}, ValueError),
        ({"initializer": 1}, TypeError),
        ({"max_tasks_per_child": 0}, ValueError),
        ({"max_tasks_per_child": "1"}, TypeError),
    ]:
        with pytest.raises(kind):
            make(**options)


def extend(items):
    items.append(1)
    return len(items)


def test_calls_share_no_argument(make):
    with make(1) as executor:
        assert set(executor.map(extend, [[]] * 500)) == {1}


def test_run_in_executor_and_wrap_future(make):
    async def main():
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(executor, pid_of, 1), await asyncio.wrap_future(
            executor.submit(os.getpid)
        )

    with make(1) as executor:
        assert len({*asyncio.run(main()), os.getpid()}) == 2


def test_a_callback_may_submit(make):
    with make(1) as executor:
        chained = futures.Future()
        executor.submit(abs, 1).add_done_callback(
            lambda _: chained.set_result(executor.submit(abs, -2))
        )
        assert chained.result().result() == 2


def test_pipes_and_a_managers_queue_travel(make):
    here, there = multiprocessing.Pipe()
    with here, there, SPAWN.Manager() as manager, make(1) as executor:
        executor.submit(call, there.send, "by pipe").result()
        executor.submit((queue := manager.Queue()).put, "by queue").result()
        assert (here.recv(), queue.get()) == ("by pipe", "by queue")


SCRIPT = """
import concurrent.futures, dataclasses, time
import exeunt.futures
Executor = concurrent.futures.ProcessPoolExecutor
if sys.argv[1] == "ours":
    Executor = exeunt.futures.Executor
FACTOR, connection = 3, None

@dataclasses.dataclass
class Point:
    x: int

def connect(name):
    global connection
    connection = name

def scale(point):
    return Point(point.x * FACTOR), connection

def triple(n):
    return n * FACTOR

def late():
    time.sleep(0.3)
    print("late", flush=True)

if __name__ == "__main__":
    with Executor(2, initializer=connect, initargs=("db",)) as executor:
        points = executor.map(scale, [Point(1), Point(2)])
        print(*points, sum(executor.map(triple, range(1000))), flush=True)
    executor = Executor(1)
    executor.submit(late), executor.submit(late)
    if sys.argv[2] == "told":
        executor.shutdown(wait=False)
"""


@pytest.mark.parametrize("which", ["ours", "standard"])
@pytest.mark.parametrize("end", ["told", "never told"])
def test_a_script_with_its_own_globals_whose_exit_waits_for_its_calls(tmp_path, which, end):
    flags = ["-W", "ignore::DeprecationWarning"]  # of the standard pool's fork
    assert output(tmp_path, SCRIPT, which, end, flags=flags) == [
        "(Point(x=3), 'db') (Point(x=6), 'db') 1498500",
        "late",
        "late",
    ]
