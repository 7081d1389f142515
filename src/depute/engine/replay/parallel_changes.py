"""Finds the running steps whose changes to shared data are about to enter another step's journal entry.

If such a step is interrupted, a replay restores its change and would then run it again.
"""

import types
from collections.abc import Awaitable, Generator, Iterable
from typing import Any

from depute.engine.log.events import JournalEntry
from depute.engine.replay.captured_values import CapturedValues
from depute.engine.replay.snapshots import Snapshot

_MAX_WATCHED_MEMBERS = 1024
"""Larger data is too slow to compare at every await, so its step counts as having changed it."""


class ParallelChangeTracker:
    """Tracks the steps of one task. `entries` is the journal of its earlier runs."""

    def __init__(self, entries: Iterable[JournalEntry]) -> None:
        self.unrepeatable_keys = {key for entry in entries for key in entry.includes_steps or ()}
        """The journal keys of the steps that must not run again."""
        self._writers: dict[str, CapturedValues] = {}
        """The running steps that may have changed their captured values, by journal key."""

    def add_writer(self, key: str, captured: CapturedValues) -> None:
        """Record that the running step `key` may have changed `captured`."""
        self._writers[key] = captured

    def remove_writer(self, key: str) -> None:
        """Forget the step `key`, which is no longer running."""
        self._writers.pop(key, None)

    def take_included_steps(self, key: str, captured: CapturedValues) -> list[str] | None:
        """Return the other running steps that may have made some of the changes collected for the step `key`."""
        included = [
            other_key
            for other_key, other in self._writers.items()
            if not f"{key}/".startswith(f"{other_key}/") and not other.container_ids.isdisjoint(captured.changed_ids)
        ]
        for other_key in included:  # one entry that names it suffices
            del self._writers[other_key]
        return included or None

    async def watch_awaitable(self, key: str, captured: CapturedValues, awaitable: Awaitable[Any]) -> Any:
        """Await the body of the step `key`, and make it a writer once it has changed `captured` between two awaits."""
        if captured.count_members() > _MAX_WATCHED_MEMBERS:
            self.add_writer(key, captured)
            return await awaitable
        return await self._drive_iterator(key, captured, awaitable.__await__())

    @types.coroutine
    def _drive_iterator(
        self, key: str, captured: CapturedValues, iterator: Generator[Any, Any, Any]
    ) -> Generator[Any, Any, Any]:
        resume: Any = iterator.send
        argument: Any = None
        while True:
            before = captured.take_snapshots()
            try:
                future = resume(argument)
            except StopIteration as stop:
                return stop.value
            finally:
                if any(map(Snapshot.differs_from, before, captured.take_snapshots(), strict=True)):
                    self.add_writer(key, captured)
            try:
                resume, argument = iterator.send, (yield future)
            except BaseException as error:
                resume, argument = iterator.throw, error
