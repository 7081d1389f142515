"""Assembles the SQLite backend."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from depute.protocol.errors import Unavailable
from depute.storage.blobs.object_store import DIRECTORY_NAME, DirectoryBlobStore
from depute.storage.interfaces import Storage
from depute.storage.notifications import NotificationHub
from depute.storage.sqlite.audit import SqliteAuditStore
from depute.storage.sqlite.coordinator import SqliteCoordinator
from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.file import build_damage_error
from depute.storage.sqlite.jobs import SqliteJobQueue
from depute.storage.sqlite.tasks import SqliteTaskStore
from depute.storage.sqlite.values import SqliteKeyValueStore


@asynccontextmanager
async def open_sqlite(path: Path) -> AsyncIterator[Storage]:
    """Open the SQLite file at `path` and yield its storage. Pending saves finish before it closes."""
    with ExitStack() as stack:
        database, hub = SqliteDatabase(path, stack), NotificationHub()
        tasks = SqliteTaskStore(database, hub)
        try:
            yield Storage(
                tasks,
                SqliteKeyValueStore(database),
                SqliteJobQueue(database),
                SqliteCoordinator(hub),
                blobs=DirectoryBlobStore(path.with_name(DIRECTORY_NAME)),
                audit=SqliteAuditStore(database, tasks.eraser.record_deletion),
                check_health=database.health.check,
            )
        except Unavailable:
            if database.health.damage:  # found while the server was starting
                raise build_damage_error(path, database.health.damage) from None
            raise
        finally:
            await tasks.drain()
