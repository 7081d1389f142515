"""`TaskStore` for PostgreSQL. Each write is one statement, so a frozen process holds no lock."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

from depute.storage import queries
from depute.storage.batcher import Batcher
from depute.storage.interfaces import ClaimedTasks, ConditionalWrite, StoredTask, TaskQuery, TaskRecord
from depute.storage.postgres.changes import PostgresChangeLog
from depute.storage.postgres.coordinator import DELETE_EXPIRED_COMMANDS, get_task_topic
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.erasure import Eraser
from depute.storage.postgres.lease import HOLDS_LEASE, Lease, build_fenced_sql
from depute.storage.postgres.values import WRITE_PARAMETERS_CTE, build_write_sql, encode_write
from depute.storage.queries import encode_identifier
from depute.storage.tombstones import strip_head

_MAX_BATCH_SIZE = 500
_MAX_STATEMENT_BYTES = 16 * 1024 * 1024
_MAX_CLAIMED_TASKS = 5000

RECORD_COLUMNS = (*TaskRecord._fields, "unhashed_owner")
_COLUMNS = ", ".join(RECORD_COLUMNS)

# The last condition allows a task's final save to be repeated, although that save released the task.
_SAVE = build_fenced_sql(
    f"""
    INSERT INTO tasks ({_COLUMNS}, replica) SELECT {_COLUMNS}, CASE WHEN is_open THEN $1 END
    FROM unnest(
        $4::text[], $5::text[], $6::text[], $7::text[], $8::bigint[], $9::bytea[], $10::integer[], $11::bytea[],
        $12::boolean[], $13::bigint[], $14::text[], $15::text[], $16::bytea[], $17::bytea[], $18::boolean[]
    ) AS saved ({_COLUMNS}, is_open)
    WHERE {HOLDS_LEASE}
    ON CONFLICT (id) DO UPDATE SET
        context_id = excluded.context_id, state = excluded.state, updated = excluded.updated, head = excluded.head,
        start = excluded.start, entries = excluded.entries, leaves_tombstone = excluded.leaves_tombstone,
        wake_at = excluded.wake_at, wait_label = excluded.wait_label, replica = excluded.replica,
        unhashed_owner = excluded.unhashed_owner, approver_scopes = excluded.approver_scopes, audit = excluded.audit
    WHERE tasks.replica = $1 AND tasks.start <= excluded.start
        OR tasks.replica IS NULL AND (tasks.start, tasks.entries) = (excluded.start, excluded.entries)
    RETURNING id
    """,
    side_effect="CASE WHEN $3 != '' THEN pg_notify(current_schema, $3) END",
)
# The result is empty if this replica may not write the task.
_SAVE_WITH_WRITE = build_fenced_sql(
    "SELECT is_repeated OR EXISTS (TABLE saved) FROM task WHERE is_repeated OR is_writable",
    ctes=f"""
    {WRITE_PARAMETERS_CTE}
    task AS (
        SELECT replica = $1 AND start <= $9 AS is_writable, (start = $9 AND entries = $10)
            OR EXISTS (SELECT FROM log WHERE task = $8 AND start = $9 AND entries = $10) AS is_repeated
        FROM tasks WHERE id = $8 AND coalesce(replica, $1) = $1 AND {HOLDS_LEASE}
    ),
    written AS ({{write}}),
    saved AS (
        UPDATE tasks SET start = $9, entries = $10, state = $11, updated = $12, head = $13, leaves_tombstone = $14,
            wake_at = $15, wait_label = $16, replica = CASE WHEN $17 THEN $1 END, unhashed_owner = $18,
            approver_scopes = $20, audit = $21
        WHERE id = $8 AND EXISTS (TABLE written) RETURNING 1
    ),
    """,
    side_effect="pg_notify(current_schema, $19)",
)
_MAY_WRITE = "EXISTS (SELECT FROM task WHERE is_writable AND NOT is_repeated)"
_AMEND = build_fenced_sql(
    f"""UPDATE tasks SET state = $4, head = $5, start = $6, entries = $7, audit = $8
    WHERE id = $3 AND start < $6 AND {HOLDS_LEASE} RETURNING 1"""
)
_SELECT_TASKS = "SELECT id, head, start, entries, wake_at, replica FROM tasks"
_SELECT_LOG = "SELECT task, NULL, start, entries, NULL, NULL FROM log"
_LOAD = f"""
    {_SELECT_TASKS} WHERE id = ANY($1)
    UNION ALL {_SELECT_LOG} WHERE task = ANY($1)
    UNION ALL SELECT id, head, -1, NULL, NULL, NULL FROM tombstones WHERE id = ANY($1)
"""
_MEASURE = """
    SELECT id, octet_length(entries) + (SELECT coalesce(sum(octet_length(log.entries)), 0) FROM log WHERE task = id)
    FROM tasks WHERE id = ANY($1)
    UNION ALL SELECT id, 0 FROM tombstones WHERE id = ANY($1)
"""
_LOAD_TAIL = f"""
    {_SELECT_TASKS} WHERE id = $1
    UNION ALL {_SELECT_LOG} WHERE task = $1 AND (SELECT start FROM tasks WHERE id = $1) > $2
        AND start >= (SELECT max(start) FROM log WHERE task = $1 AND start <= $2)
"""
_ID_IF_ACTIVE = "CASE WHEN wake_at IS NULL THEN id END"
# One index lookup for each distinct replica id, regardless of the number of tasks.
_LIST_FORMER_OWNERS = """
    WITH RECURSIVE owners (id) AS (
        SELECT min(replica) FROM tasks
        UNION ALL SELECT (SELECT min(replica) FROM tasks WHERE replica > owners.id) FROM owners WHERE id IS NOT NULL
    )
    SELECT id FROM owners WHERE id IS NOT NULL AND NOT EXISTS (SELECT FROM replicas WHERE replicas.id = owners.id)
"""
_CLAIM, _CLAIM_COMMANDED = (
    build_fenced_sql(
        f"""
        UPDATE tasks SET replica = $1 WHERE id = ANY(ARRAY(
            SELECT id FROM tasks WHERE {HOLDS_LEASE} AND {selection} LIMIT {_MAX_BATCH_SIZE} FOR UPDATE SKIP LOCKED
        )) RETURNING {_ID_IF_ACTIVE}
        """
    )
    for selection in (
        "replica = $3 ORDER BY wake_at NULLS FIRST",
        "replica = ANY($3) AND id = ANY(ARRAY(SELECT task_id FROM commands WHERE response IS NULL))",
    )
)
_LIST_OWNED = """
    SELECT id FROM tasks WHERE replica = $1 AND wake_at IS NULL
    UNION ALL (SELECT NULL FROM tasks WHERE replica = $1 AND wake_at IS NOT NULL LIMIT 1)
"""
_RESCHEDULE = build_fenced_sql(
    f"""UPDATE tasks SET wake_at = $4
    WHERE id = $3 AND replica = $1 AND wake_at IS NOT NULL AND {HOLDS_LEASE} RETURNING 1"""
)
_COUNT_SUSPENDED = """
    SELECT owner, unhashed_owner, coalesce(wait_label, ''), count(*) FROM tasks
    WHERE replica = $1 AND wake_at IS NOT NULL GROUP BY 1, 2, 3
"""
# Rows that another replica is deleting are skipped, so that two replicas cannot deadlock.
_LOCK_EXPIRED = "ARRAY(SELECT id FROM tasks WHERE id = ANY($1) AND updated < $2 FOR UPDATE SKIP LOCKED)"
_DELETE_TASKS = f"""
    WITH deleted AS (DELETE FROM tasks WHERE id = ANY({_LOCK_EXPIRED}) RETURNING id, updated),
    inserted AS (
        INSERT INTO tombstones SELECT deleted.id, updated, head
        FROM deleted JOIN unnest($1::text[], $3::bytea[]) AS stripped (id, head) ON stripped.id = deleted.id
        WHERE head IS NOT NULL ON CONFLICT DO NOTHING
    )
    SELECT 1 FROM deleted
"""
_DELETE_TOMBSTONES = """
    DELETE FROM tombstones WHERE id = ANY(ARRAY(
        SELECT id FROM tombstones WHERE updated < $1 LIMIT $2 FOR UPDATE SKIP LOCKED
    )) RETURNING 1
"""
_MERGE_COUNTS = """
    WITH stale AS (
        DELETE FROM counts WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM counts WHERE backend NOT IN (SELECT pid FROM pg_stat_activity) FOR UPDATE SKIP LOCKED
        )) RETURNING *
    )
    INSERT INTO counts SELECT owner, state, pg_backend_pid(), sum(tasks) FROM stale GROUP BY 1, 2 HAVING sum(tasks) != 0
    ON CONFLICT (owner, state, backend) DO UPDATE SET tasks = counts.tasks + excluded.tasks
"""


def encode_record(record: TaskRecord) -> tuple[Any, ...]:
    """Return the values of `RECORD_COLUMNS`."""
    owner, context_id = encode_identifier(record.owner), encode_identifier(record.context_id)
    return record.id, owner, context_id, *record[3:], _get_unhashed_owner(record)


def _get_unhashed_owner(record: TaskRecord) -> bytes | None:
    is_needed = record.wake_at is not None and encode_identifier(record.owner) != record.owner
    return record.owner.encode() if is_needed else None


class PostgresTaskStore:
    """Implements `TaskStore`. Every write to an open task is fenced by the replica's lease."""

    def __init__(self, database: PostgresDatabase, lease: Lease) -> None:
        self._database = database
        self._lease = lease
        self.changes = PostgresChangeLog(database)
        self._saves: Batcher[tuple[int, TaskRecord], None] = Batcher(self._save_batch, _MAX_BATCH_SIZE)
        self._loads = Batcher(self._load_batch, _MAX_BATCH_SIZE)
        self._measurements = Batcher(self._measure_batch, _MAX_BATCH_SIZE)
        self.eraser = Eraser(database)
        self._listed_at_token = 0
        """The fencing token when `claim_orphaned` last returned all of this replica's tasks."""

    async def drain(self) -> None:
        """Wait for the submitted saves and loads."""
        await self._saves.drain()
        await self._measurements.drain()
        await self._loads.drain()

    def save(self, record: TaskRecord) -> asyncio.Future[None]:
        return self._saves.submit((self._lease.replica_id, record))

    async def _save_batch(self, saves: list[tuple[int, TaskRecord]]) -> list[Exception | None]:
        # A save that was submitted under a previous lease belongs to an execution that has been dropped.
        replica_id, saved_ids = self._lease.replica_id, set()
        # Sorted, so that two replicas that received the same messages cannot deadlock.
        records = sorted((record for submitter, record in saves if submitter == replica_id), key=attrgetter("id"))
        for chunk in _split_by_size(records):
            if replica_id != self._lease.replica_id:
                break
            topics = " ".join([get_task_topic(record.id) for record in chunk if record.start])  # none for a new task
            columns = zip(*map(encode_record, chunk), strict=True)
            open_flags = [record.state not in queries.ENDED_STATES for record in chunk]
            saved_ids.update(await self._lease.execute_fenced(_SAVE, topics, *columns, open_flags))
            self.changes.revision += 1
        return [
            None if submitter == replica_id and record.id in saved_ids else queries.build_ownership_error(record.id)
            for submitter, record in saves
        ]

    async def save_with_write(self, record: TaskRecord, write: ConditionalWrite) -> bool:
        results = await self._lease.execute_fenced(
            _SAVE_WITH_WRITE.format(write=build_write_sql(write, _MAY_WRITE)),
            *encode_write(write),
            *(record.id, record.start, record.entries, record.state, record.updated, record.head),
            *(record.leaves_tombstone, record.wake_at, record.wait_label, record.state not in queries.ENDED_STATES),
            *(_get_unhashed_owner(record), get_task_topic(record.id), record.approver_scopes, record.audit),
        )
        self.changes.revision += 1
        if not results:
            raise queries.build_ownership_error(record.id)
        return bool(results[0])

    async def amend(self, record: TaskRecord) -> None:
        await self._lease.execute_fenced(
            _AMEND, record.id, record.state, record.head, record.start, record.entries, record.audit
        )
        self.changes.revision += 1

    def load(self, task_id: str) -> asyncio.Future[StoredTask | None]:
        return self._loads.submit(encode_identifier(task_id))

    async def _load_batch(self, task_ids: list[str]) -> list[StoredTask | None]:
        rows = await self._database.fetch_rows(_LOAD, task_ids)
        return queries.decode_tasks(task_ids, rows, self._lease.replica_id)

    def measure_size(self, task_id: str) -> asyncio.Future[int | None]:
        return self._measurements.submit(encode_identifier(task_id))

    async def _measure_batch(self, task_ids: list[str]) -> list[int | None]:
        return queries.decode_sizes(task_ids, await self._database.fetch_rows(_MEASURE, task_ids))

    async def load_tail(self, task_id: str, index: int) -> tuple[int, StoredTask] | None:
        rows = await self._database.fetch_rows(_LOAD_TAIL, encode_identifier(task_id), index)
        return queries.decode_tail(rows, self._lease.replica_id)

    async def list_page(self, query: TaskQuery) -> tuple[list[bytes], int]:
        query = replace(
            query,
            owner=query.owner and encode_identifier(query.owner),
            context_id=query.context_id and encode_identifier(query.context_id),
            before=query.before and (query.before[0], encode_identifier(query.before[1])),
        )
        statements = queries.build_page_statement(query, "$"), queries.build_count_statement(query, "$")
        rows, [(total,)] = [await self._database.fetch_rows(sql, *parameters) for sql, parameters in statements]
        return [head for (head,) in rows], int(total)

    async def list_approver_scopes(self) -> list[str]:
        return [scopes for (scopes,) in await self._database.fetch_rows(queries.LIST_APPROVER_SCOPES)]

    async def claim_orphaned(self) -> ClaimedTasks:
        replica_id, token = self._lease.replica_id, self._lease.fencing_token
        claimed: list[str | None] = []  # None for each suspended task
        # A large takeover takes many rounds, so the tasks that are active, due soonest or sent a command come first.
        owner_ids = deque(owner_id for (owner_id,) in await self._database.fetch_rows(_LIST_FORMER_OWNERS))
        while owner_ids and len(claimed) < _MAX_CLAIMED_TASKS:
            if batch := await self._lease.execute_fenced(_CLAIM, owner_id := owner_ids.popleft()):
                claimed += batch
                owner_ids.append(owner_id)
        if owner_ids:
            claimed += await self._lease.execute_fenced(_CLAIM_COMMANDED, list(owner_ids))
        if self._listed_at_token < token:  # after a failed write, this replica may own unreported tasks
            rows = await self._database.fetch_rows(_LIST_OWNED, replica_id)
            claimed, self._listed_at_token = [task_id for (task_id,) in rows], token
        if replica_id != self._lease.replica_id:
            claimed = []
        return ClaimedTasks([task_id for task_id in claimed if task_id is not None], has_suspended=None in claimed)

    async def list_due(self, now: int, limit: int) -> list[str]:
        replica_id = self._lease.replica_id
        sql = "SELECT id FROM tasks WHERE replica = $1 AND wake_at <= $2 ORDER BY wake_at NULLS FIRST LIMIT $3"
        rows = await self._database.fetch_rows(sql, replica_id, now, limit)
        return [task_id for (task_id,) in rows if replica_id == self._lease.replica_id]

    async def get_next_wake_at(self, after: int) -> int | None:
        sql = "SELECT wake_at FROM tasks WHERE replica = $1 AND wake_at > $2 ORDER BY wake_at NULLS FIRST LIMIT 1"
        rows = await self._database.fetch_rows(sql, self._lease.replica_id, after)
        return next((wake_at for (wake_at,) in rows), None)

    async def reschedule(self, task_id: str, wake_at: int) -> None:
        await self._lease.execute_fenced(_RESCHEDULE, task_id, wake_at)

    async def count_suspended(self) -> dict[tuple[str, str], int]:
        rows = await self._database.fetch_rows(_COUNT_SUSPENDED, self._lease.replica_id)
        return {(unhashed.decode() if unhashed else owner, label): count for owner, unhashed, label, count in rows}

    async def delete_expired(self, states: list[str], ended_before: int, tombstones_before: int, limit: int) -> bool:
        fetch_rows = self._database.fetch_rows
        sql, parameters = queries.build_expired_tasks_statement(states, ended_before, limit, "$")
        heads = {task_id: head and strip_head(head) for task_id, head in await fetch_rows(sql, *parameters)}
        deleted_tasks = await fetch_rows(_DELETE_TASKS, list(heads), ended_before, list(heads.values()))
        self.changes.revision += bool(deleted_tasks)
        deleted_tombstones = await fetch_rows(_DELETE_TOMBSTONES, tombstones_before, limit)
        if deleted_tasks or deleted_tombstones:
            self.eraser.record_deletion()
        if limit in (len(deleted_tasks), len(deleted_tombstones)):
            return True
        await fetch_rows(_MERGE_COUNTS)
        await fetch_rows(DELETE_EXPIRED_COMMANDS)
        await self.eraser.erase_deleted_data()
        return False


def _split_by_size(records: list[TaskRecord]) -> Iterator[list[TaskRecord]]:
    """Split a batch so that many large tasks produce no statement that is too large or too slow."""
    chunk: list[TaskRecord] = []
    byte_count = 0
    for record in records:
        chunk.append(record)
        byte_count += len(record.head) + len(record.entries)
        if byte_count > _MAX_STATEMENT_BYTES or record is records[-1]:
            yield chunk
            chunk, byte_count = [], 0
