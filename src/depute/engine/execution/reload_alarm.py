"""The one alarm that all evicted tasks of an agent share."""

import asyncio

from depute.clock import Alarm, Clock, from_microseconds


class ReloadAlarm:
    """Sets the event `fired` at the earliest `wake_at` that was scheduled since it last fired."""

    def __init__(self, clock: Clock) -> None:
        self.fired = asyncio.Event()
        self._clock = clock
        self._alarm: Alarm | None = None

    def schedule(self, wake_at: int) -> None:
        """Fire no later than `wake_at`, in microseconds since the Unix epoch."""
        time = from_microseconds(wake_at)
        if not (self._alarm and self._alarm.callback and self._alarm.time <= time):
            self.cancel()
            self._alarm = self._clock.call_at(time, self.fired.set)

    def cancel(self) -> None:
        """Cancel the pending alarm, if there is one."""
        if self._alarm:
            self._alarm.cancel()
