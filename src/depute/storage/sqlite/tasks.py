"""`TaskStore` for SQLite, where this process owns every open task."""

import asyncio
import sqlite3
from contextlib import suppress
from functools import cache, partial
from itertools import chain

from depute.protocol.errors import Unavailable
from depute.storage import queries
from depute.storage.batcher import Batcher
from depute.storage.interfaces import ClaimedTasks, ConditionalWrite, StoredTask, TaskQuery, TaskRecord
from depute.storage.notifications import NotificationHub
from depute.storage.sqlite.changes import SqliteChangeLog
from depute.storage.sqlite.database import SqliteDatabase
from depute.storage.sqlite.erasure import Eraser
from depute.storage.sqlite.large_entries import PART_BYTES, PART_BYTES_SQL, PartWriter, build_entries_sql
from depute.storage.sqlite.values import apply_write
from depute.storage.tombstones import strip_head

_MAX_BATCH_SIZE = 100
_LARGE_COMMIT_BYTES = 1_000_000
_REPLICA_ID = 1
"""The value of `_IS_OPEN` for an open task, so that the expression serves as the owning replica."""

_IS_OPEN = "(" + " AND ".join(f"state != '{state}'" for state in sorted(queries.ENDED_STATES)) + ")"
_SELECT_TASKS = f"SELECT id, head, start, {build_entries_sql('entries')}, wake_at, {_IS_OPEN} FROM tasks"
_SELECT_LOG = (
    f"SELECT id, NULL, log.start, {build_entries_sql('log.entries')}, NULL, NULL FROM tasks JOIN log ON task = number"
)
_LOAD_TAIL = f"""
    {_SELECT_TASKS} WHERE id = ?1
    UNION ALL {_SELECT_LOG} WHERE id = ?1 AND tasks.start > ?2
        AND log.start >= (SELECT max(start) FROM log WHERE task = number AND start <= ?2)
"""
_CHECK_SAVE = f"""
    SELECT {_IS_OPEN} AND start <= ?2,
        (start = ?2 AND entries = ?3) OR EXISTS (SELECT 1 FROM log WHERE task = number AND start = ?2 AND entries = ?3)
    FROM tasks WHERE id = ?1
"""
_AMEND = """
    UPDATE tasks SET state = ?2, head = ?3, start = ?4, entries = ?5, audit = ?6, change = ?7
    WHERE id = ?1 AND start < ?4
"""
_LIST_ACTIVE = f"SELECT id FROM tasks INDEXED BY active_tasks WHERE wake_at IS NULL AND {_IS_OPEN}"
_COUNT_SUSPENDED = f"""
    SELECT owner, wait_label, count(*) FROM tasks INDEXED BY tasks_by_wait_label
    WHERE wait_label IS NOT NULL AND {_IS_OPEN} GROUP BY 1, 2
"""
_SUSPENDED = f"tasks INDEXED BY tasks_by_wake_at WHERE wake_at IS NOT NULL AND {_IS_OPEN}"
_DELETE_TOMBSTONES = "DELETE FROM tombstones WHERE id IN (SELECT id FROM tombstones WHERE updated < ? LIMIT ?)"


@cache
def _build_save_sql(record_count: int) -> str:
    placeholders = f"(?1, {', '.join('?' * len(TaskRecord._fields))})"
    return f"""
        INSERT INTO tasks (change, {", ".join(TaskRecord._fields)}) VALUES {", ".join([placeholders] * record_count)}
        ON CONFLICT (id) DO UPDATE SET
            state = excluded.state, updated = excluded.updated, head = excluded.head,
            start = excluded.start, entries = excluded.entries, leaves_tombstone = excluded.leaves_tombstone,
            wake_at = excluded.wake_at, wait_label = excluded.wait_label, approver_scopes = excluded.approver_scopes,
            audit = excluded.audit, change = CASE WHEN head = excluded.head THEN change ELSE excluded.change END
    """


def _clear_save_parameters(record_counts: list[int], connection: sqlite3.Connection) -> None:
    """A cached statement keeps a copy of its last parameters. NULLs replace them, and violate a constraint."""
    for record_count in set(record_counts):
        with suppress(sqlite3.IntegrityError):
            connection.execute(_build_save_sql(record_count), [None] * (1 + record_count * len(TaskRecord._fields)))


@cache
def _build_load_sql(id_count: int) -> str:
    condition = f"WHERE id IN ({', '.join(f'?{index + 1}' for index in range(id_count))})"
    return f"""
        {_SELECT_TASKS} {condition}
        UNION ALL {_SELECT_LOG} {condition}
        UNION ALL SELECT id, head, -1, NULL, NULL, NULL FROM tombstones {condition}
    """


@cache
def _build_measure_sql(id_count: int) -> str:
    condition = f"WHERE id IN ({', '.join(f'?{index + 1}' for index in range(id_count))})"
    return f"""
        SELECT id, length(entries) + {PART_BYTES_SQL}
            + (SELECT coalesce(sum(length(log.entries)), 0) FROM log WHERE task = number)
        FROM tasks {condition}
        UNION ALL SELECT id, 0 FROM tombstones {condition}
    """


class SqliteTaskStore:
    """Implements `TaskStore`, with group commit of concurrent saves."""

    def __init__(self, database: SqliteDatabase, hub: NotificationHub) -> None:
        self._database = database
        self._hub = hub
        self.changes = SqliteChangeLog(database)
        self._saves: Batcher[TaskRecord, None] = Batcher(self._save_batch, _MAX_BATCH_SIZE)
        self._loads = Batcher(self._load_batch, _MAX_BATCH_SIZE)
        self._measurements = Batcher(self._measure_batch, _MAX_BATCH_SIZE)
        self._checkpoints = Batcher(self._finish_large_commits, _MAX_BATCH_SIZE)
        self._has_claimed = False
        self.eraser = Eraser(database)
        self._parts = PartWriter(database.writer, self._saves.submit, self._run_checkpoint, self.eraser.record_deletion)
        self._large_saves: Batcher[TaskRecord, None] = Batcher(self._parts.save_batch, 1)

    async def drain(self) -> None:
        """Wait for the submitted saves and loads."""
        for batcher in (self._large_saves, self._saves, self._measurements, self._loads, self._checkpoints):
            await batcher.drain()

    def save(self, record: TaskRecord) -> asyncio.Future[None]:
        return (self._saves if len(record.entries) <= PART_BYTES else self._large_saves).submit(record)

    async def _save_batch(self, records: list[TaskRecord]) -> list[None]:
        # One statement per batch, because the writer's thread must reacquire the GIL after every statement.
        parameters = [self.changes.allocate_change(), *chain.from_iterable(records)]
        await self._database.writer.fetch_rows(_build_save_sql(len(records)), parameters)
        self.changes.revision += 1
        self._hub.publish(record.id for record in records)
        if sum(len(record.entries) for record in records) > _LARGE_COMMIT_BYTES:
            self._checkpoints.submit(len(records))
        return [None] * len(records)

    async def _finish_large_commits(self, record_counts: list[int]) -> list[None]:
        with suppress(Unavailable):
            await self._database.writer.run(partial(_clear_save_parameters, record_counts))
        await self._run_checkpoint()
        return [None] * len(record_counts)

    async def _run_checkpoint(self) -> None:
        """Checkpoint after a large commit, so that no later commit is blocked by a much larger automatic one."""
        with suppress(Unavailable):  # the WAL keeps the data until the next checkpoint
            if not self.eraser.is_running:
                await self._database.writer.fetch_rows("PRAGMA wal_checkpoint(PASSIVE)")

    async def save_with_write(self, record: TaskRecord, write: ConditionalWrite) -> bool:
        def save_and_write(connection: sqlite3.Connection) -> bool:
            rows = connection.execute(_CHECK_SAVE, (record.id, record.start, record.entries)).fetchall()
            is_writable, is_repeated = rows[0] if rows else (False, False)
            if is_repeated:
                return True
            if not is_writable:
                raise queries.build_ownership_error(record.id)
            if is_applied := apply_write(connection, write):
                connection.execute(_build_save_sql(1), (change, *record))
            return is_applied

        change = self.changes.allocate_change()
        if is_saved := await self._database.writer.run_transaction(save_and_write):
            self.changes.revision += 1
            self._hub.publish([record.id])
        return is_saved

    async def amend(self, record: TaskRecord) -> None:
        parameters = (record.id, record.state, record.head, record.start, record.entries, record.audit)
        await self._database.writer.fetch_rows(_AMEND, (*parameters, self.changes.allocate_change()))
        self.changes.revision += 1

    def load(self, task_id: str) -> asyncio.Future[StoredTask | None]:
        return self._loads.submit(task_id)

    async def _load_batch(self, task_ids: list[str]) -> list[StoredTask | None]:
        rows = self._database.look_up_rows(_build_load_sql(len(task_ids)), task_ids)
        return queries.decode_tasks(task_ids, rows, _REPLICA_ID)

    def measure_size(self, task_id: str) -> asyncio.Future[int | None]:
        return self._measurements.submit(task_id)

    async def _measure_batch(self, task_ids: list[str]) -> list[int | None]:
        return queries.decode_sizes(task_ids, self._database.look_up_rows(_build_measure_sql(len(task_ids)), task_ids))

    async def load_tail(self, task_id: str, index: int) -> tuple[int, StoredTask] | None:
        return queries.decode_tail(await self._database.reader.fetch_rows(_LOAD_TAIL, (task_id, index)), _REPLICA_ID)

    async def list_page(self, query: TaskQuery) -> tuple[list[bytes], int]:
        def read_page(connection: sqlite3.Connection) -> tuple[list[bytes], int]:
            heads = [head for (head,) in connection.execute(*queries.build_page_statement(query, "?"))]
            return heads, connection.execute(*queries.build_count_statement(query, "?")).fetchone()[0]

        return await self._database.reader.run(read_page)

    async def list_approver_scopes(self) -> list[str]:
        return [scopes for (scopes,) in await self._database.reader.fetch_rows(queries.LIST_APPROVER_SCOPES)]

    async def claim_orphaned(self) -> ClaimedTasks:
        # Only the previous process can have left orphans.
        if self._has_claimed:
            return ClaimedTasks([], has_suspended=False)
        active_ids = [task_id for (task_id,) in await self._database.reader.fetch_rows(_LIST_ACTIVE)]
        has_suspended = bool(await self._database.reader.fetch_rows(f"SELECT 1 FROM {_SUSPENDED} LIMIT 1"))
        self._has_claimed = True
        return ClaimedTasks(active_ids, has_suspended)

    async def list_due(self, now: int, limit: int) -> list[str]:
        sql = f"SELECT id FROM {_SUSPENDED} AND wake_at <= ? ORDER BY wake_at LIMIT ?"
        return [task_id for (task_id,) in await self._database.reader.fetch_rows(sql, (now, limit))]

    async def get_next_wake_at(self, after: int) -> int | None:
        sql = f"SELECT wake_at FROM {_SUSPENDED} AND wake_at > ? ORDER BY wake_at LIMIT 1"
        return next((wake_at for (wake_at,) in await self._database.reader.fetch_rows(sql, (after,))), None)

    async def reschedule(self, task_id: str, wake_at: int) -> None:
        sql = "UPDATE tasks SET wake_at = ? WHERE id = ? AND wake_at IS NOT NULL"
        await self._database.writer.fetch_rows(sql, (wake_at, task_id))

    async def count_suspended(self) -> dict[tuple[str, str], int]:
        rows = await self._database.reader.fetch_rows(_COUNT_SUSPENDED)
        return {(owner, label): count for owner, label, count in rows}

    async def delete_expired(self, states: list[str], ended_before: int, tombstones_before: int, limit: int) -> bool:
        def delete_rows(connection: sqlite3.Connection) -> int:
            statement = queries.build_expired_tasks_statement(states, ended_before, limit, "?")
            expired = connection.execute(*statement).fetchall()
            stripped = [(strip_head(head), task_id) for task_id, head in expired if head]
            connection.executemany("UPDATE tasks SET head = ? WHERE id = ?", stripped)
            connection.executemany("DELETE FROM tasks WHERE id = ?", [(task_id,) for task_id, _ in expired])
            return max(len(expired), connection.execute(_DELETE_TOMBSTONES, (tombstones_before, limit)).rowcount)

        await self._parts.delete_incomplete_save()
        deleted_count = await self._database.writer.run_transaction(delete_rows)
        if deleted_count:
            self.eraser.record_deletion()
        self.changes.revision += deleted_count > 0
        if deleted_count == limit:
            return True
        await self.eraser.erase_deleted_data()
        return False
