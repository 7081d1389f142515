"""A notice: the message that tells people that a task needs them."""

from typing import Literal, Protocol

from pydantic import AwareDatetime

from depute.protocol.base import Model

NoticeType = Literal["approval.requested", "task.blocked", "outcome.unknown", "compensation.failed"]

_PREDICATES: dict[NoticeType, str] = {
    "approval.requested": "needs approval",
    "task.blocked": "is blocked",
    "outcome.unknown": "has an unknown outcome",
    "compensation.failed": "has a failed compensation",
}
_COMMANDS: dict[NoticeType, str] = {"approval.requested": "approve"}


class NoticeData(Model):
    """The task that a notice is about."""

    task_id: str
    skill: str
    url: str | None = None
    """The task's page in the console. A standalone agent has none."""
    requester: str | None = None
    scopes: list[str] | None = None
    policy: str | None = None
    """For an approval: who must approve, as a sentence."""
    arguments_preview: str | None = None
    """For an approval that is not sensitive: the beginning of the arguments as JSON."""


class Notice(Model):
    """The body of a webhook, in the shape that Standard Webhooks recommends."""

    id: str
    """It is the same for every attempt."""
    type: NoticeType
    timestamp: AwareDatetime
    data: NoticeData

    @property
    def title(self) -> str:
        """The subject of a mail. It contains no text of a caller."""
        return f"{self.data.skill} {_PREDICATES[self.type]}"

    @property
    def text(self) -> str:
        """The body as plain text. Each value is one line, so that no caller's text can pose as the link."""
        data = self.data
        fields = {
            "Open": data.url,
            "Command": f"depute {_COMMANDS.get(self.type, 'trace')} {data.task_id}",
            "Policy": data.policy,
            "Requester": data.requester,
            "Arguments": data.arguments_preview,
        }
        return "\n".join(
            [f"{self.title}.", *(f"{name}: {_escape_line(text)}" for name, text in fields.items() if text)]
        )


class NoticeTarget(Protocol):
    """One `--notify` URL."""

    name: str
    """Its position and scheme, which are safe to log."""

    async def send(self, notice: Notice) -> None:
        """Deliver `notice`. Raises a DeputeError whose message contains no part of the URL."""


def _escape_line(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
