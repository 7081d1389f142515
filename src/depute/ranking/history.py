"""One caller's recorded choices, and the bounds on their number and size."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from depute.protocol.base import hash_text
from depute.protocol.choices import RecordChoiceRequest, RecordedChoice

if TYPE_CHECKING:
    from depute.ranking.semantic import Vector

_MAX_CHOICES, _MAX_CHOICES_PER_SKILL = 10_000, 10
_MAX_STORED_CHARACTERS = 500


class ChoiceHistory:
    """Recorded choices, oldest first. They never change, so threads can share an instance.

    Args:
        previous: An earlier version, whose stems and vectors are reused for the needs that remain.
    """

    def __init__(self, choices: Iterable[RecordedChoice] = (), previous: ChoiceHistory | None = None) -> None:
        self.choices = tuple(choices)
        self.stems_by_need: dict[str, frozenset[str]] = {}
        self.vector_by_need: dict[str, Vector] = {}
        """Filled on first use, as is `stems_by_need`. Needs may be private, so their vectors are never on disk."""
        if previous and (previous.stems_by_need or previous.vector_by_need):
            needs = [choice.need for choice in self.choices]
            stems, vectors = previous.stems_by_need, previous.vector_by_need
            self.stems_by_need = {need: stems[need] for need in needs if need in stems}
            self.vector_by_need = {need: vectors[need] for need in needs if need in vectors}

    def add_choice(self, choice: RecordedChoice, max_count: int = _MAX_CHOICES) -> ChoiceHistory:
        """Return a history in which `choice` replaces any for the same need. The oldest beyond a bound are dropped."""
        choices = [other for other in self.choices if other.id != choice.id]
        indexes = [index for index, other in enumerate(choices) if other.skill == choice.skill]
        if len(indexes) >= _MAX_CHOICES_PER_SKILL:
            del choices[indexes[0]]
        return ChoiceHistory([*choices, choice][-max_count:], self)

    def remove_choices(self, choice_id: str | None) -> ChoiceHistory:
        """Return a history without the choice `choice_id`, or an empty one if that is None."""
        return ChoiceHistory((choice for choice in self.choices if choice_id not in (None, choice.id)), self)


def compute_choice_id(need: str) -> str:
    """Return the id of a choice for `need`."""
    return hash_text(" ".join(need.casefold().split()).encode(errors="replace").decode())[:16]


def build_recorded_choice(request: RecordChoiceRequest, agent: str | None = None) -> RecordedChoice:
    """Return the record of `request`. `agent` is the agent that sent it for a requester."""
    return RecordedChoice(
        id=compute_choice_id(request.need),
        need=request.need.strip()[:_MAX_STORED_CHARACTERS],
        skill=request.skill,
        recorded_at=datetime.now(UTC),
        agent=agent,
    )
