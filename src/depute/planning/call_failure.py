"""Describes a failed call to the model that requested it."""

from depute.errors import DeputeError, Unreachable
from depute.planning.delegator import CallFailed
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import InvalidParams
from depute.protocol.tools import Tool
from depute.remote.errors import TaskError


def is_outcome_unknown(error: DeputeError, tool: Tool) -> bool:
    """Return whether the call of `tool` that raised `error` may or may not have had its effect."""
    if isinstance(error, TaskError):
        return bool(get_task_info(error.task).outcome_unknown)
    return isinstance(error, Unreachable) and error.sent and tool.effect != "pure"


def describe_call_failure(error: DeputeError, tool: Tool) -> CallFailed:
    """Convert `error` from a call of `tool`. It lists the effects that happened, so that the model does not repeat
    them.
    """
    sentences = [str(error)]
    if isinstance(error, TaskError):
        for effect in get_task_info(error.task).effects or ():
            sentences.append(f"{effect.skill} {'took' if effect.outcome == 'completed' else 'may have taken'} effect.")
    if is_outcome_unknown(error, tool):
        sentences.append("Its outcome is unknown, so do not send it again.")
    return CallFailed(" ".join(sentences), error.violations if isinstance(error, InvalidParams) else None)
