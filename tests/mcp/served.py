"""python -m tests.mcp.served LOG OPTIONS: a host that logs all that happens, as JSON lines."""

import asyncio
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.streamable_http import EventMessage, EventStore

from exeunt import Actor, OnProcess, cancellable
from exeunt.mcp import Host
from exeunt.sessions import SessionEnded


def write(log, *entry):
    with open(log, "a") as file:
        print(json.dumps(entry), file=file)


class Tally(Actor):
    ask_timeout = None

    def __init__(self, log, held):
        self.log, self.held, self.count = log, held, 0

    async def on_start(self):
        write(self.log, "started")
        while self.held and '"go on"' not in Path(self.log).read_text():
            await asyncio.sleep(0.01)
        self.ctx.on_release(lambda: write(self.log, "released"))

    def on_stop(self, reason):
        write(self.log, "stopped")

    def add(self):
        self.count += 1
        return self.count

    def get_system(self):
        return self.ctx.system

    def crash(self):
        raise OSError("a secret")

    async def hang(self):
        write(self.log, "hanging")
        await asyncio.Event().wait()

    @cancellable
    async def search(self):
        try:
            await self.hang()
        finally:
            write(self.log, "unwound")

    async def follow(self):
        yield
        await self.search()


class Tokens:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id=token, scopes=[]) if token != "bad" else None


class Events(EventStore):
    def __init__(self):
        self.events = []

    async def store_event(self, stream_id, message):
        self.events.append((stream_id, message))
        return str(len(self.events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream_id = self.events[int(last_event_id) - 1][0]
        for id, (stream, message) in zip(itertools.count(1), self.events):
            if id > int(last_event_id) and stream == stream_id and message:
                await send_callback(EventMessage(message, str(id)))
        return stream_id


def handlers(_=None):
    numbers = (signal.SIGINT, signal.SIGTERM)
    return [str(getattr(signal.getsignal(number), "__module__", None)) for number in numbers]


def make_host(
    log, *, auth=False, placed=False, events=False, held=False, late=None, patience=None, **options
):
    @asynccontextmanager
    async def lifespan(server):
        try:
            yield
        finally:
            write(log, "lifespan over")
            if late:
                signal.raise_signal(late)

    settings = AuthSettings(issuer_url="http://127.0.0.1", resource_server_url=None)
    guarded = {"auth": settings, "token_verifier": Tokens()} if auth else {}
    server = MCPServer("test", lifespan=lifespan, log_level="ERROR", **guarded)
    spec = Tally.spec(log, held).options(
        shutdown_timeout=patience, start_timeout=None, placement=OnProcess() if placed else None
    )
    host = Host(server, spec, event_store=Events() if events else None, **options)

    def note(event):
        if isinstance(event, SessionEnded):
            write(log, "ended", repr(event.reason), event.id)

    host.subscribe(note)

    def actor(handle):
        return host.get(handle) if handle else host.current()

    @server.tool()
    async def ask(what: str, handle: str = "") -> int:
        return await actor(handle).ask(getattr(Tally, what))

    @server.tool()
    async def follow() -> None:
        async for _ in host.current().stream(Tally.follow):
            pass

    @server.tool()
    async def fail(how: str) -> None:
        ref = host.current()
        if how == "elsewhere":
            ref = await (await ref.ask(Tally.get_system)).spawn(Tally.spec(log, False))
        async with anyio.create_task_group():
            await (
                ref.with_timeout(0.05).ask(Tally.search)
                if how == "slowly"
                else ref.ask(Tally.crash)
            )

    @server.tool()
    def ask_from_thread(handle: str = "") -> int:
        return actor(handle).ask(Tally.add).result()

    @server.tool()
    async def wait(handle: str = "", seconds: float = 1000) -> str:
        actor(handle)
        write(log, "waiting")
        try:
            return await asyncio.sleep(seconds, "waited")
        except asyncio.CancelledError:
            write(log, "cancelled")
            raise

    @server.tool()
    async def pass_time(seconds: float) -> str:
        Skipping.skipped += seconds
        await asyncio.sleep(0.001)  # which comes after every timer that is now due
        return "passed"

    @server.tool()
    def block() -> None:
        write(log, "waiting")
        threading.Event().wait()

    @server.tool()
    async def resist() -> None:
        write(log, "waiting")
        with anyio.CancelScope(shield=True):
            while True:
                with suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()

    @server.tool()
    def flood() -> str:
        write(log, "waiting")
        return "x" * 1_000_000

    @server.tool()
    def fork() -> str:
        """Leaving the block sends SIGTERM to a worker that is busy, and waits for it."""
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(signal.pause)
            return " ".join(pool.apply(handlers))

    @server.tool()
    def fork_plainly() -> int:
        if (pid := os.fork()) == 0:
            os._exit(sum("exeunt" in module for module in handlers()))
        return os.waitpid(pid, 0)[1]

    @server.tool()
    async def throw(what: str) -> None:
        if what == "exit in a group":
            async with anyio.create_task_group() as group:
                group.start_soon(throw, "exit")
        if what == "exit in a task":
            await asyncio.gather(throw("exit"))
        errors = {
            "exit": SystemExit,
            "close": GeneratorExit,
            "cancel": asyncio.CancelledError,
            "base": BaseException,
        }
        raise errors.get(what, ValueError)

    @server.tool(name="open")
    async def open_handle() -> str:
        return await host.open()

    @server.tool()
    async def close(handle: str) -> str:
        return repr(await host.close(handle))

    return host, server


class Skipping(asyncio.SelectorEventLoop):
    """Its clock can be put forward, so that no test races a short expiry."""

    skipped = 0

    def time(self):
        return super().time() + self.skipped


def main(log, *, way="uvicorn", **options):
    host, server = make_host(log, **options)
    if way in ("stdio", "sdk"):
        return host.run_stdio() if way == "stdio" else server.run()
    app = host.app
    if way == "fastapi":
        from fastapi import FastAPI

        app = FastAPI(lifespan=host.lifespan)
        app.mount("/inner", host.app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(app, log_level="error", timeout_keep_alive=10**6)
        factory = Skipping if "idle" in options or way == "eager" else config.get_loop_factory()
        with asyncio.Runner(loop_factory=factory) as runner:
            if way == "eager":
                runner.get_loop().set_task_factory(asyncio.eager_task_factory)
            return runner.run(uvicorn.Server(config).serve([listener]))


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
