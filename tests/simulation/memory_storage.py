"""The storage interfaces over dictionaries, with random latency and a callback around each commit."""

import asyncio
from collections import Counter
from contextvars import Context
from dataclasses import dataclass, field

from obstore.store import MemoryStore

from depute.engine.log.codec import decode_events
from depute.engine.log.reducer import reduce_events
from depute.storage.blobs.object_store import ObjectBlobStore
from depute.storage.interfaces import ClaimedTasks, Storage, StoredTask
from depute.storage.notifications import NotificationHub
from depute.storage.queries import ENDED_STATES
from depute.storage.sqlite.coordinator import SqliteCoordinator


@dataclass
class Database:
    records: dict = field(default_factory=dict)
    """All saves of each task, by task id."""
    values: dict = field(default_factory=dict)
    jobs: dict = field(default_factory=dict)

    def copy(self):
        return Database(dict(self.records), dict(self.values), dict(self.jobs))

    def has_journalled_result(self, text):
        """An abandoned call does not count: the skill cancelled it before its result was delivered, and may retry."""
        for records in self.records.values():
            if any(text.encode() in record.entries for record in records):
                journal = reduce_events(event for record in records for event in decode_events(record.entries)).journal
                if any(text in str(entry.value) and not entry.abandoned for entry in journal.values()):
                    return True
        return False

    def save_record(self, record):
        earlier = (other for other in self.records.get(record.id, ()) if other.start < record.start)
        self.records[record.id] = (*earlier, record)

    def apply_write(self, write):
        if self.values.get((write.namespace, write.key)) != write.expected:
            return False
        if write.value is None:
            self.values.pop((write.namespace, write.key), None)
        else:
            self.values[write.namespace, write.key] = write.value
        return True


class _Connection:
    def __init__(self, database, world):
        self.database, self.world = database, world

    def submit(self, operation):
        """Run `operation` after a delay, even if the caller is cancelled, and acknowledge it after another."""

        def execute():
            loop.call_later(self.world.draw_latency(), acknowledge, operation())

        def acknowledge(result):
            if not future.done():
                future.set_result(result)

        loop = asyncio.get_running_loop()
        future = loop.create_future()
        loop.call_later(self.world.draw_latency(), execute, context=Context())
        return future

    def commit(self, operation, record=None):
        return self.submit(self.world.prepare_commit(operation, record))


class MemoryTaskStore(_Connection):
    _has_claimed = False

    def save(self, record):
        return self.commit(lambda: self.database.save_record(record), record)

    async def save_with_write(self, record, write):
        def save_and_write():
            if is_applied := self.database.apply_write(write):
                self.database.save_record(record)
            return is_applied

        return await self.commit(save_and_write, record)

    def load(self, task_id):
        def read():
            if records := self.database.records.get(task_id):
                last = records[-1]
                batches = [record.entries for record in records]
                return StoredTask(last.head, batches, last.wake_at, last.state not in ENDED_STATES)
            return None

        return self.submit(read)

    def measure_size(self, task_id):
        def read():
            records = self.database.records.get(task_id)
            return sum(len(record.entries) for record in records) if records else None

        return self.submit(read)

    async def list_approver_scopes(self):
        return sorted({records[-1].approver_scopes for records in self.database.records.values()} - {None})

    async def claim_orphaned(self):
        records, self._has_claimed = [] if self._has_claimed else self._list_open(), True
        active_ids = [record.id for record in records if record.wake_at is None]
        return ClaimedTasks(active_ids, len(active_ids) < len(records))

    async def list_due(self, now, limit):
        return [record.id for record in self._list_open() if record.wake_at and record.wake_at <= now][:limit]

    async def get_next_wake_at(self, after):
        return min((record.wake_at for record in self._list_open() if (record.wake_at or 0) > after), default=None)

    async def reschedule(self, task_id, wake_at):
        if (last := self.database.records[task_id][-1]).wake_at:
            self.database.save_record(last._replace(wake_at=wake_at))

    async def count_suspended(self):
        return Counter((record.owner, record.wait_label) for record in self._list_open() if record.wake_at)

    async def delete_expired(self, states, ended_before, tombstones_before, limit):
        return False  # no simulation lasts for the retention period

    def _list_open(self):
        return [records[-1] for records in self.database.records.values() if records[-1].state not in ENDED_STATES]


class MemoryKeyValueStore(_Connection):
    async def get(self, namespace, key):
        return await self.submit(lambda: self.database.values.get((namespace, key)))

    async def list_prefix(self, namespace, prefix=""):
        def read():
            items = sorted(self.database.values.items())
            return {key: value for (other, key), value in items if other == namespace and key.startswith(prefix)}

        return await self.submit(read)

    async def compare_and_set(self, write):
        return await self.commit(lambda: self.database.apply_write(write))


class MemoryJobQueue(_Connection):
    async def enqueue(self, job):
        await self.commit(lambda: self.database.jobs.update({(job.kind, job.key): job}))

    async def delete(self, kind, key):
        await self.commit(lambda: self.database.jobs.pop((kind, key), None))

    async def claim_orphaned(self, kind):
        return [job for job in self.database.jobs.values() if job.kind == kind]

    async def list_due(self, kind, now, limit):
        return [job for job in await self.claim_orphaned(kind) if job.due_at <= now][:limit]


class MemoryAuditStore:
    """Audit entries stay in `Database.records`, because no simulation exports them or outlasts their retention."""

    async def get_last_batch_id(self):
        return 0

    async def delete_expired(self, rows_before, content_before, limit):
        return False


def create_storage(database, world):
    stores = (kind(database, world) for kind in (MemoryTaskStore, MemoryKeyValueStore, MemoryJobQueue))
    return Storage(
        *stores,
        SqliteCoordinator(NotificationHub()),
        blobs=ObjectBlobStore(MemoryStore, "memory"),
        audit=MemoryAuditStore(),
    )
