"""Copies one agent's change feed into the index, and repairs the copy where it differs from the agent's store."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from depute.broker_api import NotFound
from depute.errors import DeputeError
from depute.protocol.delegation import get_agent_name
from depute.protocol.errors import InvalidAgentResponse
from depute.protocol.models import TERMINAL_STATES
from depute.protocol.task_search import TaskChanges, TaskChangesRequest
from depute_broker.task_index.store import MAX_DELETED_ROWS, IndexStore

logger = logging.getLogger("depute_broker.task_index")

_PURGE_CURSOR = "purge"
"""Stored in place of a cursor while the agent's rows are being deleted."""
_END_OF_TIME = 2**63 - 1

type ChangeReader = Callable[[TaskChangesRequest], Awaitable[TaskChanges]]


class FeedFollower:
    """The progress of the agent `name` in `store`, as this broker knows it. Times are from the monotonic clock."""

    def __init__(self, name: str, store: IndexStore, read_changes: ChangeReader) -> None:
        self.name = name
        self.cursor = ""
        """The stored cursor after the last pull."""
        self.attempted_at = self.synced_at = -math.inf
        """When the last pull began, and the last one after which the index had all of the agent's changes."""
        self.error: str | None = None
        """Why the last pull failed."""
        self.has_feed = True
        """False for an agent of release 0.1.0."""
        self.backlog = 0
        """An estimate of the number of tasks that are not indexed yet."""
        self.agent_load = 0.0
        self._store, self._read_changes = store, read_changes
        self._lock = asyncio.Lock()
        self._verified: tuple[str, object] | None = None
        self._last_difference: dict[str, int] = {}
        self._rebuilt_for: dict[str, int] = {}

    async def pull_changes(self, requested_at: float) -> None:
        """Apply the next batch, unless the index has the changes up to `requested_at`. A failure sets `error`."""
        async with self._lock:
            if self.synced_at >= requested_at or (self.error and self.attempted_at >= requested_at):
                return
            started_at = time.monotonic()
            try:
                is_current = await self._apply_next_batch()
                self.has_feed, self.error = True, None
            except NotFound:
                is_current, self.has_feed, self.error = True, False, None
            except DeputeError as error:
                is_current, self.error = False, str(error)
            except Exception as error:  # one agent must not stop the others
                logger.exception("The tasks of %s cannot be indexed", self.name)
                is_current, self.error = False, f"The broker failed with {type(error).__name__}. See its log."
            self.attempted_at = started_at
            if is_current:
                self.synced_at = started_at

    async def pull_recent_tasks(self, owner: str) -> None:
        """Index the newest tasks of `owner` and of all callers, ahead of the backlog. Raises DeputeError."""
        async with self._lock:
            if (cursor := await self._store.get_cursor(self.name)) not in ("", _PURGE_CURSOR):
                changes = await self._read_valid_changes(TaskChangesRequest(recent_for=owner))
                await self._store.save_batch(self.name, cursor, cursor, changes.tasks)

    async def purge_rows(self) -> None:
        """Delete all rows of an agent that has left the directory."""
        async with self._lock:
            await self._move_cursor(await self._store.get_cursor(self.name), _PURGE_CURSOR)
            while await self._store.get_cursor(self.name) == _PURGE_CURSOR:
                await self._purge_batch()

    async def _apply_next_batch(self) -> bool:
        """Return whether the index now equals the agent's store."""
        cursor = self.cursor = await self._store.get_cursor(self.name)
        if cursor == _PURGE_CURSOR:
            await self._purge_batch()
            return False
        changes = await self._read_valid_changes(TaskChangesRequest(cursor=cursor))
        self.agent_load = changes.load
        if changes.cursor is None:
            await self._move_cursor(cursor, _PURGE_CURSOR)
            return False
        if changes.tasks or changes.has_more:
            if not await self._store.save_batch(self.name, cursor, changes.cursor, changes.tasks):
                return False  # another replica has applied a batch meanwhile
            self.cursor = changes.cursor
        if self._verified == (self.cursor, changes.states):
            return True
        is_complete = await self._delete_expired_rows(changes)
        counts = await self._store.count_states(self.name)
        expected = {state: task_count for state, (task_count, _) in changes.states.items()}
        self.backlog = sum(expected.values()) - sum(counts.values())
        if changes.has_more or not is_complete:
            return False
        return await self._verify_counts(counts, expected, changes)

    async def _read_valid_changes(self, request: TaskChangesRequest) -> TaskChanges:
        changes = await self._read_changes(request)
        if any(get_agent_name(summary.task.id) != self.name for summary in changes.tasks):
            raise InvalidAgentResponse(f"The change feed of {self.name} has a task of another agent.")
        return changes

    async def _delete_expired_rows(self, changes: TaskChanges) -> bool:
        """Delete the rows that are older than the agent's oldest task in their state. Return False if some remain."""
        is_complete = True
        for state in await self._store.count_states(self.name):
            # With a backlog, an open task may have moved to another state.
            if state in TERMINAL_STATES or not changes.has_more:
                _, oldest = changes.states.get(state, (0, _END_OF_TIME))
                is_complete &= await self._store.delete_older(self.name, self.cursor, state, oldest) < MAX_DELETED_ROWS
        return is_complete

    async def _verify_counts(self, counts: dict[str, int], expected: dict[str, int], changes: TaskChanges) -> bool:
        """Rebuild the agent's rows if they differ from its store, as after a restore. Return False to pull again."""
        deltas = {state: expected.get(state, 0) - counts.get(state, 0) for state in {*counts, *expected}}
        difference = {state: delta for state, delta in deltas.items() if delta}
        previous, self._last_difference = self._last_difference, difference
        if not difference or difference == self._rebuilt_for:  # a second rebuild would have the same result
            self._verified, self._rebuilt_for = (self.cursor, changes.states), difference
            return True
        # The agent may be between two batches of a deletion, so the difference must be seen twice.
        if difference == previous and await self._move_cursor(self.cursor, _PURGE_CURSOR):
            logger.warning("The task index differs from the store of %s, and is rebuilt from it.", self.name)
            self._rebuilt_for = difference
        return False

    async def _purge_batch(self) -> None:
        states = await self._store.count_states(self.name)
        for state in states:
            await self._store.delete_older(self.name, _PURGE_CURSOR, state, _END_OF_TIME)
        if not states:
            await self._move_cursor(_PURGE_CURSOR, "")

    async def _move_cursor(self, old_cursor: str, new_cursor: str) -> bool:
        return await self._store.save_batch(self.name, old_cursor, new_cursor, [])
