"""`Coordinator` for SQLite, where this process is the only replica and never loses ownership."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

from depute.protocol.errors import Unavailable
from depute.storage.notifications import NotificationHub


class SqliteCoordinator:
    """Implements `Coordinator` with direct calls inside this process."""

    def __init__(self, hub: NotificationHub) -> None:
        self._hub = hub
        self._handle_command: Callable[[str, bytes], Awaitable[bytes]] | None = None

    async def serve_commands(
        self, handle_command: Callable[[str, bytes], Awaitable[bytes]], on_lease_lost: Callable[[str], None]
    ) -> None:
        self._handle_command = handle_command
        try:
            await asyncio.Event().wait()
        finally:
            self._handle_command = None

    async def send_command(self, task_id: str, command: bytes) -> bytes:
        if self._handle_command is None:
            raise Unavailable("The agent is starting or stopping. Retry the request.")
        return await self._handle_command(task_id, command)

    def watch_task(self, task_id: str) -> AbstractContextManager[asyncio.Event]:
        return self._hub.subscribe(task_id)
