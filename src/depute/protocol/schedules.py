"""The wire models of an agent's schedules."""

from typing import Any, Literal

from pydantic import AwareDatetime

from depute.protocol.base import Model

OverlapPolicy = Literal["skip", "wait", "allow"]
"""What a tick does while the schedule's previous task is open: it is dropped, waits for that task, or starts."""
MissedTickPolicy = Literal["latest", "skip", "all"]
"""Which of the ticks that could not start on time still start: the latest, none, or all in order."""
ScheduleAction = Literal["pause", "resume", "trigger"]


class ScheduleInfo(Model):
    """The definition and the state of one schedule."""

    name: str
    """As `agent.schedule`."""
    skill: str
    """As `agent.skill`."""
    cron: str
    timezone: str
    arguments: Any
    overlap: OverlapPolicy
    missed: MissedTickPolicy
    next_tick: AwareDatetime | None = None
    """None while the schedule is paused. It is in the past while a tick waits."""
    paused_by: str | None = None
    """The approver who paused the schedule, or None if it is active."""
    last_task_id: str | None = None
    skipped_count: int = 0
    """How many ticks in a row were dropped because the last task was still open."""
    last_error: str | None = None
    """Why the agent rejected the call of the last tick."""


class ScheduleList(Model):
    """The schedules of one agent."""

    schedules: list[ScheduleInfo]
