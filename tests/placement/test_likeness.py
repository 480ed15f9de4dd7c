"""A worker is like its host: placement changes nothing that a program can see."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import zipapp
from pathlib import Path
from shutil import copytree, ignore_patterns

import cloudpickle
import pytest

import exeunt
from exeunt import Actor, Failure, OnProcess, StartError, raises
from tests.placement.cast import do, hold_the_gil, whereabouts
from tests.placement.scripts import PRELUDE, output
from tests.probe import Probe, stopped

pytestmark = pytest.mark.only("process")


def test_it_has_what_multiprocessing_would_pass_on(tmp_path):
    (tmp_path / "options.py").write_text("import sys\nLAYERS = int(sys.argv[2])")
    text = """
import multiprocessing
from multiprocessing.shared_memory import SharedMemory

def look():
    import options
    return options.LAYERS, __debug__, sys.warnoptions, multiprocessing.get_start_method()

multiprocessing.set_start_method("spawn")
memory = SharedMemory(create=True, size=1)
with System() as system:
    worker = spawn(system, OnProcess())
    print(worker.ask(Worker.call, look).result())
    key = worker.ask(Worker.call, lambda: bytes(multiprocessing.current_process().authkey))
    print(key.result() == multiprocessing.current_process().authkey)
    tracker = lambda: os.fstat(multiprocessing.resource_tracker.getfd()).st_ino
    worker.ask(Worker.call, lambda name: SharedMemory(name).close(), memory.name).result()
    print(worker.ask(Worker.call, tracker).result() == tracker())
memory.close()
memory.unlink()
"""
    lines = output(tmp_path, text, "--layers", "12", flags=["-O"])
    assert lines == ["(12, False, ['error'], 'spawn')", "True", "True"]


def test_a_scripts_globals_are_one_set_that_follows_both_sides_changes(tmp_path):
    text = """
MODEL, CACHE, SETTINGS, LOCK = None, {}, {"level": 1}, threading.Lock()

class Loader(Worker):
    def on_start(self):
        global MODEL
        with LOCK:
            MODEL, CACHE["warm"] = "loaded", True

def look():
    return MODEL, CACHE, SETTINGS

with System() as system:
    worker = system.spawn(Loader.spec().options(placement=OnProcess())).result()
    for SETTINGS["level"] in (1, 2):
        print(worker.ask(Worker.call, look).result())
    print(worker.ask(Worker.call, lambda: look).result()()[0], MODEL)
    MODEL = "replaced"
    print(worker.ask(Worker.call, look).result()[0])
"""
    assert output(tmp_path, text) == [
        "('loaded', {'warm': True}, {'level': 1})",
        "('loaded', {'warm': True}, {'level': 2})",
        "loaded None",
        "replaced",
    ]


def test_what_a_script_defines_works_in_a_worker_and_comes_back(tmp_path):
    text = """
import dataclasses, datetime, enum, functools, pickle, typing

@dataclasses.dataclass(slots=True)
class Point:
    x: int

@dataclasses.dataclass(slots=True, frozen=True)
class Pin:
    at: Point

class Secret:
    __slots__ = ("__word",)

    def __init__(self):
        self.__word = "hush"

    def tell(self):
        return self.__word

class Planet(enum.Enum):
    EARTH = (6, 1)
    TERRA = (6, 1)

    def __init__(self, mass, moons):
        self.mass, self.moons = mass, moons

class Status(enum.IntEnum):
    def __new__(cls, number, phrase):
        member = int.__new__(cls, number)
        member._value_, member.phrase = number, phrase
        return member

    OK = 200, "fine"

class Access(enum.Flag):
    READ, WRITE = 1, 2
    BOTH = 3

class Day(datetime.date, enum.Enum):
    FIRST = 2020, 1, 2

class Pair(typing.NamedTuple):
    left: int
    right: int = 2

class Unset:
    pass

MISSING, UNSET, SEEN, PLUGINS = object(), Unset(), [], {}

def look_up(default=MISSING, seen=SEEN):
    return default is MISSING, seen is SEEN

class Plugin:
    lock = threading.Lock()

    def __init_subclass__(cls, key):
        PLUGINS[key] = PLUGINS.get(key, 0) + 1

class First(Plugin, key="first"):
    pass

class Lazy:
    @functools.cached_property
    def value(self):
        return 7

@functools.lru_cache(maxsize=99)
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

@functools.singledispatch
def kind(value):
    return "other"

kind.register(int, lambda value: "int")
UserId = typing.NewType("UserId", int)

CASES = [
    lambda: Pin(Point(1)),
    lambda: (Secret().tell(), hasattr(Secret(), "__dict__")),
    lambda: (Planet.TERRA, Planet.EARTH.mass, Planet((6, 1)).moons),
    lambda: (Status(200), Status.OK.phrase, Status.OK + 1),
    lambda: (Access.READ | Access.WRITE, ~Access.READ),
    lambda: (fib(30), fib.cache_info().maxsize, fib.__name__),
    lambda: fib.cache_info().currsize,
    lambda: (Lazy().value, kind(1), kind(""), UserId(3)),
    lambda: (Day.FIRST, Day.FIRST.year, Pair(1)),
    lambda: (look_up(), MISSING, UNSET),
    lambda: look_up(),
    lambda: (First.lock.locked(), First, PLUGINS),
    lambda: dataclasses.fields(Point)[0].default is dataclasses.MISSING,
    lambda: pickle.loads(pickle.dumps(Point(2))),
]
with System() as system:
    worker = spawn(system, OnProcess())
    for case in CASES:
        there, here = worker.ask(Worker.call, case).result(), case()
        print("same" if there == here else (there, here))
    print(worker.ask(Worker.call, Secret).result().tell())
"""
    assert output(tmp_path, text) == [*["same"] * 14, "hush"]


@pytest.mark.ray_too
@pytest.mark.parametrize("declared", [True, False])
async def test_an_error_keeps_the_parts_that_can_travel(stage, events, declared):
    class Refused(Exception):
        def __init__(self, status, connection):
            super().__init__(f"refused with {status}")
            self.status, self.connection, self.itself = status, connection, self

    class Client(Actor):
        def call(self):
            refused = Refused(503, threading.Lock())
            refused.add_note("try later")
            refused.__cause__ = OSError(111, "no route", "/socket")
            raise ExceptionGroup("two failed", [refused, KeyError(threading.Lock(), 7)])

        @raises(ExceptionGroup)
        def declare(self):
            self.call()

    events.expect_panic(ExceptionGroup)
    ref = await stage.system.spawn(Client.spec().options(placement=stage.placement))
    with pytest.raises(Exception, match="two failed") as caught:
        await ref.ask(Client.declare if declared else Client.call)
    refused, missing = (caught.value if declared else caught.value.reason.error).exceptions
    assert (type(refused), refused.status, refused.__notes__) == (Refused, 503, ["try later"])
    assert (refused.__cause__.errno, refused.__cause__.filename) == (111, "/socket")
    assert "lock" in refused.connection and missing.args[1] == 7


async def test_no_kind_of_value_passes_the_limit_on_size(stage):
    ref = await stage.system.spawn(Probe.spec().options(placement=OnProcess(max_message_size=2048)))
    with pytest.raises(ValueError, match="over the limit"):
        await do(ref, lambda _: 1 << 8_000_000)
    for args in ([1 << 8_000_000], [face * 200 for face in "😀😁😂😃"]):
        with pytest.raises(ValueError, match="over the limit"):
            ref.tell(Probe.note, *args)


@pytest.mark.parametrize("state", ["idle", "in C code", "chained", "after its guardian's"])
async def test_a_sigterm_to_one_worker_alone_ends_it(stage, state):
    def chain(_):
        before = signal.signal(signal.SIGTERM, lambda *args: before(*args))

    ref, log = await stage.probe(chain if state == "chained" else None)
    pid, _ = await do(ref, whereabouts)
    if state == "after its guardian's":
        os.kill(await do(ref, lambda _: os.getppid()), signal.SIGTERM)
        guardian = ref._target.channel.transport._process
        while not guardian.signalled:
            await asyncio.sleep(0.01)
        guardian.signalled[signal.SIGTERM] -= 60
    if state == "in C code":
        ref.tell(Probe.do, lambda self: self.note("blocking") and hold_the_gil())
        await log.read(1)
    os.kill(pid, signal.SIGTERM)
    assert await ref.wait_settled() == Failure("its process was ended by SIGTERM")


async def test_a_workers_own_handler_of_sigterm_is_left_to_it(stage):
    def start(self):
        def handle(*_):
            threading.Event().wait(1)  # longer than the host takes over its verdict
            self.note("handled")

        signal.signal(signal.SIGTERM, handle)

    ref, log = await stage.probe(start)
    pid, _ = await do(ref, whereabouts)
    os.kill(pid, signal.SIGTERM)
    assert await log.read(1) == ["handled"] and await ref.ask(Probe.note, 1) == 1


@pytest.mark.parametrize("closed", ["0", "1", "0, 1, 2"])
def test_it_starts_with_a_standard_stream_closed(tmp_path, closed):
    text = f"""
def speak():
    print("to no one", flush=True)
    print("to no one", file=sys.stderr, flush=True) if "2" in {closed!r} else None
    return "spoke"

kept = os.fdopen(os.dup(1), "w")
with System() as system:
    for descriptor in [{closed}]:
        os.close(descriptor)
    print(spawn(system, OnProcess()).ask(Worker.call, speak).result(), file=kept, flush=True)
os._exit(0)
"""
    assert output(tmp_path, text)[-1] == "spoke"


def test_it_starts_from_a_zipapp(tmp_path):
    for package in (exeunt, cloudpickle):
        source = Path(package.__file__).parent
        copytree(source, tmp_path / "app" / source.name, ignore=ignore_patterns("__pycache__"))
    (tmp_path / "app" / "__main__.py").write_text(f"""{PRELUDE}
with System() as system:
    home = lambda: sys.modules["exeunt"].__file__
    print(spawn(system, OnProcess()).ask(Worker.call, home).result(), flush=True)
""")
    zipapp.create_archive(tmp_path / "app", archive := tmp_path / "app.pyz")
    ran = subprocess.run([sys.executable, "-S", "-E", archive], capture_output=True, text=True)
    assert (ran.stdout.split()[:1], ran.stderr) == ([f"{archive}/exeunt/__init__.py"], "")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("frozen", True, "frozen or embedded"),
        ("executable", "", "frozen or embedded"),
        ("executable", "/bin/false", "'/bin/false', is a Python interpreter"),
    ],
)
async def test_with_no_interpreter_the_error_says_so(
    stage, events, monkeypatch, name, value, words
):
    events.expect_panic(OSError)
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.raises(StartError, match=words):
        await stage.probe()


@pytest.mark.only("inline", "thread", "process")
async def test_the_log_has_the_remedy_for_a_loop_within_the_loop(stage, events, caplog):
    def run_a_loop(_):
        try:
            asyncio.run(sleep := asyncio.sleep(0))
        finally:
            sleep.close()

    events.expect_panic(RuntimeError)
    ref, _ = await stage.probe()
    await stopped(do(ref, run_a_loop))
    await ref.wait_settled()
    assert "runs its own loop to ctx.run_in_thread()" in caplog.text
