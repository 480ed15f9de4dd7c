"""An MCP server that gives each client a shell and a temporary folder, and always takes them away.

    python examples/shell_server.py             # on standard input and output
    uvicorn examples.shell_server:host.app      # on http://127.0.0.1:8000/mcp

A client can run any command as you, so it is no sandbox.
"""

import asyncio
import secrets
import shlex
import tempfile
from subprocess import PIPE, STDOUT

from mcp.server import MCPServer

from exeunt import Actor
from exeunt.mcp import Host


class Shell(Actor):
    ask_timeout = 60

    async def on_start(self) -> None:
        folder = await self.ctx.enter(tempfile.TemporaryDirectory())
        self.sh = await self.ctx.start_process(
            ["sh"], stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd=folder
        )

    async def run(self, command: str) -> str:
        """If the shell exits, or prints over 64 KiB, this crashes, and so ends the session."""
        end = secrets.token_hex()
        self.sh.stdin.write(
            f"command eval {shlex.quote(command)} </dev/null; echo {end}\n".encode()
        )
        output = await asyncio.wait_for(self.sh.stdout.readuntil(f"{end}\n".encode()), 50)
        return output.decode(errors="replace").removesuffix(f"{end}\n")


server = MCPServer("shell")
host = Host(server, Shell.spec(), idle=600, limit=100)


@server.tool()
async def run(command: str, shell: str | None = None) -> str:
    """Run a command. If it says that there is no session, pass a shell from open_shell."""
    return await (host.get(shell) if shell else host.current()).ask(Shell.run, command)


@server.tool()
async def open_shell() -> str:
    """Start a shell. It expires after ten idle minutes."""
    return await host.open()


@server.tool()
async def close_shell(shell: str) -> None:
    """End a shell and all that it has started, and delete its folder."""
    await host.close(shell)


if __name__ == "__main__":
    host.run_stdio()
