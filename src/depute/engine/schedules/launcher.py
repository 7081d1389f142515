"""Starts the task of a tick or a trigger, under the schedule's identity and overlap policy."""

from datetime import datetime, timedelta
from enum import Enum, auto

from depute.auth.caller import SCHEDULE_PREFIX, Caller
from depute.engine.admission import AdmissionController
from depute.engine.messages import SCHEDULE_METADATA_KEY
from depute.engine.registry import TaskRegistry
from depute.engine.resources import AgentResources
from depute.engine.schedules.state import ScheduleState, ScheduleStateStore
from depute.protocol.delegation import DELEGATION_URI, CallOptions, derive_task_id
from depute.protocol.models import TERMINAL_STATES, Message, Part, Role
from depute.protocol.requests import SendMessageConfiguration
from depute.skills.schedule import Schedule

_CLAIM_TIMEOUT = timedelta(seconds=15)
"""A claimed task that has not been stored by then is assumed to be lost in a crash."""
_CONFIGURATION = SendMessageConfiguration(return_immediately=True)


class LaunchResult(Enum):
    """The result of `TaskLauncher.launch`."""

    STARTED = auto()
    """The task exists, possibly since an earlier attempt."""
    OVERLAPS = auto()
    """The previous task is open."""
    CONFLICTS = auto()
    """Another task is being started, or the state has changed since it was loaded."""


class TaskLauncher:
    """Admits the tasks of schedules. Repeating a launch with the same key starts nothing."""

    def __init__(
        self,
        resources: AgentResources,
        registry: TaskRegistry,
        admission: AdmissionController,
        states: ScheduleStateStore,
    ) -> None:
        self._resources = resources
        self._registry = registry
        self._admission = admission
        self._states = states

    def get_task_id(self, schedule: Schedule, key: str) -> str:
        """Return the id of the task that `launch` starts for the idempotency key `key`."""
        return derive_task_id(self._resources.name, SCHEDULE_PREFIX + schedule.full_name, key)

    async def launch(
        self, schedule: Schedule, state: ScheduleState, key: str, time: datetime, requester: Caller | None = None
    ) -> LaunchResult:
        """Start a task, unless the overlap policy forbids it. Raises the ProtocolError of a rejected admission.

        Args:
            state: The state on which the decision to start is based.
            time: The value of `runtime.scheduled_time`.
            requester: The approver who triggers the schedule, on whose behalf the task runs.
        """
        task_id, now = self.get_task_id(schedule, key), self._resources.clock.now()
        if await self._registry.lookup(task_id):
            return LaunchResult.STARTED
        if schedule.overlap != "allow" and state.last_task_id and state.last_task_id != task_id:
            previous = await self._registry.lookup_latest_retry(state.last_task_id)
            if previous and previous.log.stored_state not in TERMINAL_STATES:
                return LaunchResult.OVERLAPS
            if previous is None and state.claimed_at and now < state.claimed_at + _CLAIM_TIMEOUT:
                return LaunchResult.CONFLICTS

        def claim(current: ScheduleState) -> bool:
            if is_unchanged := (current.last_task_id, current.paused_by) == (state.last_task_id, state.paused_by):
                current.last_task_id, current.claimed_at = task_id, now
            return is_unchanged

        if not await self._states.update(schedule, claim):
            return LaunchResult.CONFLICTS
        await self._admission.admit(
            _build_caller(schedule, requester), _build_message(schedule, key, time), _CONFIGURATION
        )
        return LaunchResult.STARTED


def _build_caller(schedule: Schedule, requester: Caller | None) -> Caller:
    """The agent's own code defines the call, so the schedule has the scopes that its skill requires."""
    person, assertion = (
        (requester.person, requester.assertion) if requester else (SCHEDULE_PREFIX + schedule.full_name, None)
    )
    scopes = frozenset(schedule.skill.scopes)
    return Caller("schedule", schedule.full_name, scopes=scopes, person=person, assertion=assertion)


def _build_message(schedule: Schedule, key: str, time: datetime) -> Message:
    metadata = {
        "skillId": schedule.skill.name,
        DELEGATION_URI: CallOptions(key=key, context=schedule.context).to_dict(),
        SCHEDULE_METADATA_KEY: {"time": time.isoformat(), "timezone": schedule.timezone},
    }
    message = Message(message_id=key, role=Role.USER, parts=[Part(data=schedule.arguments)], metadata=metadata)
    return message.model_copy(deep=True)  # a skill may change its arguments
