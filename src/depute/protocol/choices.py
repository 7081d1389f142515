"""The messages with which callers record, list and delete the choices that the chooser learns from."""

from typing import Annotated

from pydantic import AwareDatetime, Field

from depute.protocol.base import Model

CHOICES_PATH = "/choices"
MAX_NEED_CHARACTERS = 20_000

_Name = Annotated[str, Field(min_length=1, max_length=1000)]


class Requester(Model):
    """For whom an agent chooses. The agent has a separate history for each requester."""

    caller: _Name
    """The id of the task's caller, as `KIND:NAME`."""
    person: _Name | None = None
    """The user who started the root task, or the id of the schedule that did."""


class RecordChoiceRequest(Model):
    """A request to record that `skill`, as `agent.skill`, is the right one for `need`."""

    need: Annotated[str, Field(max_length=MAX_NEED_CHARACTERS, pattern=r"\S")]
    skill: _Name
    requester: Requester | None = None
    """Only an agent may set it."""


class RecordedChoice(Model):
    """A need, and the skill that was confirmed for it."""

    id: str
    """A hash of the whole need, which ignores case and spacing."""
    need: str
    """The first 500 characters of the need."""
    skill: str
    recorded_at: AwareDatetime
    agent: str | None = None
    """The agent that recorded it while it worked for the caller. It then affects only that agent's choices."""


class RecordedChoices(Model):
    """Recorded choices, oldest first. The broker also stores each history in this form."""

    choices: list[RecordedChoice]


class DeletedChoices(Model):
    """The response to a deletion."""

    count: int
