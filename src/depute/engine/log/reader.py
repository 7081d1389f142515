"""Reads logs from the store: the tail of a task that another replica runs, and pages of tasks."""

import asyncio
from contextlib import suppress

from depute.auth.approvers import find_held_scopes
from depute.auth.caller import Caller
from depute.byte_budget import get_current_reads
from depute.clock import to_microseconds
from depute.engine.log.task_log import STORED_STATES, UNKNOWN_STATES, TaskLog
from depute.engine.log.views import build_task
from depute.protocol.errors import InvalidParams, TaskNotFound
from depute.protocol.requests import ListTasksRequest, ListTasksResponse, get_page_token
from depute.storage.interfaces import Storage, TaskQuery, TaskStore

_POLL_SECONDS = 2.0  # a notification is lost if its connection is
_DEFAULT_PAGE_SIZE = 50
_MAX_PAGE_BYTES = 32 * 1024 * 1024
"""A page with artifacts or history ends early at this stored size. It always has its first task."""


async def read_new_events(store: TaskStore, log: TaskLog) -> bool:
    """Extend `log` with the events that another replica has stored, and return whether there were any."""
    previous_count = log.stored_count
    if (tail := await store.load_tail(log.header.id, previous_count)) is None:
        raise TaskNotFound(f"There is no task {log.header.id}.")
    log.extend(*tail)
    return log.stored_count > previous_count


async def wait_for_new_events(storage: Storage, log: TaskLog) -> None:
    """Wait until the store has events beyond those in `log`, and append them to it."""
    with storage.coordinator.watch_task(log.header.id) as saved:
        while not await read_new_events(storage.tasks, log):
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await saved.wait()
            saved.clear()


async def load_logs(store: TaskStore, task_ids: list[str]) -> list[TaskLog]:
    """Load the tasks that still exist among `task_ids`."""
    return [TaskLog.from_stored(stored) for stored in await asyncio.gather(*map(store.load, task_ids)) if stored]


async def list_tasks(
    store: TaskStore, caller: Caller, request: ListTasksRequest, *, only_unknown: bool = False
) -> ListTasksResponse:
    """Return one page of the tasks that `caller` may see. `only_unknown` selects unknown outcomes."""
    page_size, since = request.page_size or _DEFAULT_PAGE_SIZE, request.status_timestamp_after
    states = STORED_STATES
    if only_unknown:
        states = [*UNKNOWN_STATES.values()]
    elif request.status and request.status in STORED_STATES:
        states = [state for state in (request.status.value, UNKNOWN_STATES.get(request.status)) if state]
    heads, total = await store.list_page(
        TaskQuery(
            states=states,
            limit=page_size + 1,
            owner=None if caller.approver else caller.id,
            approver_scopes=await find_held_scopes(caller, store.list_approver_scopes),
            context_id=request.context_id or None,
            since=to_microseconds(since) if since else None,
            before=_parse_page_token(request.page_token) if request.page_token else None,
        )
    )
    logs = [TaskLog.from_head(head) for head in heads[:page_size]]
    if needs_events := request.include_artifacts or request.history_length:
        logs = await _reserve_page(store, logs)
    token = get_page_token(build_task(logs[-1])) if len(heads) > len(logs) else ""
    if needs_events:
        logs = await load_logs(store, [log.header.id for log in logs])
    include_artifacts = bool(request.include_artifacts)
    tasks = [build_task(log, request.history_length or 0, include_artifacts=include_artifacts) for log in logs]
    return ListTasksResponse(tasks=tasks, next_page_token=token, page_size=page_size, total_size=total)


async def _reserve_page(store: TaskStore, logs: list[TaskLog]) -> list[TaskLog]:
    """Return the first of `logs` that fit in a page, and charge the current request for loading them."""
    sizes = await asyncio.gather(*(store.measure_size(log.header.id) for log in logs))
    page_bytes, reads = 0, get_current_reads()
    for index, (log, byte_count) in enumerate(zip(logs, sizes, strict=True)):
        page_bytes += byte_count or 0
        if index and page_bytes > _MAX_PAGE_BYTES:
            return logs[:index]
        if reads:
            reads.charge_task(log.header.id, byte_count or 0)
    return logs


def _parse_page_token(token: str) -> tuple[int, str]:
    updated, _, task_id = token.partition("~")
    if not (updated.isascii() and updated.isdecimal() and len(updated) <= 18 and task_id):
        raise InvalidParams.from_violations(
            "Bad parameters", {"pageToken": "It is not the nextPageToken of an earlier page"}
        )
    return int(updated), task_id
