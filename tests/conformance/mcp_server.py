"""The tools, resources and prompts that the official MCP conformance suite asks a server for."""

import asyncio
import base64

import mcp_types as types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

BYTES = b"not really a picture or a sound"
IMAGE = types.ImageContent(data=base64.b64encode(BYTES).decode(), mime_type="image/png")


def text(words):
    return types.TextContent(text=words)


def embedded(uri):
    contents = types.TextResourceContents(uri=uri, mime_type="text/plain", text="Embedded.")
    return types.EmbeddedResource(resource=contents)


def form(**fields):
    return {"type": "object", "properties": fields}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


QUESTION = types.SamplingMessage(role="user", content=text("Which city?"))
ASK_USER = types.ElicitRequest(
    params=types.ElicitRequestFormParams(
        message="Who?", requested_schema=form(name={"type": "string"})
    )
)
ASK_MODEL = types.CreateMessageRequest(
    params=types.CreateMessageRequestParams(messages=[QUESTION], max_tokens=100)
)
ASK_ROOTS = types.ListRootsRequest()

CONTENTS = {
    "simple_text": [text("Some text.")],
    "image_content": [IMAGE],
    "audio_content": [types.AudioContent(data=IMAGE.data, mime_type="audio/wav")],
    "embedded_resource": [embedded("test://embedded-resource")],
    "multiple_content_types": [text("Three kinds:"), IMAGE, embedded("test://mixed")],
}
FORMS = {
    "sep1034_defaults": form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
    "sep1330_enums": form(
        untitledSingle={"type": "string", "enum": ["option1", "option2"]},
        titledSingle={"type": "string", "oneOf": titled("value1", "value2")},
        legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
        untitledMulti={"type": "array", "items": {"type": "string", "enum": ["option1"]}},
        titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
    ),
}
# What each tool needs of the client, round by round.
ROUNDS = {
    "elicitation": [{"user_name": ASK_USER}],
    "sampling": [{"capital_question": ASK_MODEL}],
    "list_roots": [{"client_roots": ASK_ROOTS}],
    "request_state": [{"confirm": ASK_USER}],
    "tampered_state": [{"confirm": ASK_USER}],
    "multiple_inputs": [{"user_name": ASK_USER, "greeting": ASK_MODEL, "client_roots": ASK_ROOTS}],
    "multi_round": [{"step1": ASK_USER}, {"step2": ASK_USER}],
    "capabilities": [{"capital_question": ASK_MODEL}],
}


def next_round(ctx, rounds):
    number = int(ctx.request_state or 0)
    number += set(rounds[number]) <= set(ctx.input_responses or ())
    if number == len(rounds):
        return None
    return types.InputRequiredResult(input_requests=rounds[number], request_state=str(number))


def make_server():
    server = MCPServer("conformance", log_level="CRITICAL")
    add_tables(server)

    @server.tool(description="Fails.")
    def test_error_handling():
        raise ToolError("It is meant to fail.")

    @server.tool(description="Logs.")
    async def test_tool_with_logging(ctx: Context) -> str:
        for words in ("Tool execution started", "Tool processing data", "Tool execution completed"):
            await ctx.info(words)
            await asyncio.sleep(0.05)
        return "Done."

    @server.tool(description="Reports progress.")
    async def test_tool_with_progress(ctx: Context) -> str:
        for done in (0, 50, 100):
            await ctx.report_progress(done, 100)
            await asyncio.sleep(0.05)
        return "Done."

    @server.tool(description="Asks the model.")
    async def test_sampling(prompt: str, ctx: Context) -> str:
        options = {"max_tokens": 100, "related_request_id": ctx.request_id}
        return str(await ctx.session.create_message([QUESTION], **options))

    @server.tool(description="Asks the user.")
    async def test_elicitation(message: str, ctx: Context) -> str:
        fields = form(username={"type": "string"}, email={"type": "string"})
        return str(await ctx.session.elicit_form(message, fields, ctx.request_id))

    server.resource("test://static-text", name="text", description="Text.")(lambda: "Some text.")
    server.resource("test://static-binary", name="binary", description="Bytes.")(lambda: BYTES)

    @server.resource("test://template/{id}/data", description="A template.")
    def template(id: str) -> str:
        return f"Data for ID: {id}"

    @server.prompt(description="Plain.")
    def test_simple_prompt():
        return "A prompt."

    @server.prompt(description="With arguments.")
    def test_prompt_with_arguments(arg1: str, arg2: str):
        return f"Arguments: {arg1}, {arg2}"

    @server.prompt(description="With a resource.")
    def test_prompt_with_embedded_resource(resourceUri: str):
        return [{"role": "user", "content": embedded(resourceUri)}, "Read it."]

    @server.prompt(description="With an image.")
    def test_prompt_with_image():
        return [{"role": "user", "content": IMAGE}, "Look at it."]

    @server.prompt(description="Needs input.")
    def test_input_required_result_prompt(ctx: Context):
        return next_round(ctx, [{"user_context": ASK_USER}]) or "A prompt."

    @server.completion()
    async def complete(ref, argument, context):
        return types.Completion(values=[])

    return server


def add_tables(server):
    def giving(content):
        return lambda: types.CallToolResult(content=content)

    def eliciting(fields):
        async def tool(ctx: Context) -> str:
            return str(await ctx.session.elicit_form("Fill it in.", fields, ctx.request_id))

        return tool

    def needing(rounds):
        def tool(ctx: Context) -> str | types.InputRequiredResult:
            return next_round(ctx, rounds) or "state-ok"

        return tool

    for prefix, table, make in (
        ("test", CONTENTS, giving),
        ("test_elicitation", FORMS, eliciting),
        ("test_input_required_result", ROUNDS, needing),
    ):
        for name, value in table.items():
            server.add_tool(make(value), f"{prefix}_{name}", description=name)
