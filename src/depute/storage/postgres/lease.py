"""A replica's permission to write. The replica renews it, and any replica deletes it once it has expired."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import asyncpg

from depute.protocol.errors import Unavailable
from depute.storage.notifications import NotificationHub
from depute.storage.postgres.database import DATABASE_ERRORS, PostgresDatabase

logger = logging.getLogger("depute.store")

LEASE_SECONDS = 10
_RENEW_INTERVAL_SECONDS = 1
_REAP_INTERVAL_SECONDS = 0.5
_TIMEOUT_SECONDS = 4

_ACQUIRE = "INSERT INTO replicas (renewed_at) SELECT seconds FROM clock RETURNING id"
# The clock advances by at most one step per renewal, so a database outage expires no lease.
_RENEW = f"""
    WITH tick AS (
        UPDATE clock SET moved = clock_timestamp(), seconds = seconds
            + greatest(0, least(extract(epoch FROM clock_timestamp() - moved), {_RENEW_INTERVAL_SECONDS * 1.5}))
        RETURNING seconds
    )
    UPDATE replicas SET renewed_at = seconds FROM tick WHERE id = $1 RETURNING id
"""
_REAP = f"""
    DELETE FROM replicas WHERE id = ANY(ARRAY(
        SELECT id FROM replicas WHERE renewed_at < (SELECT seconds FROM clock) - {LEASE_SECONDS} FOR UPDATE SKIP LOCKED
    )) RETURNING id
"""
_ADVANCE_TOKEN = "UPDATE replicas SET fencing_token = $2 WHERE id = $1 AND fencing_token < $2"
HOLDS_LEASE = "EXISTS (SELECT FROM lease)"


def build_fenced_sql(statement: str, *, ctes: str = "", side_effect: str = "NULL") -> str:
    """Build the SQL for `Lease.execute_fenced`. $1 is the replica's id, and the caller's parameters begin at $3.

    Args:
        statement: Returns one column. Every write in it and in `ctes` must depend on `HOLDS_LEASE`.
        ctes: Common table expressions that precede `statement`, each followed by a comma.
        side_effect: An expression that is evaluated if the lease is held.
    """
    return f"""
        WITH lease AS (SELECT FROM replicas WHERE id = $1 AND fencing_token = $2 FOR KEY SHARE),
        {ctes} result AS ({statement})
        SELECT ARRAY(SELECT * FROM result), {side_effect} FROM lease
    """


class Lease:
    """The lease of one replica, and the fencing of its writes."""

    def __init__(self, database: PostgresDatabase, hub: NotificationHub) -> None:
        self.replica_id = 0
        self.fencing_token = 0
        """The number of writes that failed or were canceled. Each of them may have been committed."""
        self.on_lost: Callable[[str], None] = lambda reason: None
        self._database = database
        self._hub = hub
        self._stored_token = 0

    async def acquire(self) -> None:
        """Register a new replica, and reset the stored fencing token."""
        [(self.replica_id,)] = await self._database.fetch_rows(_ACQUIRE)
        self._stored_token = 0

    async def release(self) -> None:
        """Delete the lease so that other replicas can claim its tasks. If that fails, the lease expires instead."""
        with suppress(Unavailable, TimeoutError):  # the lease then expires
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await self._database.fetch_rows("DELETE FROM replicas WHERE id = $1", self.replica_id)

    async def execute_fenced(self, sql: str, *parameters: Any) -> list[Any]:
        """Run SQL from `build_fenced_sql` and return its column. Raises `Unavailable` if the lease is lost."""
        replica_id = self.replica_id
        try:
            while True:
                await self._store_token()
                token = self._stored_token
                rows = await self._database.fetch_rows(sql, replica_id, token, *parameters)
                if rows or token == self.fencing_token:  # otherwise another write's failure fenced this one off
                    break
        except BaseException:
            self.fencing_token += 1
            raise
        if not rows or replica_id != self.replica_id:
            raise Unavailable(f"The database lease of replica {replica_id} has expired. Retry the request.")
        column: list[Any] = rows[0][0]
        return column

    async def _store_token(self) -> None:
        """Fence off writes that were reported as failed but are still in flight, so they overwrite no later one."""
        replica_id, token = self.replica_id, self.fencing_token
        if self._stored_token < token:
            await self._database.fetch_rows(_ADVANCE_TOKEN, replica_id, token)
            if replica_id == self.replica_id:
                self._stored_token = max(self._stored_token, token)

    async def renew_forever(self, connection: asyncpg.Connection | None) -> None:
        """Renew on a dedicated connection, which load does not delay. A direct one also listens for notifications.

        Args:
            connection: The connection to use until it fails.
        """
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    connection = connection or await self._database.connect()
                    if not self._database.is_pooled:
                        await connection.add_listener(self._database.schema, self._dispatch_notification)
                while True:
                    await self._renew_lease(connection)
                    await asyncio.sleep(_RENEW_INTERVAL_SECONDS)
            except DATABASE_ERRORS as error:
                self._database.report_failure(error)
            except Unavailable:
                pass  # already logged
            except Exception:
                logger.exception("Renewing the lease of %s failed", self._database.schema)
            finally:
                if connection:
                    connection.terminate()
                connection = None
            await asyncio.sleep(_RENEW_INTERVAL_SECONDS / 4)

    async def reap_forever(self) -> None:
        """Delete expired leases. Their tasks and jobs are then orphaned."""
        while True:
            await asyncio.sleep(_REAP_INTERVAL_SECONDS)
            with suppress(Unavailable):
                for (replica_id,) in await self._database.fetch_rows(_REAP):
                    self._log_expiry(replica_id, "its tasks are taken over")

    def _dispatch_notification(self, connection: object, backend_pid: int, channel: str, payload: object) -> None:
        self._hub.publish(str(payload).split())

    async def _renew_lease(self, connection: asyncpg.Connection) -> None:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            if await connection.fetch(_RENEW, self.replica_id):
                return
        self._log_expiry(self.replica_id, "acquiring a new lease")
        await self.acquire()
        self.on_lost("This replica's database lease expired, and the task has been taken over. Retry the request.")

    def _log_expiry(self, replica_id: int, consequence: str) -> None:
        template = "The lease of replica %d of %s was not renewed within %d s; %s."
        logger.warning(template, replica_id, self._database.schema, LEASE_SECONDS, consequence)
