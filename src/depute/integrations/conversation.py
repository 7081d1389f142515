"""Shared by the framework adapters: converts a conversation to a model's history, and a response to chunks."""

from dataclasses import dataclass
from typing import Any

from depute.engine.runtime import Runtime
from depute.planning.results import extract_attachments
from depute.planning.text import to_text
from depute.protocol.files import File
from depute.protocol.models import Artifact, Chunk, Message, Part, Role
from depute.remote.messages import to_json_data
from depute.remote.result_parts import get_part_value


@dataclass(frozen=True, slots=True)
class ChatMessage:
    """A framework-independent message in a model's history.

    Attributes:
        is_from_caller: True for a request, and False for the agent's response.
        text: The text parts, followed by the data parts as JSON.
        files: The attachments that a model can read.
    """

    is_from_caller: bool
    text: str
    files: list[File]


async def load_conversation(runtime: Runtime) -> list[ChatMessage]:
    """Return the messages of the conversation's earlier tasks, followed by this task's request.

    Args:
        runtime: The runtime of the current task.
    """
    return [_convert_message(message) for message in await runtime.state.messages()]


def _convert_message(message: Message) -> ChatMessage:
    is_from_caller = message.role is Role.USER
    # An agent's text parts are streamed chunks, so they are joined without a separator.
    text = message.text if is_from_caller else "".join(part.text or "" for part in message.parts)
    values, files = extract_attachments(
        [get_part_value(part) for part in message.parts if part.text is None], attach=is_from_caller
    )
    return ChatMessage(is_from_caller, f"{text}\n{to_text(values)}".strip() if values else text, files)


class ResponseStream:
    """Builds the chunks of a task's result artifact from a model's streamed text.

    Each model message replaces the previous one, so the artifact ends with only the final result.
    """

    def __init__(self) -> None:
        self._message_id: object = object()
        self._text_deltas: list[str] = []

    def add_text(self, text: str, message_id: object) -> Chunk:
        """Return a chunk that appends `text`, or replaces the artifact if `message_id` has changed.

        Args:
            text: A text delta.
            message_id: Identifies the model message that `text` belongs to.
        """
        if not (is_same_message := message_id == self._message_id):
            self._message_id, self._text_deltas = message_id, []
        self._text_deltas.append(text)
        return _create_chunk(Part(text=text), append=is_same_message)

    def create_final_chunk(self, result: Any) -> Chunk:
        """Return the last chunk, after which the artifact holds exactly `result`.

        Args:
            result: Text, or a structured output.

        Raises:
            InvalidParams: `result` cannot be serialized as JSON.
        """
        if not isinstance(result, str):
            return _create_chunk(Part(data=to_json_data(result, "The agent's result")), is_last=True)
        is_streamed = bool(self._text_deltas) and result == "".join(self._text_deltas)
        return _create_chunk(Part(text="" if is_streamed else result), append=is_streamed, is_last=True)


def _create_chunk(part: Part, *, append: bool = False, is_last: bool = False) -> Chunk:
    return Chunk(Artifact(artifact_id="result", parts=[part]), append, is_last)
