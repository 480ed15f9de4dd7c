"""Real uvicorn on loopback, in a process of its own."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

ROOT = Path(__file__).parents[2]


class Served:
    def __init__(self, folder, *, under=(), **options):
        self.log, self.errors = folder / "log", folder / "errors"
        self.log.touch()
        self.command = [
            *under,
            sys.executable,
            "-m",
            "tests.mcp.served",
            str(self.log),
            json.dumps(options),
        ]
        self.path = "/inner/mcp" if options.get("way") == "fastapi" else "/mcp"

    def start(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        errors = stack.enter_context(self.errors.open("w"))
        self.process = subprocess.Popen(self.command, cwd=ROOT, stderr=errors, **pipes)
        stack.enter_context(self.process)
        stack.callback(self.stop)

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    def send(self, *requests):
        """Over stdio."""
        self.process.stdin.writelines(f"{json.dumps(request)}\n".encode() for request in requests)
        self.process.stdin.flush()

    async def status(self):
        return await asyncio.to_thread(self.process.wait, 60)

    @asynccontextmanager
    async def client(self, mode="legacy", token=None):
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(self.http(token))
            transport = streamable_http_client(self.url, http_client=http)
            client = Client(transport, mode=mode, validate_tool_results=False)
            yield await stack.enter_async_context(client)

    def http(self, token=None):
        headers = {"Accept": "application/json, text/event-stream"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return httpx2.AsyncClient(headers=headers, trust_env=False, timeout=None)

    def entries(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def story(self):
        return [" ".join(entry[:2]) for entry in self.entries()]

    async def until(self, word, count=1):
        while sum(entry[0] == word for entry in self.entries()) < count:
            await asyncio.sleep(0.01)

    async def terminate(self):
        self.process.terminate()
        assert await self.status() == -signal.SIGTERM


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


@pytest.fixture
def serve(actor_loop, tmp_path):
    def serve(*, start=True, **options):
        served = Served(tmp_path, **options)
        if start:
            served.start(stack)
            if options.get("way") != "stdio":
                served.url = (
                    f"http://127.0.0.1:{int(served.process.stdout.readline())}{served.path}"
                )
        return served

    with ExitStack() as stack:
        yield serve
