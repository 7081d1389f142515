"""The definition of a schedule, and the times of its ticks."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from depute.errors import DefinitionError, suggest_names
from depute.protocol.errors import InvalidParams
from depute.protocol.schedules import MissedTickPolicy, OverlapPolicy
from depute.protocol.tools import TOOL_NAME_PATTERN
from depute.skills.skill import Skill

MAX_TICK_DELAY = timedelta(seconds=60)
"""A tick that has not started by then is missed."""
NEVER = datetime(9999, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """The options of `Agent.add_schedule`, with `arguments` and `context` as JSON data.

    Raises:
        DefinitionError: An option is invalid. The message lists every error.
    """

    name: str
    skill: Skill
    cron: str
    timezone: str
    arguments: Any
    context: Any
    overlap: OverlapPolicy
    missed: MissedTickPolicy

    def __post_init__(self) -> None:
        if errors := [*self._list_timing_errors(), *self._list_policy_errors(), *self._list_call_errors()]:
            raise DefinitionError("\n  - ".join([f"The schedule {self.full_name} cannot be used:", *errors]))

    @property
    def full_name(self) -> str:
        """As `agent.schedule`."""
        return f"{self.skill.full_name.partition('.')[0]}.{self.name}"

    def compute_next_tick(self, after: datetime) -> datetime:
        """Return the first tick that is later than `after`, in UTC, or `NEVER`."""
        ticks = (tick.astimezone(UTC) for tick in CronSim(self.cron, after.astimezone(ZoneInfo(self.timezone))))
        # From the second pass of a repeated hour, cronsim yields a fixed time in the first pass.
        return next((tick for tick in ticks if tick > after), NEVER)

    def select_due_tick(self, cursor: datetime, now: datetime) -> datetime | None:
        """Return the tick after `cursor` that `missed` selects to start at `now`, or None."""
        if (first := self.compute_next_tick(cursor)) > now:
            return None
        if self.missed == "all":
            return first
        # The downtime may span millions of ticks, so this finds the last second whose next tick has passed.
        offsets = range(-1, int((now - first).total_seconds()) + 1)
        index = bisect_right(offsets, now, key=lambda offset: self.compute_next_tick(first + timedelta(seconds=offset)))
        latest = self.compute_next_tick(first + timedelta(seconds=offsets[index - 1]))
        return latest if self.missed == "latest" or now - latest <= MAX_TICK_DELAY else None

    def _list_timing_errors(self) -> list[str]:
        try:
            ZoneInfo(self.timezone)
        except KeyError, OSError, TypeError, ValueError:
            hint = suggest_names(str(self.timezone), available_timezones())
            return [f"timezone={self.timezone!r} is not the name of an IANA time zone. {hint}"]
        hint = "Use five fields (minute, hour, day, month, weekday), as in '30 2 * * MON-FRI'."
        if not isinstance(self.cron, str):
            return [f"cron={self.cron!r} is not a string. {hint}"]
        try:
            if self.compute_next_tick(datetime.now(UTC)) == NEVER:
                return [f"cron={self.cron!r} matches no date."]
        except CronSimError as error:
            return [f"cron={self.cron!r} is invalid: {error}. {hint}"]
        # With a seconds field, cronsim skips or repeats a fixed time when daylight saving time changes.
        fields = self.cron.split()
        if len(fields) == 6 and self.timezone != "UTC" and not any(field.startswith("*") for field in fields[1:3]):
            return [f"cron={self.cron!r} has seconds and a fixed time of day. Omit the seconds, or use timezone='UTC'."]
        return []

    def _list_policy_errors(self) -> list[str]:
        errors = [
            f"{option}={value!r} is invalid. {suggest_names(str(value), get_args(policy))}"
            for option, value, policy in (
                ("overlap", self.overlap, OverlapPolicy),
                ("missed", self.missed, MissedTickPolicy),
            )
            if value not in get_args(policy)
        ]
        if (self.missed, self.overlap) == ("all", "skip"):
            errors.append("With missed='all', overlap='skip' would drop the missed ticks. Pass 'wait' or 'allow'.")
        if not (isinstance(self.name, str) and re.fullmatch(TOOL_NAME_PATTERN, self.name)):
            errors.append(f"name={self.name!r} is invalid. Use up to 64 letters, digits, `_` and `-`.")
        return errors

    def _list_call_errors(self) -> list[str]:
        if not self.skill.is_typed:
            return [f"{self.skill.full_name} is a message handler. Schedule a skill with typed arguments."]
        if not isinstance(self.context, dict | None):
            return [f"context={self.context!r} is not a mapping or a model."]
        try:
            self.skill.read_arguments(self.arguments)
            if self.skill.context:
                self.skill.context.parse(self.context or {}, f"Bad context for {self.skill.full_name}")
        except InvalidParams as error:
            return [str(error)]
        return []


def find_scheduled_skill(agent_name: str, skills: Mapping[str, Skill], reference: object) -> Skill:
    """Return the one of `skills` whose name, full name or function is `reference`, or raise DefinitionError."""
    matches = [skill for skill in skills.values() if reference in (skill.name, skill.full_name, skill.function)]
    if len(matches) == 1:
        return matches[0]
    name = str(getattr(reference, "__name__", reference))
    raise DefinitionError(
        f"skill={name!r} does not identify one skill of {agent_name}. Add the schedule after the skill, and pass the "
        f"skill's name. {suggest_names(name, skills)}"
    )
