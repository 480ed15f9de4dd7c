"""A swarm as MCP tools. A caller chooses among the agents, and can name no command or path."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any, TypeVar

from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import Tool
from pydantic import Field
from pydantic_core import from_json, to_json

from exeunt._runtime import show
from exeunt.swarm import Swarm, SwarmError, Task

T = TypeVar("T")

Wait = Annotated[float, Field(ge=0, le=3600, description="Seconds")]
Period = Annotated[float, Field(ge=1, le=10**8, description="Seconds")]


class _OneToken:
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def verify_token(self, token: str) -> AccessToken | None:
        if not hmac.compare_digest(token.encode(), self._token):
            return None
        return AccessToken(token=token, client_id="operator", scopes=[])


class _StrictServer(MCPServer[None]):
    """Refuses unknown arguments. The SDK ignores them, so a misspelt one would take its default."""

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema = tool.input_schema | {"additionalProperties": False}
        return tools

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for tool in await self.list_tools():
            known = list(tool.input_schema["properties"])
            if tool.name == name and (unknown := [key for key in arguments if key not in known]):
                raise ToolError(
                    f"{name} has no argument {', '.join(map(show, unknown[:10]))}. "
                    f"It takes {', '.join(known)}."
                )
        return await super().call_tool(name, arguments, context)


def make_server(
    open_swarm: Callable[[], AbstractAsyncContextManager[Swarm]],
    agents: Sequence[str],
    token: str | None,
    commands: Container[str] = (),
) -> MCPServer[None]:
    """The MCP server for a swarm. `commands` are the agents that cannot read an inbox."""
    swarm: Swarm

    @asynccontextmanager
    async def lifespan(server: object) -> AsyncIterator[None]:
        nonlocal swarm
        async with open_swarm() as swarm:
            adopting = asyncio.create_task(swarm.adopt_orphans())
            try:
                yield
            finally:
                adopting.cancel()

    auth: dict[str, Any] = {}
    if token is not None:
        settings = {"issuer_url": "http://127.0.0.1", "resource_server_url": None}
        auth = {"auth": AuthSettings.model_validate(settings), "token_verifier": _OneToken(token)}
    choices = f"The agents are: {', '.join(agents)}."
    server = _StrictServer(
        "exeunt-swarm", instructions=choices, lifespan=lifespan, log_level="WARNING", **auth
    )

    @server.tool(description=f"Give an agent a task, in a team of any name. {choices}")
    async def spawn(team: str, agent: str, task: str) -> dict[str, Any]:
        return _as_json(await _with_tool_errors(swarm.spawn(team, agent, task)))

    @server.tool()
    async def status(id: str) -> dict[str, Any]:
        """A task as it is now, with its output so far: only the end of it, if `truncated`."""
        return _as_json(await _with_tool_errors(swarm.status(id)))

    @server.tool()
    async def send(id: str, message: str) -> str:
        """Put a message into an unfinished task's inbox."""
        agent = (await _with_tool_errors(swarm.status(id))).agent
        await _with_tool_errors(swarm.send(id, message))
        if agent in commands:
            return (
                f"It is in the inbox, but {agent} is a command, which cannot read that. Only a "
                "successor could. To tell a command something, use handoff with a note."
            )
        return "Sent."

    @server.tool()
    async def inbox(id: str) -> list[str]:
        """The messages that a task has not read yet."""
        return await _with_tool_errors(swarm.inbox(id))

    @server.tool(description=f"Stop a task's agent, and then give the task to another. {choices}")
    async def handoff(
        id: str, to: str | None = None, note: str | None = None, timeout: Wait = 30
    ) -> dict[str, Any]:
        return _as_json(await _with_tool_errors(swarm.handoff(id, to, note, timeout)))

    @server.tool()
    async def cancel(id: str) -> dict[str, Any]:
        """Stop a task, or end a schedule."""
        if id.startswith("every-"):
            await _with_tool_errors(swarm.unschedule(id))
            return {"id": id, "status": "cancelled"}
        return _as_json(await _with_tool_errors(swarm.cancel(id)))

    @server.tool()
    async def collect(team: str, timeout: Wait = 30) -> list[dict[str, Any]]:
        """A team's tasks, once all have finished; or at the timeout, as they are."""
        return [_as_json(task) for task in await _with_tool_errors(swarm.collect(team, timeout))]

    @server.tool(description=f"Spawn a task now and regularly, unless the last runs on. {choices}")
    async def schedule(team: str, agent: str, task: str, every: Period) -> str:
        return await _with_tool_errors(swarm.schedule(team, agent, task, every))

    return server


async def _with_tool_errors(answer: Awaitable[T]) -> T:
    """Turn a `SwarmError` into a `ToolError`, the only error whose text the SDK shows a model."""
    try:
        return await answer
    except SwarmError as refusal:
        raise ToolError(str(refusal)) from None


def _as_json(task: Task) -> dict[str, Any]:
    return {name: _sendable(getattr(task, name)) for name in task.__dataclass_fields__}


def _sendable(value: object) -> object:
    """Convert any value to JSON data, so that one odd result cannot spoil a whole team's answer."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    try:
        return from_json(to_json(value, fallback=repr, bytes_mode="base64", inf_nan_mode="strings"))
    except ValueError:
        return show(value)
