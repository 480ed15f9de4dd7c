"""Ways to watch a store, and to get in its way."""

import asyncio
import io
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import tarfile
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import pytest

from exeunt.store import _lease, _writer
from tests import postgres
from tests.needs import lacking

ROOT = Path(__file__).parents[2]
RELEASE = "4fb72fd"

on_postgres = pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


def execute(url, sql):
    if url.startswith("postgres"):
        return postgres.execute(url, sql)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def epoch(url, name="it"):
    return execute(url, f"SELECT epoch FROM exeunt_streams WHERE name = '{name}'")[0][0]


async def claimed(store, name="it", on_lost=None, **options):
    await (stream := store.stream(name, "test", on_lost)).claim(**options)
    return stream


def tune(monkeypatch, *, heartbeat=None, term=None, wait=None, deadline=None):
    """A time of 600 s is one that the test must not need."""
    times = {"HEARTBEAT": heartbeat, "TERM": term, "LONGEST_WAIT": wait, "DEADLINE": deadline}
    for name, seconds in times.items():
        if seconds is not None:
            monkeypatch.setattr(_writer if name == "DEADLINE" else _lease, name, seconds)


async def until(condition):
    """For what nothing but looking can tell."""
    while not condition():
        await asyncio.sleep(0.01)


def record_statements(store):
    """A list that grows with each statement that succeeds."""
    statements, run = [], store._database.run

    def recording(sql, *parameters):
        rows = run(sql, *parameters)
        statements.append(sql)
        return rows

    store._database.run = recording
    return statements


async def heartbeats(store, count=2):
    """Wait for that many more to end. Returns the statements that were run meanwhile."""
    statements = record_statements(store)
    beat = "SELECT key FROM exeunt_items WHERE stream = ? AND data = ?"
    await until(lambda: statements.count(beat) > count)
    return statements


@asynccontextmanager
async def held_up(store):
    """Its writer thread does nothing, so what is asked meanwhile is served as one backlog."""
    begun, free = threading.Event(), threading.Event()
    waiting = store._writer.submit("read", None, lambda: (begun.set(), free.wait()))
    try:
        await until(begun.is_set)
        yield
    finally:
        free.set()
        await asyncio.gather(waiting, return_exceptions=True)


@contextmanager
def locked(url):
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full_disk(room=1):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def nested(depth, value=()):
    """A list inside `depth` others."""
    value = list(value)
    for _ in range(depth):
        value = [value]
    return value


def doubled(times=40):
    """Small in memory, and terabytes as JSON."""
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The released version, from the history, for `program`."""
    folder = tmp_path_factory.mktemp("released")
    done = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if done.returncode:
        lacking(f"The commit {RELEASE} is not in this clone")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return Path(folder, "src")


@asynccontextmanager
async def program(code, *arguments, source=None):
    """Another process, which runs `code` as the body of a coroutine. It is killed at the end."""
    body = "".join(f"    {line}\n" for line in code.strip().splitlines())
    script = f"import asyncio, os, sys\nasync def main():\n{body}asyncio.run(main())"
    env = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-u", "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


async def line_of(process):
    return (await asyncio.to_thread(process.stdout.readline)).strip()


async def output_of(code, *arguments, source=None):
    async with program(code, *arguments, source=source) as process:
        output = await asyncio.to_thread(process.stdout.read)
        assert await asyncio.to_thread(process.wait) == 0
        return output.strip()
