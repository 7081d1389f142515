"""`Coordinator` for PostgreSQL. A command is addressed to a task, so it reaches the new owner after a takeover."""

import asyncio
import logging
import time
import zlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress

from depute.protocol.errors import Unavailable
from depute.storage.notifications import NotificationHub
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.lease import LEASE_SECONDS, Lease

logger = logging.getLogger("depute.store")

_COMMAND_TIMEOUT_SECONDS = LEASE_SECONDS + 5  # long enough for a takeover
_POLL_INTERVAL_SECONDS = 1

_ENQUEUE = f"""
    INSERT INTO commands (task_id, command, expires) VALUES ($1, $2, now() + interval '{_COMMAND_TIMEOUT_SECONDS} s')
    RETURNING id, pg_notify($3, 'command')
"""
_POP_RESPONSE = "DELETE FROM commands WHERE id = $1 AND response IS NOT NULL RETURNING response"
# Any replica can respond for a task that has ended. A replica claims its own commands again unless they are in
# progress ($2), because the claim or the response may have been lost with a connection.
_CLAIM = """
    UPDATE commands SET claimed_by = $1 WHERE id = ANY(ARRAY(
        SELECT id FROM commands
        WHERE response IS NULL AND expires > now() AND id != ALL($2) AND EXISTS (SELECT FROM replicas WHERE id = $1)
            AND NOT EXISTS (SELECT FROM replicas WHERE id = claimed_by AND id != $1)
            AND (SELECT coalesce(min(replica), $1) FROM tasks WHERE id = task_id) = $1
        ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED
    )) RETURNING id
"""
_RESPOND = """
    UPDATE commands SET response = $3, command = '' WHERE id = $2 AND EXISTS (SELECT FROM replicas WHERE id = $1)
    RETURNING pg_notify($4, 'response-' || id)
"""
DELETE_EXPIRED_COMMANDS = """
    DELETE FROM commands WHERE id = ANY(ARRAY(
        SELECT id FROM commands WHERE expires < now() - interval '1 min' FOR UPDATE SKIP LOCKED
    ))
"""


def get_task_topic(task_id: str) -> str:
    """Return a topic short enough that a whole batch fits one notification. A collision costs one extra read."""
    return f"{zlib.crc32(task_id.encode()):x}"


class PostgresCoordinator:
    """Implements `Coordinator` with a command table and LISTEN/NOTIFY."""

    def __init__(self, database: PostgresDatabase, lease: Lease, hub: NotificationHub) -> None:
        self._database = database
        self._lease = lease
        self._hub = hub
        self._in_progress_ids: set[int] = set()

    async def serve_commands(
        self, handle_command: Callable[[str, bytes], Awaitable[bytes]], on_lease_lost: Callable[[str], None]
    ) -> None:
        self._lease.on_lost = on_lease_lost
        async with asyncio.TaskGroup() as handlers:
            with self._hub.subscribe("command") as enqueued:
                while True:
                    await _wait_for_next_poll(enqueued)
                    with suppress(Unavailable):
                        replica_id = self._lease.replica_id
                        while rows := await self._database.fetch_rows(_CLAIM, replica_id, list(self._in_progress_ids)):
                            for (command_id,) in sorted(map(tuple, rows)):
                                self._in_progress_ids.add(command_id)
                                handlers.create_task(self._respond_to_command(replica_id, command_id, handle_command))

    async def send_command(self, task_id: str, command: bytes) -> bytes:
        deadline = time.monotonic() + _COMMAND_TIMEOUT_SECONDS
        [(command_id, _)] = await self._database.fetch_rows(_ENQUEUE, task_id, command, self._database.schema)
        with self._hub.subscribe(f"response-{command_id}") as responded:
            while not (rows := await self._database.fetch_rows(_POP_RESPONSE, command_id)):
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"The replica that owns task {task_id} did not respond within {_COMMAND_TIMEOUT_SECONDS} s."
                        " Retry the request."
                    )
                await _wait_for_next_poll(responded)
        return bytes(rows[0][0])

    def watch_task(self, task_id: str) -> AbstractContextManager[asyncio.Event]:
        return self._hub.subscribe(get_task_topic(task_id))

    async def _respond_to_command(
        self, replica_id: int, command_id: int, handle_command: Callable[[str, bytes], Awaitable[bytes]]
    ) -> None:
        fetch_rows = self._database.fetch_rows
        try:
            # Read separately from the claim, which must not hold its locks while a large command is transferred.
            for task_id, command in await fetch_rows("SELECT task_id, command FROM commands WHERE id = $1", command_id):
                response = await handle_command(task_id, command)
                await fetch_rows(_RESPOND, replica_id, command_id, response, self._database.schema)
        except Unavailable:
            pass  # the command is claimed again
        except Exception:
            logger.exception("A command from another replica failed")
        finally:
            self._in_progress_ids.remove(command_id)


async def _wait_for_next_poll(notified: asyncio.Event) -> None:
    """Wait for a notification or the poll interval, because a notification can be lost with its connection."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
            await notified.wait()
    notified.clear()
