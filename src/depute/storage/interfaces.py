"""The interfaces that a storage backend implements.

Every write is durable when its await returns. Every method raises `Unavailable` if the database fails, and a write
that raised may have been committed nevertheless. Times are microseconds since the Unix epoch.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from depute.protocol.errors import Unavailable


class TaskOwnershipConflict(Unavailable, wire=("TASK_TAKEN", -32000, 503, "UNAVAILABLE")):
    """Another replica owns the task."""


class TaskRecord(NamedTuple):
    """One save of a task. The store keeps the `entries` of every save, and the other fields of the last one."""

    id: str
    owner: str
    context_id: str
    state: str
    updated: int
    """The time of the last status."""
    head: bytes
    """The data needed to list the task without its log."""
    start: int
    """The index in the task's log of the first of `entries`. Saving the same `start` again replaces them."""
    entries: bytes
    leaves_tombstone: bool
    """Whether `head` is kept for the key retention period after the task is deleted."""
    wake_at: int | None = None
    """Set while the task is suspended and needs no process before this time."""
    wait_label: str | None = None
    """Set with `wake_at`: the group in which `count_suspended` counts the task."""
    approver_scopes: str | None = None
    """The scopes whose holders may list the task, separated by spaces."""
    audit: bytes | None = None
    """Lines for `AuditStore.list_pending`. A save with the same `start` adds only those beyond the earlier count."""


class StoredTask(NamedTuple):
    """A task's serialized head and event batches, as loaded from the store."""

    head: bytes
    batches: list[bytes]
    """The `entries` of each save, oldest first. A tombstone has none."""
    wake_at: int | None
    is_owned: bool
    """Whether the task is open and this process is the one that may write to it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskQuery:
    """The filters and the page size of a task listing."""

    states: list[str]
    limit: int
    owner: str | None = None
    approver_scopes: Sequence[str] = ()
    """With `owner`: the tasks of other owners match too, if their `approver_scopes` is one of these."""
    context_id: str | None = None
    since: int | None = None
    before: tuple[int, str] | None = None
    """The `updated` and `id` of the last task of the previous page."""


class ConditionalWrite(NamedTuple):
    """A change to one key that applies only if its current value is `expected`. None stands for an absent key."""

    namespace: str
    key: str
    expected: bytes | None
    value: bytes | None
    task_id: str | None = None
    """The key is deleted with this task."""


class Job(NamedTuple):
    """Background work that must survive a restart. `kind` and `key` identify it."""

    kind: str
    key: str
    payload: bytes
    due_at: int = 0


class PermitClaim(NamedTuple):
    """A task's request for a concurrency permit, or the permit that it holds."""

    id: int
    """Unique among this process's claims on the skill."""
    may_preempt: bool
    is_preemptible: bool
    """The claim keeps a permit that it has until another preempts it, and requests none."""


class ClaimedTasks(NamedTuple):
    """The result of `TaskStore.claim_orphaned`."""

    active_ids: list[str]
    """The claimed tasks without a `wake_at`. Tasks that this process already runs may be among them."""
    has_suspended: bool
    """Whether tasks with a `wake_at` may have been claimed too."""


class TaskRow(NamedTuple):
    """The columns of a task that its summary needs."""

    id: str
    owner: str
    state: str
    updated: int
    head: bytes
    first_batch: bytes | None
    """The entries of the first save, which hold the request. None if they are large: use `load_first_batch`."""


class ChangeBatch(NamedTuple):
    """Changed tasks and the state of the whole store, from one snapshot."""

    rows: list[tuple[TaskRow, str]]
    """Each task, with the cursor that continues after it."""
    cursor: str
    has_more: bool
    states: dict[str, tuple[int, int]]
    """The number of tasks in each state that has any, and their lowest `updated`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanQuery:
    """Selects up to `limit` tasks in the order of `updated` and `id`."""

    states: Sequence[str]
    limit: int
    task_ids: Sequence[str] | None = None
    owner: str | None = None
    since: int | None = None
    until: int | None = None
    position: tuple[int, str] | None = None
    """The `updated` and `id` that the scan starts from, exclusive."""
    is_ascending: bool = False


class TaskChangeLog(Protocol):
    """The task table as an outbox. A row carries the number of its last change, so no task costs an extra write."""

    revision: int
    """It increases whenever this process has changed or deleted a task, before that write is acknowledged."""

    async def read_changes(self, cursor: str, limit: int) -> ChangeBatch | None:
        """Return up to `limit` tasks whose head changed after `cursor`, or None if `cursor` is not of this store.

        The empty cursor precedes all tasks. A task may be returned again, but no committed change is skipped.
        """

    async def scan(self, query: ScanQuery) -> list[TaskRow]:
        """Return the tasks that `query` selects."""

    async def load_first_batch(self, task_id: str) -> bytes | None:
        """Return the entries of the task's first save, or None if the task does not exist."""


class TaskStore(Protocol):
    """The append-only logs of an agent's tasks."""

    @property
    def changes(self) -> TaskChangeLog:
        """The reader of changed tasks."""

    def save(self, record: TaskRecord) -> asyncio.Future[None]:
        """Store `record` in the next group commit. The first save makes this process the task's owner.

        Raises:
            TaskOwnershipConflict: Another replica owns the task.
        """

    async def save_with_write(self, record: TaskRecord, write: ConditionalWrite) -> bool:
        """Store `record` and apply `write` in one transaction. The task must have been saved before.

        Repeating a call that raised but was committed returns True, and applies nothing twice.

        Returns:
            False if the key's value was not `write.expected`, in which case nothing is stored.

        Raises:
            TaskOwnershipConflict: Another replica owns the task.
        """

    async def amend(self, record: TaskRecord) -> None:
        """Append to a task that has ended, unless it was amended since it was loaded."""

    def load(self, task_id: str) -> asyncio.Future[StoredTask | None]:
        """Return the task `task_id`, or None if it does not exist."""

    def measure_size(self, task_id: str) -> asyncio.Future[int | None]:
        """Return the bytes of the batches that `load` would return, without reading them, or None if it has no task."""

    async def load_tail(self, task_id: str, index: int) -> tuple[int, StoredTask] | None:
        """Return the start of the last save that begins at or before `index`, and the saves from that one on."""

    async def list_page(self, query: TaskQuery) -> tuple[list[bytes], int]:
        """Return the heads of the matching tasks, newest first, and the number of matches on all pages."""

    async def list_approver_scopes(self) -> list[str]:
        """Return the distinct `approver_scopes` of the stored tasks."""

    async def claim_orphaned(self) -> ClaimedTasks:
        """Take ownership of the open tasks that no process owns."""

    async def list_due(self, now: int, limit: int) -> list[str]:
        """Return the ids of this process's tasks whose `wake_at` has passed, earliest first."""

    async def get_next_wake_at(self, after: int) -> int | None:
        """Return the earliest `wake_at` of this process's tasks that is later than `after`, if there is one."""

    async def reschedule(self, task_id: str, wake_at: int) -> None:
        """Change the `wake_at` of one of this process's tasks, if it still has one."""

    async def count_suspended(self) -> dict[tuple[str, str], int]:
        """Count this process's tasks that have a `wake_at`, by `owner` and `wait_label`."""

    async def delete_expired(self, states: list[str], ended_before: int, tombstones_before: int, limit: int) -> bool:
        """Delete up to `limit` old tasks in `states`, and as many old tombstones. Return whether more may remain."""


class KeyValueStore(Protocol):
    """Small values, grouped in namespaces."""

    async def get(self, namespace: str, key: str) -> bytes | None:
        """Return the value of `key` in `namespace`, or None if it does not exist."""

    async def list_prefix(self, namespace: str, prefix: str = "") -> dict[str, bytes]:
        """Return the values whose keys begin with `prefix`, in key order."""

    async def put(self, namespace: str, key: str, value: bytes, task_id: str | None = None) -> None:
        """Set a value. With `task_id`, it is deleted with that task."""

    async def delete(self, namespace: str, key: str) -> None:
        """Delete `key` from `namespace`, if it exists."""

    async def compare_and_set(self, write: ConditionalWrite) -> bool:
        """Apply `write`, and return whether its condition held."""


class JobQueue(Protocol):
    """Durable background work. A job belongs to the process that last wrote or claimed it."""

    async def enqueue(self, job: Job) -> None:
        """Add a job, or replace the one with the same kind and key."""

    async def delete(self, kind: str, key: str) -> None:
        """Delete the job with this `kind` and `key`, if it exists."""

    async def claim_orphaned(self, kind: str) -> Sequence[Job]:
        """Take ownership of the jobs whose process is gone. Jobs of this process may be among those returned."""

    async def list_due(self, kind: str, now: int, limit: int) -> Sequence[Job]:
        """Return this process's jobs whose `due_at` has passed, earliest first."""


class BlobStore(Protocol):
    """Immutable values of a few megabytes. Keys are ASCII paths, and every prefix ends in a slash."""

    async def put(self, key: str, content: bytes) -> None:
        """Store `content` atomically. If `key` exists, it must already have this content."""

    async def get(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""

    async def list_keys(self, prefix: str) -> list[str]:
        """Return the keys that begin with `prefix`, in any order."""

    async def delete_prefix(self, prefix: str) -> None:
        """Delete the keys that begin with `prefix`."""


class PendingAuditBatch(NamedTuple):
    """The audit entries of one save."""

    id: int
    entries: list[bytes]


class AuditRow(NamedTuple):
    """One record of the audit log's hash chain."""

    sequence: int
    sort_time: int
    """The latest time of the records up to this one, so that a range of times is a range of records."""
    content_time: int
    record: bytes
    content: bytes | None


class AuditStore(Protocol):
    """The audit log. Saves add entries to an outbox, so that replicas do not wait for each other at the chain's end."""

    async def append_entries(self, entries: bytes) -> None:
        """Add lines that belong to no task to the outbox."""

    async def get_last_batch_id(self) -> int:
        """Return the highest id in the outbox, or 0 if it is empty."""

    async def list_pending(self, last_batch_id: int) -> list[PendingAuditBatch]:
        """Return the first page of the outbox, up to `last_batch_id`."""

    async def get_last_row(self) -> AuditRow | None:
        """Return the newest record, if there is one."""

    async def append_rows(self, rows: Sequence[AuditRow], batch_ids: Sequence[int]) -> None:
        """Atomically add `rows` and delete those batches, unless the first row does not follow the newest record."""

    async def find_range(self, since: int, until: int) -> range:
        """Return the sequence numbers of the records whose `sort_time` is at or after `since`, and before `until`."""

    async def list_rows(self, sequences: range) -> list[AuditRow]:
        """Return the first page of the records in `sequences`."""

    async def delete_expired(self, rows_before: int, content_before: int, limit: int) -> bool:
        """Delete up to `limit` old records, and the content of as many. Return whether more may remain."""


class Coordinator(Protocol):
    """Communication between the replicas that share a database."""

    async def serve_commands(
        self, handle_command: Callable[[str, bytes], Awaitable[bytes]], on_lease_lost: Callable[[str], None]
    ) -> None:
        """Answer other replicas' `send_command` calls until canceled.

        Args:
            handle_command: Takes a task id and a command, and returns the response.
            on_lease_lost: Is called with the reason when this process loses ownership of all its tasks and jobs.
        """

    async def send_command(self, task_id: str, command: bytes) -> bytes:
        """Deliver a command to the replica that owns an open task, and return its response."""

    def watch_task(self, task_id: str) -> AbstractContextManager[asyncio.Event]:
        """Provide an event that is set when any replica saves the task. A notification can be lost."""


class PermitStore(Protocol):
    """The concurrency permits that replicas share. A replica's claims end with its lease."""

    async def sync_claims(self, skill_name: str, capacity: int, claims: Sequence[PermitClaim]) -> Sequence[int]:
        """Replace this process's claims on a skill, and return the ids of those that have a permit.

        The claims of all replicas receive the `capacity` permits in the order in which they were first stored. Then
        those with `may_preempt` take the permits of those with `is_preemptible`.
        """

    def watch_grants(self, skill_name: str) -> AbstractContextManager[asyncio.Event]:
        """Provide an event that is set when a replica grants another's claim. A notification can be lost."""


@dataclass(frozen=True, slots=True)
class Storage:
    """The interfaces of one open backend."""

    tasks: TaskStore
    values: KeyValueStore
    jobs: JobQueue
    coordinator: Coordinator
    blobs: BlobStore = field(kw_only=True)
    audit: AuditStore = field(kw_only=True)
    check_health: Callable[[], None] = field(default=lambda: None, kw_only=True)
    """Raises `Unavailable` if the backend has found its data damaged."""
    permits: PermitStore | None = None
    """None if the backend has no replicas."""
