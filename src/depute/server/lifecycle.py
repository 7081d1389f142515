"""The one startup and shutdown sequence, under Depute's HTTP server and under any other ASGI server."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from depute.server.metrics import serve_metrics_port, serve_worker_metrics
from depute.server.service import ListenerUrls, Service


@asynccontextmanager
async def run_service(
    service: Service, http_server: AbstractAsyncContextManager[ListenerUrls] | None = None
) -> AsyncIterator[None]:
    """Run `service` for the duration of the block.

    Args:
        http_server: Accepts connections while it is entered. It is exited after the drain, so that callers receive
            their results. None if another ASGI server owns the socket.
    """
    async with (
        service.run(),
        serve_worker_metrics(service),
        serve_metrics_port(service),
        http_server or nullcontext() as urls,
    ):
        service.is_running = True
        try:
            await service.announce(urls)
            yield
        finally:
            service.is_running = False
            await service.drain()
            await service.close()
