"""Removes deleted rows from PostgreSQL's table files, as far as the owner of the tables can."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

import asyncpg

from depute.storage.postgres.database import DATABASE_ERRORS, PostgresDatabase
from depute.storage.postgres.pooler import is_pooled_connection

MAX_REWRITTEN_BYTES = 32 * 1024 * 1024
"""A larger table is not rewritten, because `VACUUM FULL` blocks its readers and writers meanwhile."""
_MIN_INTERVAL_SECONDS = 600.0
_TIMEOUT_SECONDS = 600.0
_LOCK_ATTEMPTS, _LOCK_RETRY_SECONDS = 10, 0.01
_ROUNDS_PER_DELETION = 2
"""A rewrite keeps the deleted rows that a concurrent snapshot can still see."""

_LIST_TABLES = """
    SELECT format('%I.%I', current_schema, relname), pg_total_relation_size(oid) FROM pg_class
    WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema) AND relkind = 'r'
        AND relname NOT IN ('clock', 'replicas', 'migrations')
"""


class Eraser:
    """Rewrites the small tables after a deletion, and vacuums the others so that new rows reuse their space."""

    def __init__(self, database: PostgresDatabase) -> None:
        self._database = database
        self._pending_round_count = 1  # the previous process may have stopped between a deletion and its erasure
        self._last_round_time = time.monotonic()
        self._has_run = False

    def record_deletion(self) -> None:
        """Schedule an erasure. The first one of this process is due at once."""
        self._pending_round_count = _ROUNDS_PER_DELETION
        if not self._has_run:
            self._last_round_time = -math.inf

    async def erase_deleted_data(self) -> None:
        """Run one round if it is due. A round that finds a table locked is repeated."""
        if not self._pending_round_count or time.monotonic() < self._last_round_time + _MIN_INTERVAL_SECONDS:
            return
        self._has_run, self._last_round_time = True, time.monotonic()
        try:
            connection = await self._database.connect()
            try:
                self._pending_round_count -= await _vacuum_tables(connection)
            finally:
                connection.terminate()
        except DATABASE_ERRORS as error:
            raise self._database.report_failure(error) from error


async def _vacuum_tables(connection: asyncpg.Connection) -> bool:
    """Return whether every table was processed."""
    # All other statements queue behind one that waits for an exclusive lock.
    if not (is_pooled := is_pooled_connection(connection)):
        await connection.execute("SET lock_timeout = '100ms'; SET statement_timeout = 0", timeout=_TIMEOUT_SECONDS)
    tables, processed_count = await connection.fetch(_LIST_TABLES, timeout=_TIMEOUT_SECONDS), 0
    for table, byte_count in tables:
        with suppress(asyncpg.LockNotAvailableError):
            sql = f"VACUUM (FULL {byte_count <= MAX_REWRITTEN_BYTES}, SKIP_LOCKED {is_pooled}) {table}"
            processed_count += await _execute_unless_skipped(connection, sql)
    return processed_count == len(tables)


async def _execute_unless_skipped(connection: asyncpg.Connection, sql: str) -> bool:
    """Behind a pooler no `lock_timeout` can be set for VACUUM, so it skips a locked table with a warning."""
    sql_states: list[str] = []

    def record_warning(_: object, message: Any) -> None:
        sql_states.append(message.sqlstate)

    connection.add_log_listener(record_warning)
    try:
        for _ in range(_LOCK_ATTEMPTS):
            sql_states.clear()
            await connection.execute(sql, timeout=_TIMEOUT_SECONDS)
            if asyncpg.LockNotAvailableError.sqlstate not in sql_states:
                return True
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        return False
    finally:
        connection.remove_log_listener(record_warning)
