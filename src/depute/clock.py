"""Wall-clock time and the alarms that follow it, behind a class that tests can replace."""

import asyncio
import heapq
import itertools
from collections.abc import Callable
from contextvars import Context
from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_MIN_CHECK_SECONDS, _MAX_CHECK_SECONDS = 0.001, 0.5
"""The event loop's clock ignores a suspended machine and a change of the system time, so no single delay is long."""


class Alarm:
    """A callback that `Clock.call_at` has scheduled for `time`."""

    __slots__ = ("_clock", "callback", "time")

    def __init__(self, clock: Clock, time: datetime, callback: Callable[[], object]) -> None:
        self._clock, self.time = clock, time
        self.callback: Callable[[], object] | None = callback
        """None once the alarm has fired or was canceled."""

    def cancel(self) -> None:
        """Drop the callback, unless the alarm has fired."""
        if self.callback:
            self.callback = None
            self._clock._count_canceled_alarm()


class Clock:
    """The system clock. All its alarms share one timer of the event loop.

    A test clock overrides `now`, and calls `fire_due_alarms` after each jump.
    """

    def __init__(self) -> None:
        self._alarms: list[tuple[datetime, int, Alarm]] = []
        self._sequence_numbers = itertools.count()
        self._canceled_count = 0
        self._timer: asyncio.TimerHandle | None = None

    def now(self) -> datetime:
        """Return the current time in UTC."""
        return datetime.now(UTC)

    def call_at(self, time: datetime, callback: Callable[[], object]) -> Alarm:
        """Call `callback` in a later loop iteration, once `now()` has reached `time`. Alarms fire in time order."""
        alarm = Alarm(self, time, callback)
        heapq.heappush(self._alarms, (time, next(self._sequence_numbers), alarm))
        if self._alarms[0][2] is alarm:
            self._schedule_check()
        return alarm

    async def sleep_until(self, time: datetime) -> None:
        """Return once `now()` has reached `time`."""
        alarm = self.call_at(time, (is_due := asyncio.Event()).set)
        try:
            await is_due.wait()
        finally:
            alarm.cancel()

    def get_next_alarm_time(self) -> datetime | None:
        """Return the time of the earliest pending alarm, or None if there is none."""
        while self._alarms and self._alarms[0][2].callback is None:
            heapq.heappop(self._alarms)
            self._canceled_count -= 1
        return self._alarms[0][0] if self._alarms else None

    def fire_due_alarms(self) -> None:
        """Run the callback of every alarm whose time has been reached."""
        now = self.now()
        try:
            while (time := self.get_next_alarm_time()) and time <= now:
                alarm = heapq.heappop(self._alarms)[2]
                callback, alarm.callback = alarm.callback, None
                if callback:
                    callback()
        finally:
            self._schedule_check()

    def _schedule_check(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if time := self.get_next_alarm_time():
            delay = min(max((time - self.now()).total_seconds(), _MIN_CHECK_SECONDS), _MAX_CHECK_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self.fire_due_alarms, context=Context())

    def _count_canceled_alarm(self) -> None:
        self._canceled_count += 1
        if 2 * self._canceled_count > len(self._alarms):
            self._alarms = [item for item in self._alarms if item[2].callback]
            self._canceled_count = 0
            heapq.heapify(self._alarms)


def to_microseconds(time: datetime) -> int:
    """Convert an aware datetime to microseconds since the Unix epoch, the unit of stored times."""
    return (time - _EPOCH) // _MICROSECOND


def from_microseconds(microseconds: int) -> datetime:
    """Convert a stored time to a datetime in UTC."""
    return _EPOCH + microseconds * _MICROSECOND
