"""python -m tests.conformance.mcp_suite SUITE: the official suite, on the stock SDK and on a host.

It fails unless every scenario has the same outcome on both, under both revisions.
"""

import asyncio
import re
import socket
import sys

import uvicorn

from exeunt import Actor
from exeunt.mcp import Host
from tests.conformance.mcp_server import make_server

REVISIONS = ("2025-11-25", "2026-07-28")
APPS = {
    "stock": lambda: make_server().streamable_http_app(),
    "host": lambda: Host(make_server(), Actor.spec()).app,
}


async def score(suite, app, revision):
    """For each scenario, how many of its checks passed and how many failed."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        arguments = ("server", "--url", url, "--requirements", revision)
        process = await asyncio.create_subprocess_exec(suite, *arguments, stdout=-1, stderr=-2)
        output = (await process.communicate())[0].decode()
        server.should_exit = True
        await serving
    rows = re.findall(r"^\S+ ([\w-]+): (\d+) passed, (\d+) failed", output, re.MULTILINE)
    if not any(int(passed) for _, passed, _ in rows):
        sys.exit(f"The suite did not run. It needs Node.js 22 or newer.\n{output[-2000:]}")
    return {name: (int(passed), int(failed)) for name, passed, failed in rows}


async def main(suite):
    same = True
    for revision in REVISIONS:
        scores = {name: await score(suite, make(), revision) for name, make in APPS.items()}
        for name, scenarios in scores.items():
            passed, failed = map(sum, zip(*scenarios.values(), strict=True))
            print(f"{revision}, {name}: {passed} checks passed, {failed} failed")
        print("  failing on the host:", *(name for name, row in scores["host"].items() if row[1]))
        same &= scores["stock"] == scores["host"]
    sys.exit(0 if same else "The scores differ.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
