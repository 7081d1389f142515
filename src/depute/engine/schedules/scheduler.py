"""`Scheduler`: fires the ticks of an agent's schedules, and serves the approvers' operations on them.

One job in the queue is due at the agent's next tick. The replica that owns the job fires every schedule as its own code
defines it. A replica takes the job when it starts, so new code applies at once, and the old code again if that stops.
"""

import asyncio
import logging
from datetime import datetime

from depute.auth.caller import Caller
from depute.clock import to_microseconds
from depute.concurrency import run_periodically
from depute.engine.admission import AdmissionController
from depute.engine.invocation import check_access
from depute.engine.registry import TaskRegistry
from depute.engine.resources import AdmissionMode, AgentResources
from depute.engine.schedules.launcher import LaunchResult, TaskLauncher
from depute.engine.schedules.state import ScheduleState, ScheduleStateStore
from depute.errors import DeputeError, suggest_names
from depute.protocol.delegation import CallOptions
from depute.protocol.errors import Forbidden, InvalidParams, Unavailable, UnsupportedOperation
from depute.protocol.models import generate_id
from depute.protocol.schedules import ScheduleAction, ScheduleInfo, ScheduleList
from depute.skills.schedule import NEVER, Schedule
from depute.storage.interfaces import Job

logger = logging.getLogger("depute.tasks")

_JOB_KIND = "schedules"
_FIRST_POLL_SECONDS = 1.0
"""Lets the agents that start together register, before a missed tick delegates to one."""
_MAX_TICKS_PER_POLL = 100


class Scheduler:
    """Runs the schedules in `resources`."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry, admission: AdmissionController) -> None:
        self._resources = resources
        self._schedules = resources.schedules
        self._jobs = resources.storage.jobs
        self._states = ScheduleStateStore(resources.storage.values, resources.clock)
        self._launcher = TaskLauncher(resources, registry, admission, self._states)
        self._claimed_job: Job | None = None
        """A job from a replica whose code may differ, so that it is processed even if it is not due."""

    async def register(self) -> None:
        """Store the changes to the schedules since the last start, and take the job from any other replica."""
        if await self._states.reconcile(self._schedules) or self._schedules:
            await self._jobs.enqueue(Job(_JOB_KIND, "", b""))

    async def run(self) -> None:
        """Poll the job until canceled, just after each whole second, since ticks are whole seconds."""
        clock = self._resources.clock
        await run_periodically(self.poll_job, lambda: 1.001 - clock.now().microsecond / 1e6, _FIRST_POLL_SECONDS)

    # Operations

    async def list_schedules(self, caller: Caller) -> ScheduleList:
        """Return the schedules. Raises Forbidden unless there are none or `caller` is an approver."""
        if self._schedules:
            _require_approver(caller)
        return ScheduleList(schedules=await asyncio.gather(*map(self._describe_schedule, self._schedules.values())))

    async def apply_action(self, caller: Caller, name: str, action: ScheduleAction) -> ScheduleInfo:
        """Pause, resume or trigger the schedule `name`, and return it. After a trigger, its last task is the new one.

        Raises:
            Forbidden: `caller` is not an approver, or triggers a skill without its scopes.
            InvalidParams: There is no such schedule.
            UnsupportedOperation: A trigger would overlap the previous task.
        """
        _require_approver(caller)
        if (schedule := self._schedules.get(name)) is None:
            hint = suggest_names(name, self._schedules)
            raise InvalidParams(f"Agent {self._resources.name} has no schedule {name[:100]!r}. {hint}")
        if action == "trigger":
            task_id = await self._trigger_schedule(caller, schedule)
            return (await self._describe_schedule(schedule)).model_copy(update={"last_task_id": task_id})

        def set_paused(state: ScheduleState) -> None:
            if state.paused_by:
                state.advance_cursor(self._resources.clock.now())
            state.paused_by = (state.paused_by or caller.name) if action == "pause" else None

        await self._states.update(schedule, set_paused)
        logger.info("%s has %sd the schedule %s", caller.name, action, schedule.full_name)
        return await self._describe_schedule(schedule)

    async def _trigger_schedule(self, caller: Caller, schedule: Schedule) -> str:
        check_access(schedule.skill, caller.scopes, CallOptions())
        state, key = await self._states.load(schedule), f"trigger/{generate_id()}"
        result = await self._launcher.launch(schedule, state, key, self._resources.clock.now(), caller)
        if result is LaunchResult.OVERLAPS:
            raise UnsupportedOperation(
                f"The last task of {schedule.full_name} is still open (overlap={schedule.overlap!r}). "
                f"Wait for it, or cancel it: {state.last_task_id}"
            )
        if result is LaunchResult.CONFLICTS:
            raise Unavailable(f"Another task of {schedule.full_name} is being started. Try again in a moment.")
        return self._launcher.get_task_id(schedule, key)

    async def _describe_schedule(self, schedule: Schedule) -> ScheduleInfo:
        state = await self._states.load(schedule)
        due_tick = schedule.select_due_tick(state.cursor, now := self._resources.clock.now())
        return ScheduleInfo(
            name=schedule.full_name,
            skill=schedule.skill.full_name,
            cron=schedule.cron,
            timezone=schedule.timezone,
            arguments=schedule.arguments,
            overlap=schedule.overlap,
            missed=schedule.missed,
            next_tick=None if state.paused_by else due_tick or schedule.compute_next_tick(max(state.cursor, now)),
            paused_by=state.paused_by,
            last_task_id=state.last_task_id,
            skipped_count=state.skipped_count,
            last_error=state.last_error,
        )

    # Ticks

    async def poll_job(self) -> None:
        """Fire the ticks that are due, if this replica owns the job."""
        if self._resources.admission_mode is not AdmissionMode.ALL:
            return
        job = self._claimed_job = next(iter(await self._jobs.claim_orphaned(_JOB_KIND)), self._claimed_job)
        now = to_microseconds(self._resources.clock.now())
        if (job := job or next(iter(await self._jobs.list_due(_JOB_KIND, now, 1)), None)) is None:
            return
        await self._states.reconcile(self._schedules)
        next_ticks = await asyncio.gather(*map(self._fire_due_ticks, self._schedules.values()))
        if (due_at := to_microseconds(min(next_ticks, default=NEVER))) != job.due_at:
            await self._jobs.enqueue(job._replace(due_at=due_at))
        self._claimed_job = None

    async def _fire_due_ticks(self, schedule: Schedule) -> datetime:
        """Return the time of the next tick, which is in the past if one is still to be fired."""
        due_at = self._resources.clock.now()
        try:
            for _ in range(_MAX_TICKS_PER_POLL):
                state = await self._states.load(schedule)
                due_at, now = schedule.compute_next_tick(state.cursor), self._resources.clock.now()
                if due_at > now:
                    break
                tick = None if state.paused_by else schedule.select_due_tick(state.cursor, now)
                if not await self._fire_tick(schedule, state, tick, now):
                    break
                if tick != due_at and not state.paused_by:
                    logger.warning("The schedule %s has missed ticks since %s", schedule.full_name, due_at.isoformat())
        except Unavailable as error:  # the store has failed, or the agent is overloaded or stopping
            logger.warning("A tick of the schedule %s is delayed: %s", schedule.full_name, error)
        return due_at

    async def _fire_tick(self, schedule: Schedule, state: ScheduleState, tick: datetime | None, now: datetime) -> bool:
        """Start or drop `tick`, and drop the earlier ones; without a tick, all up to `now`. False if it must wait."""
        if tick is None:
            await self._states.update(schedule, lambda current: current.advance_cursor(now))
            return True
        result, rejection, key = None, None, f"tick/{tick.isoformat()}"
        try:
            result = await self._launcher.launch(schedule, state, key, tick)
        except Unavailable:
            raise
        except Exception as error:  # such as from a validator that accepted the arguments at import
            rejection = str(error) if isinstance(error, DeputeError) else "See the agent's log."
            logger.exception("The schedule %s cannot start its tick at %s", schedule.full_name, tick.isoformat())
        is_skipped = result is LaunchResult.OVERLAPS
        if result is LaunchResult.CONFLICTS or (is_skipped and schedule.overlap == "wait"):
            return False
        if is_skipped:
            template = "The schedule %s skips its tick at %s, because task %s is still open"
            logger.warning(template, schedule.full_name, tick.isoformat(), state.last_task_id)

        def record_tick(current: ScheduleState) -> None:
            current.advance_cursor(tick)
            current.skipped_count, current.last_error = current.skipped_count + 1 if is_skipped else 0, rejection
            if current.last_task_id == self._launcher.get_task_id(schedule, key):
                current.claimed_at = None
                if rejection:
                    current.last_task_id = state.last_task_id

        await self._states.update(schedule, record_tick)
        return True


def _require_approver(caller: Caller) -> None:
    if not caller.approver:
        raise Forbidden("Only an approver may list or change schedules: `depute token NAME --approver`.")
