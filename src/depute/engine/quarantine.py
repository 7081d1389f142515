"""Blocks the open tasks of a restored store, which may have had effects that the store does not know."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

from depute.clock import to_microseconds
from depute.engine.execution.eviction import classify_open_task, encode_wait_label
from depute.engine.log.audit_entries import AuditEntry
from depute.engine.log.events import Lifecycle, StatusChanged, TaskRestored
from depute.engine.log.notices import enqueue_notices
from depute.engine.log.reducer import TaskProjection, apply_event, reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.schedules.state import skip_missed_ticks
from depute.errors import SetupError
from depute.protocol.delegation import Blocked, StatusMetadata
from depute.protocol.errors import InternalError
from depute.protocol.models import OPEN_STATES, Message, Part, Role, TaskState, TaskStatus, generate_id
from depute.storage.interfaces import Storage, TaskQuery
from depute.times import MAX_DELAY, format_time

logger = logging.getLogger("depute.tasks")

_PAGE_SIZE = 500


async def quarantine_store(storage: Storage, operator: str, backup_time: datetime | None) -> int:
    """Quarantine every open task, drop the missed ticks of schedules, and return the number of open tasks.

    No other process may use `storage` meanwhile.

    Args:
        operator: Who restored the store, for the audit log.
        backup_time: When the backup was made, if that is known.
    """
    now, tasks, quarantined_ids, position = datetime.now(UTC), storage.tasks, set[str](), None
    details = {"backup_time": format_time(backup_time)} if backup_time else {}
    await storage.audit.append_entries(AuditEntry(now, "restore", operator, details=details).encode())
    while any(await tasks.claim_orphaned()):
        pass
    # A save moves a task to the first page, unless its last status is in the future of this machine's clock.
    while heads := (await tasks.list_page(TaskQuery(states=[*OPEN_STATES], limit=_PAGE_SIZE, before=position)))[0]:
        listed = list(_decode_intact(TaskLog.from_head, heads))
        if not listed:
            if len(heads) == _PAGE_SIZE:  # the next page cannot be addressed
                raise SetupError(f"{_PAGE_SIZE} open tasks in a row cannot be decoded. Use another backup.")
            break
        last = listed[-1]
        position = to_microseconds(last.get_last_status().status.timestamp or last.header.created), last.header.id
        task_ids = [log.header.id for log in listed if log.header.id not in quarantined_ids]
        stored_tasks = filter(None, await asyncio.gather(*map(tasks.load, task_ids)))
        logs = list(_decode_intact(TaskLog.from_stored, stored_tasks))
        await asyncio.gather(*(_quarantine_task(storage, log, operator, backup_time, now) for log in logs))
        quarantined_ids.update(log.header.id for log in logs)
    await skip_missed_ticks(storage.values, now)
    return len(quarantined_ids)


def _decode_intact[T](decode: Callable[[T], TaskLog], items: Iterable[T]) -> Iterator[TaskLog]:
    """No server can run a task that cannot be decoded, so it must not prevent the restore of the others."""
    for item in items:
        try:
            yield decode(item)
        except InternalError as error:
            logger.warning("An open task is left as it is. %s", error)


async def _quarantine_task(
    storage: Storage, log: TaskLog, operator: str, backup_time: datetime | None, now: datetime
) -> None:
    """The new status has no wait and no approval. The task is stored as evicted, so that a start need not load it."""
    header, projection = log.header, reduce_events(log.events)
    metadata = projection.last_status.metadata or StatusMetadata()
    reason = projection.quarantine.reason if projection.quarantine else _build_reason(log, projection, backup_time)
    message = Message(
        message_id=generate_id(),
        role=Role.AGENT,
        parts=[Part(text=reason)],
        task_id=header.id,
        context_id=header.context_id,
    )
    status = StatusChanged(
        TaskStatus(state=TaskState.WORKING, message=message, timestamp=now),
        StatusMetadata(
            blocked=Blocked(task_id=header.id, reason=reason, is_restored=True), taint_labels=projection.taint_labels
        ),
    )
    had_approval = metadata.approval is not None and metadata.approval.granted
    for event in (TaskRestored(reason, operator, now, had_approval), status, Lifecycle.ATTEMPTS_RESET):
        log.events.append(event)
        apply_event(projection, event)
    wait_label = encode_wait_label(classify_open_task(header, projection))
    if enqueued := enqueue_notices(storage.jobs, log, projection):  # only the server knows whether it has `--notify`
        await enqueued
    await storage.tasks.save(log.build_record(status, to_microseconds(now + MAX_DELAY), wait_label))


def _build_reason(log: TaskLog, projection: TaskProjection, backup_time: datetime | None) -> str:
    metadata, task_id = projection.last_status.metadata, log.header.id
    if any(wait.kind == "approval" for wait in projection.waits.values()):
        state = "It was waiting for an approval, which may have been given and acted on since."
    elif metadata and metadata.approval:
        state = "Its approval no longer counts, and may have been acted on since."
    else:
        state = "It may have continued or ended since."
    source = f"a backup of {format_time(backup_time)}" if backup_time else "a backup"
    return (
        f"The task was restored from {source}. {state} Check whether the systems that "
        f"{log.header.skill or 'its skill'} changes already show its effects. If they do not, an approver runs "
        f"`depute retry {task_id}`, and otherwise `depute cancel {task_id}`."
    )
