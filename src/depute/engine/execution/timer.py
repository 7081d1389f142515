"""A task's working time, which does not advance while the task sleeps or waits for a person."""

import asyncio
from collections.abc import Callable


class ExecutionTimer:
    """A pausable timer that invokes a callback when the execution time reaches its limit."""

    __slots__ = ("_accumulated", "_handle", "_limit", "_limit_source", "_loop", "_on_expired", "_running_since")

    def __init__(self, elapsed_seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._accumulated = elapsed_seconds
        self._running_since: float | None = self._loop.time()
        self._on_expired: Callable[[str], None] | None = None
        self._limit = float("inf")
        self._limit_source = "", 0.0
        self._handle: asyncio.TimerHandle | None = None

    @property
    def elapsed_seconds(self) -> float:
        """The time for which the timer has run, excluding pauses."""
        return self._accumulated + (0.0 if self._running_since is None else self._loop.time() - self._running_since)

    @property
    def remaining_seconds(self) -> float:
        """The limit minus `elapsed_seconds`."""
        return self._limit - self.elapsed_seconds

    def add_limit(self, name: str, seconds: float, *, start: float = 0.0) -> None:
        """Expire `seconds` after the working time `start`, unless an earlier limit exists."""
        if start + seconds < self._limit:
            self.set_limit(name, seconds, start=start)

    def set_limit(self, name: str, seconds: float, *, start: float = 0.0) -> None:
        """Expire `seconds` after the working time `start`, and discard any other limit."""
        self._limit, self._limit_source = start + seconds, (name, seconds)
        self._schedule_expiry()

    def set_callback(self, on_expired: Callable[[str], None] | None) -> None:
        """`on_expired` receives a description of the limit."""
        self._on_expired = on_expired
        self._schedule_expiry()

    def set_paused(self, is_paused: bool) -> None:
        """Pause or resume the timer. Setting the current state has no effect."""
        if is_paused != (self._running_since is None):
            self._accumulated = self.elapsed_seconds
            self._running_since = None if is_paused else self._loop.time()
            self._schedule_expiry()

    def _schedule_expiry(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None
        if self._on_expired and self._running_since is not None:
            self._handle = self._loop.call_later(self.remaining_seconds, self._report_expiry)

    def _report_expiry(self) -> None:
        name, seconds = self._limit_source
        if self._on_expired:
            self._on_expired(f"{name} of {round(seconds, 2):g} s")
