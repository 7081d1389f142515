"""ASGI applications under plain uvicorn, on the caller's event loop, since gRPC supports one loop per process."""

import asyncio
from contextlib import asynccontextmanager

import uvicorn

from depute.server.serving import Listener


class _Server(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.started_event, self.stop_event = asyncio.Event(), asyncio.Event()

    async def main_loop(self):
        """Wait for `stop_event`. uvicorn's own loop polls, which adds up to 0.1 s to each test."""
        await self.on_tick(0)  # sets the default response headers
        self.started_event.set()
        await self.stop_event.wait()


@asynccontextmanager
async def serve_with_uvicorn(create_app, **options):
    """Serve `create_app(url)` on an ephemeral port, and yield the URL. `options` go to `uvicorn.Config`."""
    listener = Listener("127.0.0.1", 0)
    server = _Server(uvicorn.Config(create_app(listener.url), log_config=None, timeout_graceful_shutdown=1, **options))
    server_task = asyncio.create_task(server._serve([listener.socket]))  # `serve` would replace the signal handlers
    await server.started_event.wait()
    try:
        yield listener.url
    finally:
        server.stop_event.set()
        await server_task


def build_card(*interfaces, **fields):
    """Return a card with one skill, `do`. Each interface is a tuple of URL, binding, version and optional tenant."""
    return {
        "name": "peer",
        "description": "A peer.",
        "version": "1",
        "supportedInterfaces": [
            dict(zip(("url", "protocolBinding", "protocolVersion", "tenant"), interface, strict=False))
            for interface in interfaces
        ],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "do", "name": "do", "description": "Does it.", "tags": ["do"]}],
    } | fields
