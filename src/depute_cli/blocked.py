"""Describes blocked tasks: open tasks whose stored data does not match their agent's current code."""

from depute.protocol.delegation import Blocked, get_task_info
from depute.protocol.models import TERMINAL_STATES, Task
from depute_cli.terminal import collapse_whitespace


def get_blocked(task: Task) -> Blocked | None:
    """Return why `task` or one of its descendants is blocked, or None."""
    return None if task.status.state in TERMINAL_STATES else get_task_info(task).blocked


def describe_blocked(task: Task, blocked: Blocked) -> str:
    """Return one line that names the blocked task and gives the reason."""
    cause = "" if blocked.task_id == task.id else f" by its descendant {blocked.task_id}"
    return collapse_whitespace(f"Task {task.id} is blocked{cause}. {blocked.reason}")


def summarize_blocked(task: Task, blocked: Blocked) -> str:
    """Return the journal entry that did not match, or the reason if no entry is the cause, for a table cell."""
    location = "" if blocked.task_id == task.id else f" (in {blocked.task_id})"
    return collapse_whitespace(f"{blocked.entry or blocked.reason}{location}")
