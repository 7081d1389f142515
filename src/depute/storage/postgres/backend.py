"""Assembles the PostgreSQL backend."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from pydantic import SecretStr

from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.storage.interfaces import Storage
from depute.storage.notifications import NotificationHub
from depute.storage.postgres.audit import PostgresAuditStore
from depute.storage.postgres.blobs import PostgresBlobStore
from depute.storage.postgres.coordinator import PostgresCoordinator
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.jobs import PostgresJobQueue
from depute.storage.postgres.lease import Lease
from depute.storage.postgres.permits import PostgresPermitStore
from depute.storage.postgres.polling import PollingCoordinator, poll_notifications
from depute.storage.postgres.schema import migrate_schema
from depute.storage.postgres.tasks import PostgresTaskStore
from depute.storage.postgres.values import PostgresKeyValueStore


def open_postgres(url: SecretStr, name: str) -> AbstractAsyncContextManager[Storage]:
    """Apply `open_schema` to the schema of the agent `name` in the database at `url`."""
    return open_schema(PostgresDatabase(url, name))


@asynccontextmanager
async def open_schema(database: PostgresDatabase) -> AsyncIterator[Storage]:
    """Connect to `database`, migrate its schema, and yield its storage under a lease."""
    hub = NotificationHub()
    lease = Lease(database, hub)
    tasks = PostgresTaskStore(database, lease)
    async with AsyncExitStack() as stack:
        stack.callback(database.close)
        connection = await database.connect_at_startup()
        stack.callback(connection.terminate)
        try:
            await migrate_schema(connection, database)
            await lease.acquire()
        except Unavailable:
            raise SetupError(f"The database {database.address} failed as this server started.") from None
        stack.push_async_callback(lease.release)
        stack.push_async_callback(tasks.drain)
        loops = [asyncio.create_task(lease.renew_forever(connection)), asyncio.create_task(lease.reap_forever())]
        if database.is_pooled:
            loops.append(asyncio.create_task(poll_notifications(database, hub, lambda: lease.replica_id)))
        stack.push_async_callback(asyncio.wait, loops)
        for loop in loops:
            stack.callback(loop.cancel)
        values, jobs = PostgresKeyValueStore(database, lease), PostgresJobQueue(database, lease)
        permits = PostgresPermitStore(database, lease, hub)
        yield Storage(
            tasks,
            values,
            jobs,
            (PollingCoordinator if database.is_pooled else PostgresCoordinator)(database, lease, hub),
            permits=permits,
            blobs=PostgresBlobStore(database),
            audit=PostgresAuditStore(database, tasks.eraser.record_deletion),
        )
