"""An agent's task summaries: the change feed for the broker's index, and a search that needs no index."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from depute.auth.approvers import find_held_scopes
from depute.auth.caller import Caller
from depute.concurrency import yield_one_iteration
from depute.engine.log.codec import decode_events
from depute.engine.log.events import MessageReceived
from depute.engine.log.task_log import STORED_STATES, UNKNOWN_STATES, TaskLog
from depute.engine.log.views import build_task
from depute.engine.resources import AgentResources
from depute.load_meter import LoadMeter
from depute.protocol.base import compute_digest
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.errors import InternalError
from depute.protocol.models import INTERRUPTED_STATES, Task, TaskState, TaskStatus
from depute.protocol.task_search import AgentSearchRequest, Gap, TaskChanges, TaskChangesRequest, TaskPage, TaskSummary
from depute.search.criteria import build_criteria, build_visibility_clauses
from depute.search.pages import build_page, is_beyond_position
from depute.search.summaries import redact_summary, summarize_task
from depute.search.terms import DocumentPrefilter
from depute.storage.interfaces import ScanQuery, TaskRow

logger = logging.getLogger("depute.tasks")

_BATCH_SIZE = 200
_RECENT_TASK_COUNT = 50
_MAX_BATCH_SECONDS = 1.0
"""A batch of large tasks is cut short after this time."""
_COUNT_TIMEOUT_SECONDS = 3.0
_MAX_UNINTERRUPTED_SECONDS = 0.002
_STATES_BY_STORED_STATE = {stored: state for state, stored in UNKNOWN_STATES.items()}


class TaskCatalog:
    """Summarizes the stored tasks of one agent, on request. It does no work while a task runs."""

    def __init__(self, resources: AgentResources) -> None:
        self._resources = resources
        self._load_meter = LoadMeter()
        self._next_yield_at = 0.0

    @property
    def revision(self) -> int:
        """It changes whenever this process has changed or deleted a task."""
        return self._resources.storage.tasks.changes.revision

    async def read_changes(self, request: TaskChangesRequest) -> TaskChanges:
        """Return the next batch of the change feed. It covers all callers' tasks."""
        with self._load_meter.exclude():
            if request.recent_for is not None:
                return await self._read_recent_tasks(request.recent_for)
            # A cursor is void once another skill is sensitive, so that the index drops that skill's arguments.
            prefix = f"{compute_digest(self._list_sensitive_skills())[:8]}/"
            if request.cursor and not request.cursor.startswith(prefix):
                return TaskChanges(tasks=[])
            changes = self._resources.storage.tasks.changes
            if (batch := await changes.read_changes(request.cursor.removeprefix(prefix), _BATCH_SIZE)) is None:
                return TaskChanges(tasks=[])
            summaries, deadline = [], time.monotonic() + _MAX_BATCH_SECONDS
            cursor, has_more = batch.cursor, batch.has_more
            for row, row_cursor in batch.rows:
                summaries.append(redact_summary(await self._summarize_row(row)))
                if time.monotonic() > deadline:
                    cursor, has_more = row_cursor, True
                    break
            load = self._load_meter.load
            return TaskChanges(
                tasks=summaries, cursor=prefix + cursor, has_more=has_more, states=batch.states, load=load
            )

    async def search_tasks(self, caller: Caller, request: AgentSearchRequest) -> TaskPage:
        """Return one page of the matching tasks that `caller` may list, by scanning the store."""
        held_scopes = await find_held_scopes(caller, self._resources.storage.tasks.list_approver_scopes)
        name, criteria = self._resources.name, build_criteria(request, build_visibility_clauses(caller, held_scopes))
        if request.sensitive_only:
            criteria.clauses.append([("sensitive_at", name)])
        states = [*UNKNOWN_STATES.values()] if request.unknown_only else STORED_STATES
        states = [state for state in states if not request.states or _get_task_state(state) in request.states]
        if not states or request.task_ids == []:
            return build_page(request, [], 0)
        query = ScanQuery(
            states=states,
            limit=_BATCH_SIZE,
            task_ids=request.task_ids,
            owner=criteria.get_required_value("owner"),
            since=criteria.since,
            until=criteria.until,
            position=None if request.needs_total else request.position,
            is_ascending=request.is_ascending,
        )
        texts = (request.search, request.skill, request.key, request.caller, "blocked" * request.blocked_only)
        prefilter = DocumentPrefilter(" ".join(filter(None, texts)))
        matches: list[TaskSummary] = []
        total, gaps, deadline = 0, {}, time.monotonic() + _COUNT_TIMEOUT_SECONDS
        async with aclosing(self._iter_rows(query)) as rows:
            async for row in rows:
                if request.needs_total and time.monotonic() > deadline:
                    message = f"{name} stopped searching after {_COUNT_TIMEOUT_SECONDS:g} s. Narrow the time range."
                    gaps[name] = Gap(kind="incomplete", message=message)
                    break
                if row.first_batch is not None and not prefilter.may_match(row.head + row.first_batch):
                    continue
                if not criteria.matches(summary := await self._summarize_row(row)):
                    continue
                total += 1
                if len(matches) <= request.page_size and is_beyond_position(request, summary.position):
                    matches.append(redact_summary(summary) if request.is_redacted else summary)
                if len(matches) > request.page_size and not request.needs_total:
                    break
        return build_page(request, matches, total).model_copy(update={"gaps": gaps})

    async def _read_recent_tasks(self, owner: str) -> TaskChanges:
        rows: dict[str, TaskRow] = {}
        for states in (STORED_STATES, [*INTERRUPTED_STATES]):
            for query_owner in (owner, None):
                query = ScanQuery(states=states, limit=_RECENT_TASK_COUNT, owner=query_owner)
                rows |= {row.id: row for row in await self._resources.storage.tasks.changes.scan(query)}
        return TaskChanges(tasks=[redact_summary(await self._summarize_row(row)) for row in rows.values()])

    async def _iter_rows(self, query: ScanQuery) -> AsyncGenerator[TaskRow]:
        while True:
            rows = await self._resources.storage.tasks.changes.scan(query)
            for row in rows:
                yield row
            if len(rows) < query.limit:
                return
            query = replace(query, position=(rows[-1].updated, rows[-1].id))

    async def _summarize_row(self, row: TaskRow) -> TaskSummary:
        if time.monotonic() > self._next_yield_at:
            await yield_one_iteration()
            self._next_yield_at = time.monotonic() + _MAX_UNINTERRUPTED_SECONDS
        first_batch = row.first_batch or await self._resources.storage.tasks.changes.load_first_batch(row.id)
        try:
            log, events = TaskLog.from_head(row.head), decode_events(first_batch) if first_batch else []
        except InternalError as error:  # one damaged task must not hide the others
            logger.error("Task %s is listed without its details: %s", row.id, error)
            summary = summarize_task(_build_placeholder_task(row), None)
        else:
            request = next((event.message for event in events if type(event) is MessageReceived), None)
            summary = summarize_task(build_task(log, 0), request, is_sensitive=self._may_be_sensitive(log.header.skill))
        summary.stored_state = row.state
        return summary

    def _list_sensitive_skills(self) -> list[str]:
        return sorted(name for name, skill in self._resources.skills.items() if "sensitive" in skill.taint_labels)

    def _may_be_sensitive(self, skill_name: str | None) -> bool:
        """A request that has no skill yet may be for any of them, and a removed skill may have been sensitive."""
        if skill_name is None:
            return bool(self._list_sensitive_skills())
        skill = self._resources.get_skill(skill_name)
        return skill is None or "sensitive" in skill.taint_labels


def _get_task_state(stored_state: str) -> TaskState:
    return _STATES_BY_STORED_STATE.get(stored_state) or TaskState(stored_state)


def _build_placeholder_task(row: TaskRow) -> Task:
    timestamp = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=row.updated)
    info = {"caller": row.owner, "outcomeUnknown": row.state in _STATES_BY_STORED_STATE or None}
    status = TaskStatus(state=_get_task_state(row.state), timestamp=timestamp)
    return Task(id=row.id, status=status, metadata={DELEGATION_URI: info})
