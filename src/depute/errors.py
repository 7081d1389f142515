"""The base exception classes. Errors that are sent on the wire are in `protocol.errors`."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, Literal


class DeputeError(Exception):
    """The base class of Depute's exceptions. The message is suitable for display to the user."""


class DefinitionError(DeputeError):
    """The definition of an agent or a skill is invalid."""


class SetupError(DeputeError):
    """A server or a command cannot start because of its configuration: a file, a port or an option."""


class SkillError(DeputeError):
    """Raise this in a skill to fail the task with a message that is returned to the caller.

    Args:
        args: The message, as for any exception.
        state: The task's terminal state. Use `rejected` if the agent declines the task without attempting it.
    """

    state: Literal["failed", "rejected", "canceled"] = "failed"

    def __init__(self, *args: object, state: Literal["failed", "rejected", "canceled"] = "failed") -> None:
        super().__init__(*args)
        self.state = state


class Unreachable(DeputeError):
    """The remote server did not respond. `sent` is false only if the request was definitely not delivered."""

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class UnknownSkill(DeputeError):
    """No agent or skill has the requested name."""


class NoChoice(DeputeError):
    """No skill matches the query with enough confidence.

    Attributes:
        candidates: The plausible skills, as `Match` objects, best first. It is empty if there is none.
    """

    candidates: Sequence[Any] = ()


class NeedsAnswer(DeputeError):
    """The planning loop requires user input, and no input handler is available."""


class ModelFailed(DeputeError):
    """A request to the language model's provider failed."""


class TooClose(NoChoice):
    """The query is ambiguous: several different skills match it, and none is clearly the best."""


def suggest_names(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence for an error message: the `valid_names` closest to `name`, or else the first 12."""
    names = sorted(valid_names)
    if close_matches := get_close_matches(name[:200], names):
        return f"Did you mean {' or '.join(close_matches)}?"
    if not names:
        return "None are available."
    return f"Valid names: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
