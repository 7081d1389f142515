"""Exposes a network as an MCP server, on any transport and in every protocol version."""

from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from depute.errors import DeputeError
from depute.integrations.mcp.tool_call import McpCaller, ToolCallHandler, ToolResponse, get_cancellation_key
from depute.integrations.mcp.tool_list import list_tools

RequestContext = ServerRequestContext[Any]
_INSTRUCTIONS = (
    "These tools are the skills of a network of agents. A call that changes something may wait for a person's "
    "approval, which you cannot give. Tell the user what the result says, and then use depute_result."
)


def create_mcp_server(get_caller: Callable[[RequestContext], McpCaller]) -> Server[Any]:
    """Create the server. `get_caller` returns the caller of each request."""

    async def on_list(context: RequestContext, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        try:
            skills = await get_caller(context).network.tools()
        except DeputeError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        is_modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        return types.ListToolsResult(tools=list_tools(skills, is_modern=is_modern))

    async def on_call(context: RequestContext, params: types.CallToolRequestParams) -> ToolResponse:
        return await ToolCallHandler(get_caller(context), context, params).handle_request()

    async def on_cancel(context: RequestContext, params: types.CancelledNotificationParams) -> None:
        caller, cancellation_key = get_caller(context), get_cancellation_key(context, params.request_id)
        with anyio.CancelScope(shield=True), suppress(DeputeError):  # the notification's HTTP request has ended
            if cancellation_key and (task_id := await caller.memory.get_task_id(cancellation_key)):
                await (await caller.network.attach(task_id)).cancel()

    server: Server[Any] = Server(
        "depute",
        version=version("depute"),
        instructions=_INSTRUCTIONS,
        on_list_tools=on_list,
        on_call_tool=on_call,
        get_tool_input_schema=lambda _: None,  # no argument is sent in a header; the default lists all tools per call
    )
    server.add_notification_handler("notifications/cancelled", types.CancelledNotificationParams, on_cancel)
    return server


async def serve_stdio(caller: McpCaller) -> None:
    """Serve `caller` on stdin and stdout until the client closes its stream."""
    server = create_mcp_server(lambda _: caller)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
