"""Counts the items of a task's `runtime.map` calls, and publishes the counts at a bounded rate."""

import asyncio

from depute.engine.execution.state import ExecutionState
from depute.protocol.delegation import Progress

_MIN_INTERVAL_SECONDS = 0.5


class ProgressCounter:
    """Sums over all the maps of one run of the skill's function."""

    __slots__ = ("_done_count", "_execution", "_failed_count", "_is_throttled", "_total_count")

    def __init__(self, execution: ExecutionState) -> None:
        self._execution = execution
        self._done_count = self._failed_count = self._total_count = 0
        self._is_throttled = False

    def add_counts(self, total: int, done: int, failed: int) -> None:
        """Add to the counts. Every later status carries them."""
        self._total_count += total
        self._done_count += done
        self._failed_count += failed
        status = self._execution.status
        shown = status.progress or Progress(done=0, total=0)
        if self._done_count >= shown.done and self._total_count >= max(shown.total, 1):  # a replay counts from 0
            status.progress = Progress(done=self._done_count, total=self._total_count, failed=self._failed_count)
            if not self._is_throttled:
                self._publish_counts()

    def _publish_counts(self) -> None:
        execution = self._execution
        metadata = execution.projection.last_status.metadata
        is_published = metadata is not None and metadata.progress == execution.status.progress
        self._is_throttled = not (is_published or execution.is_stopping)
        if self._is_throttled:
            execution.status.publish_progress([])
            execution.handle_activity_change()  # a new event withdraws a pending eviction
            if execution.projection.last_status.metadata is metadata:  # it waits, and its next status has the counts
                self._is_throttled = False
            else:
                asyncio.get_running_loop().call_later(_MIN_INTERVAL_SECONDS, self._publish_counts)
