"""Matches the compensations that a run of the skill adds with those in the task's log."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from depute.engine.log.events import Compensation
from depute.engine.log.writer import LogWriter

type CompensationAction = Callable[[], Awaitable[object]]


class CompensationRegistry:
    """The compensations that one run of the skill's function has added.

    Args:
        is_after_stop: The run is a replay of a task that has stopped, so logged compensations may have run already.
    """

    __slots__ = ("_has_begun", "_is_after_stop", "_occurrences", "_unrepeated", "_writer", "actions")

    def __init__(self, writer: LogWriter, *, is_after_stop: bool = False) -> None:
        self.actions: dict[str, CompensationAction] = {}
        """By key."""
        self._writer, self._is_after_stop = writer, is_after_stop
        self._has_begun = is_after_stop and any(item.outcome for item in writer.projection.compensations.values())
        """A compensation has an outcome, so the log holds every one that the skill had added."""
        self._occurrences: Counter[str] = Counter()
        self._unrepeated: dict[tuple[str, str], dict[str, None]] = {}
        """The keys of the logged compensations that this run has not added yet, by name and branch."""
        for logged in writer.projection.compensations.values():
            self._unrepeated.setdefault((logged.name, logged.branch), {})[logged.key] = None

    def add_compensation(self, compensation: Compensation, action: CompensationAction) -> None:
        """Register `action`, and log `compensation` unless an earlier run has. Its `key` is the call's digest."""
        self._occurrences[compensation.key] += 1
        key = f"{compensation.key}-{self._occurrences[compensation.key]}"
        if logged := self._writer.projection.compensations.get(key):
            self._unrepeated.get((logged.name, logged.branch), {}).pop(key, None)
        elif self._has_begun:
            return  # it may be one that has run already, under another name
        else:
            # An earlier run added this one with other arguments, and running both could undo an effect twice.
            unrepeated = self._unrepeated.get((compensation.name, compensation.branch), {})
            if replaced_key := next(iter(unrepeated), None):
                del unrepeated[replaced_key]
                if self._is_after_stop:
                    return
            self._writer.append(replace(compensation, key=key, replaces=replaced_key))
        self.actions[key] = action
