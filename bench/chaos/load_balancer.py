"""A round-robin TCP load balancer for the replicas of a service."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress


@asynccontextmanager
async def run_load_balancer(ports: list[int]) -> AsyncIterator[str]:
    """Yield a URL that forwards each connection to the next of the loopback `ports` that accepts it."""
    port_queue = deque(ports)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        port_queue.rotate()
        with closing(writer), suppress(asyncio.CancelledError):  # asyncio logs a cancelled handler as an error
            for port in list(port_queue):
                with suppress(ConnectionError):
                    replica_reader, replica_writer = await asyncio.open_connection("127.0.0.1", port)
                    await asyncio.gather(_copy_stream(reader, replica_writer), _copy_stream(replica_reader, writer))
                    return

    with closing(await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=1024)) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def _copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while data := await source.read(65536):
            sink.write(data)
            await sink.drain()
