"""Copies SQLite files into PostgreSQL in one transaction."""

import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import asyncpg
from pydantic import SecretStr

from depute.errors import SetupError
from depute.storage.blobs.object_store import DIRECTORY_NAME, DirectoryBlobStore
from depute.storage.interfaces import TaskRecord
from depute.storage.postgres.database import DATABASE_ERRORS, PostgresDatabase, begin_transaction, describe_error
from depute.storage.postgres.schema import migrate_schema
from depute.storage.postgres.tasks import RECORD_COLUMNS, encode_record
from depute.storage.queries import ENDED_STATES
from depute.storage.sqlite.file import open_write_connection
from depute.storage.sqlite.large_entries import build_entries_sql

_SOURCE_QUERIES = {
    "log": f"""
        SELECT id AS task, log.start AS start, {build_entries_sql("log.entries")} AS entries
        FROM log JOIN tasks ON task = number
    """,
    "tombstones": "SELECT id, updated, head FROM tombstones",
    "documents": "SELECT kind, CAST(key AS BLOB) AS key, value, task_id FROM documents",
    "jobs": "SELECT kind, CAST(key AS BLOB) AS key, payload, due_at FROM jobs",
    "audit": "SELECT * FROM audit",
    "audit_outbox": "SELECT entries, superseded_entries FROM audit_outbox ORDER BY id",
}
_TABLES = ["tasks", *_SOURCE_QUERIES]


class Source(NamedTuple):
    """The SQLite file of one agent or broker that is to be copied."""

    name: str
    file: Path
    extra_values: dict[tuple[str, str], bytes]
    """Values to add to those in the file, by namespace and key."""


async def copy_stores(sources: Sequence[Source], url: SecretStr) -> list[int]:
    """Copy all of `sources` or none, and return the task count of each."""
    databases = [PostgresDatabase(url, source.name) for source in sources]
    with ExitStack() as stack:
        files = [stack.enter_context(open_write_connection(source.file)) for source in sources]
        connection = await databases[0].connect_at_startup()
        stack.callback(connection.terminate)
        try:
            async with begin_transaction(connection):
                await connection.execute(
                    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
                )
                return [
                    await _copy_store(connection, source, file, database)
                    for source, file, database in zip(sources, files, databases, strict=True)
                ]
        except (*DATABASE_ERRORS, sqlite3.Error) as error:
            raise SetupError(f"The copy to {databases[0].address} failed: {describe_error(error)}") from None


async def _copy_store(
    connection: asyncpg.Connection, source: Source, file: sqlite3.Connection, database: PostgresDatabase
) -> int:
    await connection.execute(f"SET LOCAL search_path = {database.schema}")
    await migrate_schema(connection, database)
    await connection.execute(f"LOCK {', '.join(_TABLES)} IN EXCLUSIVE MODE")
    if await connection.fetchval("SELECT " + " OR ".join(f"EXISTS (TABLE {table})" for table in _TABLES)):
        raise SetupError(f"{database.address} has data of {source.name} already. Nothing was copied.")
    copy_rows = connection.copy_records_to_table
    status = await copy_rows("tasks", records=_read_task_rows(file), columns=[*RECORD_COLUMNS, "replica"])
    for table, sql in _SOURCE_QUERIES.items():
        cursor = file.execute(sql)
        await copy_rows(table, records=cursor, columns=[column[0] for column in cursor.description])
    await copy_rows("blobs", records=_read_blob_rows(source.file.with_name(DIRECTORY_NAME)))
    extra_rows = [(namespace, key.encode(), value) for (namespace, key), value in source.extra_values.items()]
    await copy_rows("documents", records=extra_rows, columns=["kind", "key", "value"])
    await connection.execute(f"ANALYZE {', '.join(_TABLES)}")
    return int(status.removeprefix("COPY "))


async def _read_blob_rows(directory: Path) -> AsyncIterator[tuple[str, bytes | None]]:
    if directory.exists():
        for key in await (store := DirectoryBlobStore(directory)).list_keys(""):
            yield key, await store.get(key)


def _read_task_rows(file: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    columns = [build_entries_sql(name) if name == "entries" else name for name in TaskRecord._fields]
    for record in map(TaskRecord._make, file.execute(f"SELECT {', '.join(columns)} FROM tasks")):
        replica_id = None if record.state in ENDED_STATES else 0  # 0 marks an orphan
        # The outbox has received `audit` already, and would receive it again.
        yield *encode_record(record._replace(leaves_tombstone=bool(record.leaves_tombstone), audit=None)), replica_id
