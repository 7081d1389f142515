"""An MCP server on the official package. Given a port it serves HTTP and requires a token, otherwise stdio."""

import os
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel
from starlette.responses import JSONResponse, Response

server = MCPServer("Work Shop", instructions="Cuts boards.", log_level="WARNING")
READ_ONLY = ToolAnnotations(read_only_hint=True)
stopped = []


class Area(BaseModel):
    area: int


class Colour(BaseModel):
    colour: str


@server.tool(annotations=READ_ONLY)
def measure(width: int, height: int) -> Area:
    """Work out the area of a board."""
    return Area(area=width * height)


@server.tool(name="saw.board", structured_output=False)
def saw(length: int) -> str:
    """Saw a board."""
    if length < 0:
        raise ToolError("No board is that short.")
    return f"Sawn to {length}"


@server.tool()
def photo() -> Image:
    """Take a photo."""
    return Image(data=b"\x89PNG", format="png")


@server.tool()
async def dry(context: Context) -> None:
    """Let the glue dry, which never ends."""
    try:
        await context.report_progress(1, 2, "Drying")
        await anyio.sleep_forever()
    finally:
        stopped.append("dry")


@server.tool()
def paint(choice: Annotated[Colour, Resolve(lambda: Elicit("Which colour?", Colour))]) -> str:
    """Paint a board."""
    return choice.colour


@server.tool()
def inspect() -> dict[str, object]:
    """Tell of this process."""
    return {"pid": os.getpid(), "env": dict(os.environ), "stopped": len(stopped)}


@server.tool()
def crash() -> None:
    """End the process."""
    os._exit(1)


@server.tool()
def grow() -> None:
    """Gain a tool."""
    server.add_tool(lambda: "new", name="plane", description="Plane a board.")


def wrap_with_authentication(app, *, is_legacy):
    async def handle_request(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope.get("path") == "/healthz":
            return await Response()(scope, receive, send)
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open-sesame":
            return await Response(status_code=401)(scope, receive, send)
        if is_legacy and headers.get(b"mcp-method") == b"server/discover":
            error_response = {"jsonrpc": "2.0", "id": 0, "error": {"code": -32601, "message": "Method not found"}}
            return await JSONResponse(error_response, 400)(scope, receive, send)
        return await app(scope, receive, send)

    return handle_request


if __name__ == "__main__":
    if sys.argv[1:]:
        app = wrap_with_authentication(server.streamable_http_app(), is_legacy="old" in sys.argv)
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
    else:
        server.run()
