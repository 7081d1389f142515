"""A subscriber's position in a task's log."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from depute.engine.log.views import iter_updates
from depute.engine.registry import TaskReference, TaskRegistry
from depute.protocol.models import Event, TaskState

KEEP_ALIVE_SECONDS = 15.0
_MAX_BATCH_SIZE = 512


class TaskStream:
    """Each subscriber reads the same log at its own rate, so a slow one blocks no other and needs no queue.

    Args:
        first_event: Is sent before the updates.
        index: Of the first log event to send.
        final_states: The stream ends when it has caught up with a task in one of these.
    """

    def __init__(
        self,
        registry: TaskRegistry,
        task: TaskReference,
        first_event: Event | None,
        index: int,
        final_states: Collection[TaskState],
    ) -> None:
        self.is_done = False
        self.index = index
        self._registry = registry
        self._task = task
        self._unsent_events = [first_event] if first_event else []
        self._final_states = final_states

    async def read_events(self) -> list[Event]:
        """Return the next events, or none if there was no update for `KEEP_ALIVE_SECONDS`."""
        events, self._unsent_events, log = self._unsent_events, [], self._task.log
        if not events and self.index >= log.stored_count and log.stored_state not in self._final_states:
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._registry.wait_for_change(self._task)
            log = self._task.log
        end = max(self.index, min(log.stored_count, self.index + _MAX_BATCH_SIZE))
        events.extend(iter_updates(log, self.index, end))
        self.index = end
        self.is_done = end >= log.stored_count and log.stored_state in self._final_states
        return events
