"""The stored state of schedules, which replicas change by compare-and-set."""

from collections.abc import Callable, Mapping
from datetime import datetime

from pydantic import AwareDatetime

from depute.clock import Clock
from depute.protocol.base import Model
from depute.skills.schedule import Schedule
from depute.storage.interfaces import ConditionalWrite, KeyValueStore

_NAMESPACE = "schedules"


class ScheduleState(Model):
    """What is stored about one schedule."""

    timing: str | None
    """The cron expression and the time zone to which `cursor` applies. None if the schedule has been removed."""
    cursor: AwareDatetime
    """Every tick up to this time has been started or dropped."""
    paused_by: str | None = None
    last_task_id: str | None = None
    """It is stored before the task is, so that no crash hides an open task from the overlap check."""
    claimed_at: AwareDatetime | None = None
    """Set while the task `last_task_id` is being admitted."""
    skipped_count: int = 0
    last_error: str | None = None

    def advance_cursor(self, time: datetime) -> None:
        """Move `cursor` to `time`, unless it is later already."""
        self.cursor = max(self.cursor, time)


def _get_timing(schedule: Schedule) -> str:
    return " ".join([*schedule.cron.upper().split(), schedule.timezone])


class ScheduleStateStore:
    """Reads and writes the `ScheduleState` of each schedule, by the schedule's name."""

    def __init__(self, values: KeyValueStore, clock: Clock) -> None:
        self._values = values
        self._clock = clock

    async def load(self, schedule: Schedule) -> ScheduleState:
        """Return the state of `schedule`."""
        return self._decode_state(schedule, await self._values.get(_NAMESPACE, schedule.name))

    async def update[T](self, schedule: Schedule, change: Callable[[ScheduleState], T]) -> T:
        """Apply `change` to the state in place, atomically, and return its result. It may be called again."""
        while True:
            stored = await self._values.get(_NAMESPACE, schedule.name)
            result = change(state := self._decode_state(schedule, stored))
            if await self._replace_state(schedule.name, stored, state):
                return result

    async def reconcile(self, schedules: Mapping[str, Schedule]) -> bool:
        """Make the stored timings those of `schedules`, and return whether any has changed.

        A new or changed timing applies from now. A removed schedule keeps its state, so a pause outlasts a rollback.
        """
        has_changed, stored = False, await self._values.list_prefix(_NAMESPACE)
        for name in sorted({*stored, *schedules}):
            data = stored.get(name)
            timing = _get_timing(schedules[name]) if name in schedules else None
            while (state := self._decode_or_create(data)).timing != timing:
                state.timing, has_changed = timing, True
                state.advance_cursor(self._clock.now())
                if await self._replace_state(name, data, state):
                    break
                data = await self._values.get(_NAMESPACE, name)
        return has_changed

    def _decode_or_create(self, data: bytes | None) -> ScheduleState:
        return ScheduleState.model_validate_json(data) if data else ScheduleState(timing=None, cursor=self._clock.now())

    def _decode_state(self, schedule: Schedule, data: bytes | None) -> ScheduleState:
        state = self._decode_or_create(data)
        if state.timing != _get_timing(schedule):  # during a deploy, a replica with other code has reconciled it
            state.advance_cursor(self._clock.now())
        return state

    async def _replace_state(self, name: str, expected: bytes | None, state: ScheduleState) -> bool:
        value = state.to_json()
        write = ConditionalWrite(_NAMESPACE, name, expected, value)
        return value == expected or await self._values.compare_and_set(write)


async def skip_missed_ticks(values: KeyValueStore, now: datetime) -> None:
    """Drop every schedule's ticks up to `now`, since a restored store does not know which of them have run."""
    for name, data in (await values.list_prefix(_NAMESPACE)).items():
        (state := ScheduleState.model_validate_json(data)).advance_cursor(now)
        await values.put(_NAMESPACE, name, state.to_json())
