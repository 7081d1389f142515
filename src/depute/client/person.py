"""The callbacks through which `Network.ask` and `Network.execute` interact with a user."""

from dataclasses import dataclass, field
from typing import Any

from depute.client.handle import Handle
from depute.errors import NeedsAnswer
from depute.protocol.base import Json
from depute.protocol.delegation import Blocked, Step
from depute.remote.errors import NeedsPerson


@dataclass
class Person:
    """The user behind a request. Subclass it to handle interaction; by default, any need for input raises."""

    steps: list[Step] = field(default_factory=list, init=False)
    """The steps that the loop has run, including those before an exception."""

    def hear(self, line: str) -> None:
        """Receive one `line` of progress. The default ignores it."""

    def report_blocked(self, blocked: Blocked) -> None:
        """Receive why a delegated task is `blocked`. The loop keeps waiting. The default passes it to `hear`."""
        self.hear(f"Task {blocked.task_id} is blocked. {blocked.reason}")

    async def answer(self, question: str, schema: Json) -> Any:
        """Return the answer to the loop's own `question`, which asks for an argument or whether to use a skill.

        Args:
            question: The text to show.
            schema: The JSON Schema of a valid answer.

        Raises:
            NeedsAnswer: Always, by default.
        """
        raise NeedsAnswer(f"No `person` was provided to answer: {question}")

    async def attend(self, handle: Handle[Any]) -> None:
        """Handle the new `waits` of `handle`. Resolve them, or return and leave them to someone else.

        The loop waits for the task in both cases.

        Raises:
            NeedsPerson: Always, by default.
        """
        raise NeedsPerson(handle.task)
