"""A wall clock that a test moves forward."""

from datetime import datetime, timedelta

from depute.clock import Clock


class OffsetClock(Clock):
    """The system clock plus `offset`."""

    def __init__(self, offset: timedelta) -> None:
        super().__init__()
        self.offset = offset

    def now(self) -> datetime:
        return super().now() + self.offset

    def advance_to(self, time: datetime) -> None:
        """Jump to `time`, unless it has passed, and fire the alarms that are then due."""
        self.offset += max(time - self.now(), timedelta())
        self.fire_due_alarms()
