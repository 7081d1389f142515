"""Stops the test's agents at the commit of a chosen journal entry."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from depute.engine.log.codec import decode_events
from depute.engine.log.events import JournalEntry
from depute.storage.interfaces import ConditionalWrite, TaskRecord, TaskStore


@dataclass(eq=False)
class CrashPoint:
    """The first commit of a result of the runtime call `name`."""

    name: str
    """A step's function, a delegation's `agent.skill`, a signal or a question."""
    is_committed: bool
    """Whether the result is stored before the crash."""

    def matches_entry(self, entry: JournalEntry) -> bool:
        """Whether `entry` is a result of the call. A function's name may omit its enclosing class or function."""
        return entry.is_settled and f".{entry.step.name}".endswith(f".{self.name}")


class CrashingTaskStore:
    """Wraps `store`. It removes each of `points` that a save reaches, and calls `crash` there."""

    def __init__(self, store: TaskStore, points: list[CrashPoint], crash: Callable[[], None]) -> None:
        self._store, self._points, self._crash = store, points, crash

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def save(self, record: TaskRecord) -> asyncio.Future[None]:
        """See `TaskStore.save`."""
        return self._commit_record(record, lambda: self._store.save(record))

    async def save_with_write(self, record: TaskRecord, write: ConditionalWrite) -> bool:
        """See `TaskStore.save_with_write`."""
        return await self._commit_record(
            record, lambda: asyncio.create_task(self._store.save_with_write(record, write))
        )

    def _commit_record[T](self, record: TaskRecord, commit: Callable[[], asyncio.Future[T]]) -> asyncio.Future[T]:
        if (point := self._find_point(record)) is None:
            return commit()
        self._points.remove(point)
        if point.is_committed:
            (saved := commit()).add_done_callback(lambda _: self._crash())
            return saved
        self._crash()
        saved = asyncio.get_running_loop().create_future()
        saved.cancel()
        return saved

    def _find_point(self, record: TaskRecord) -> CrashPoint | None:
        events = decode_events(record.entries) if self._points else ()
        entries = [event for event in events if isinstance(event, JournalEntry)]
        points = sorted(self._points, key=lambda point: point.is_committed)
        return next((point for point in points if any(map(point.matches_entry, entries))), None)
