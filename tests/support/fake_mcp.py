"""A scripted MCP server on Streamable HTTP, for the responses that the official SDK's server cannot send."""

import json
from contextlib import contextmanager

from starlette.responses import JSONResponse, Response

from support.external_agents import run_fake_agent

_SERVER_INFO = {"name": "fake", "version": "1"}
_CACHE_FIELDS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


def build_text_result(text):
    return {"content": [{"type": "text", "text": text}]}


def build_rpc_error(code, message="Refused", **fields):
    return {"error": {"code": code, "message": message, **fields}}


class FakeMcpServer:
    """`handlers` maps a method to a result, an error, a Response, or a function of the params that returns one."""

    def __init__(self, http, is_modern):
        self.http, self.url, self.is_modern = http, f"{http.url}/mcp", is_modern
        self.tools = [{"name": "run", "inputSchema": {"type": "object"}}]
        self.messages = []
        self.handlers = {"tools/list": lambda _: {"tools": self.tools}, "tools/call": build_text_result("done")}
        if is_modern:
            self.handlers["server/discover"] = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        else:
            capabilities = {"tools": {}, "tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}}
            self.handlers["initialize"] = {
                "protocolVersion": "2025-11-25",
                "capabilities": capabilities,
                "serverInfo": _SERVER_INFO,
            }
        http.script["/mcp"] = self.handle_request

    def list_params(self, method):
        return [message.get("params") for message in self.messages if message.get("method") == method]

    def handle_request(self, request):
        if request.method != "POST":
            return Response(status_code=405)
        self.messages.append(message := json.loads(request.state.body))
        if "id" not in message:
            return Response(status_code=202)
        result = self.handlers.get(message["method"], build_rpc_error(-32601))
        if callable(result) and not isinstance(result, Response):
            result = result(message.get("params"))
        if isinstance(result, Response):
            return result
        is_error = result.keys() == {"error"}
        body = result if is_error else {"result": (_CACHE_FIELDS if self.is_modern else {}) | result}
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"]} | body)


@contextmanager
def run_fake_mcp_server(*, is_modern=False):
    with run_fake_agent() as http:
        yield FakeMcpServer(http, is_modern)
