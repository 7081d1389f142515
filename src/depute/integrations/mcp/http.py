"""The MCP server on Streamable HTTP. It is stateless, so any replica can handle any request."""

from fastapi import Response
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from depute.integrations.mcp.server import RequestContext, create_mcp_server
from depute.integrations.mcp.tool_call import SESSION_HEADER, McpCaller
from depute.protocol.models import generate_id

_CALLER_SCOPE_KEY = "depute.mcp_caller"


class McpHttpServer:
    """Serves MCP requests of up to `max_request_bytes` bytes while the context manager `running()` is open."""

    def __init__(self, max_request_bytes: int) -> None:
        server = create_mcp_server(_get_caller)
        self._manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=max_request_bytes)
        self.running = self._manager.run

    async def serve(self, caller: McpCaller, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI request on behalf of `caller`."""
        headers = Headers(scope=scope)
        if scope["method"] == "DELETE":  # ends a session, which has no state to delete
            return await Response(status_code=204)(scope, receive, send)

        async def send_with_session_id(message: Message) -> None:
            # A client before 2026-07-28 echoes this id, which separates its request ids from other clients'.
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[SESSION_HEADER] = generate_id()
            await send(message)

        is_handshake = SESSION_HEADER not in headers and "mcp-method" not in headers
        send_response = send_with_session_id if is_handshake else send
        return await self._manager.handle_request({**scope, _CALLER_SCOPE_KEY: caller}, receive, send_response)


def _get_caller(context: RequestContext) -> McpCaller:
    assert context.request is not None
    caller: McpCaller = context.request.scope[_CALLER_SCOPE_KEY]
    return caller
