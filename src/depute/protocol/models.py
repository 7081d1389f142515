"""Messages, tasks and stream events, as in `a2a.proto` 1.0.1."""

import base64
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Annotated, Any, Self, cast

from pydantic import (
    AwareDatetime,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainSerializer,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema, from_json, to_json

from depute.protocol.base import Json, Model, StringList

# pydantic writes the URL-safe alphabet; ProtoJSON uses the standard one.
Base64 = Annotated[bytes, PlainSerializer(lambda raw: base64.b64encode(raw).decode(), when_used="json")]
Id = Annotated[str, Field(max_length=1024, pattern=r"^[^\x00]*$")]


def _remove_description(schema: Json) -> None:
    schema.pop("description", None)


_OMIT_DOCSTRING = ConfigDict(json_schema_extra=_remove_description)
"""Keeps a class's docstring out of the schemas that skills publish."""


def generate_id() -> str:
    """Return a random 128-bit id in hexadecimal."""
    return os.urandom(16).hex()


class _ProtoEnum(StrEnum):
    """An enum that also parses protobuf numbers. Members must be declared in the order of those numbers, from 1."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        members = list(cls)
        return members[value - 1] if type(value) is int and 1 <= value <= len(members) else None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        # A member is a `str`. The serializer for enums would read its `value`, which takes two Python calls.
        cast(Json, handler.resolve_ref_schema(schema))["serialization"] = core_schema.simple_ser_schema("str")
        return schema

    @classmethod
    def __get_pydantic_json_schema__(cls, enum_schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(enum_schema)
        _remove_description(handler.resolve_ref_schema(schema))
        return schema


class Role(_ProtoEnum):
    """The sender of a message: `USER` is the caller, which may itself be an agent."""

    USER = "ROLE_USER"
    AGENT = "ROLE_AGENT"


class TaskState(_ProtoEnum):
    """The lifecycle state of a task. A task never leaves one of the `TERMINAL_STATES`."""

    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    REJECTED = "TASK_STATE_REJECTED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return None if value == len(cls) else super()._missing_(len(cls) if value == 0 else value)

    @property
    def label(self) -> str:
        """The state's display name, such as `input-required`."""
        return self.name.lower().replace("_", "-")


TERMINAL_STATES = frozenset({TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED})
INTERRUPTED_STATES = frozenset({TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED})
OPEN_STATES = frozenset({TaskState.SUBMITTED, TaskState.WORKING, *INTERRUPTED_STATES})
SETTLED_STATES = TERMINAL_STATES | INTERRUPTED_STATES
"""The states in which a blocking send returns."""


class _Absent(Enum):
    NO_DATA = 0


NO_DATA: Any = _Absent.NO_DATA
"""The sentinel for a part without data. None cannot serve, because `data: null` is valid content."""


class Part(Model):
    """One unit of content in a message or an artifact.

    Args:
        text: Text content.
        raw: The bytes of a file. They are base64 in JSON.
        url: The location of a file.
        data: Any JSON value, including None. Test for it with `has_data`.
        media_type: The media type of the content.
        filename: The name of the file.
        metadata: A JSON object for extensions and applications.

    Raises:
        ValidationError: Not exactly one of `text`, `raw`, `url` and `data` is given.
    """

    model_config = _OMIT_DOCSTRING

    text: str | None = None
    raw: Base64 | None = None
    url: str | None = None
    data: Any = NO_DATA
    media_type: str | None = None
    filename: str | None = None
    metadata: Json | None = None

    @model_validator(mode="after")
    def _check_single_content(self) -> Self:
        content_count = (self.text is not None) + (self.raw is not None) + (self.url is not None)
        if content_count and self.data is None:
            self.data = NO_DATA
        if content_count + (self.data is not NO_DATA) != 1:
            raise ValueError("a part has exactly one of text, raw, url and data")
        return self

    @property
    def has_data(self) -> bool:
        """Whether this is a data part. Its `data` may still be None."""
        return self.data is not NO_DATA


def is_data_as_text(text: str, data: Any) -> bool:
    """Whether `text` only repeats `data` or one of its fields, verbatim or as JSON."""
    values = [data, *(data.values() if isinstance(data, dict) else ())]
    with suppress(ValueError):
        if from_json(text) in values:
            return True
    return text in values


def format_parts(parts: Sequence[Part]) -> str:
    """Return each text part, and each data part as JSON, on a line. Data that a text repeats is left out."""
    lines = []
    for part in parts:
        if part.text is not None:
            lines.append(part.text)
        elif part.has_data and not any(_is_json_of(other.text, part.data) for other in parts):
            lines.append(part.data if isinstance(part.data, str) else to_json(part.data).decode())
    return "\n".join(lines)


def _is_json_of(text: str | None, data: Any) -> bool:
    with suppress(ValueError):
        return text is not None and bool(from_json(text) == data)
    return False


class Message(Model):
    """One turn of a conversation between a caller and an agent. Use `reply` to create a response.

    Args:
        message_id: A unique id that the sender chooses, of 1 to 1024 characters.
        role: `Role.USER` for the caller, or `Role.AGENT`.
        parts: The content. At least one part is required.
        context_id: The id of the conversation.
        task_id: The id of the task that the message belongs to.
        metadata: A JSON object for extensions and applications.
        extensions: The URIs of the extensions that the message uses.
        reference_task_ids: The ids of related tasks.

    Raises:
        ValidationError: A field is missing or invalid.
    """

    model_config = _OMIT_DOCSTRING

    message_id: Annotated[Id, Field(min_length=1)]
    role: Role
    parts: Annotated[list[Part], Field(min_length=1, fail_fast=True)]
    context_id: Id | None = None
    task_id: Id | None = None
    metadata: Json | None = None
    extensions: StringList | None = None
    reference_task_ids: StringList | None = None

    @property
    def text(self) -> str:
        """The text parts, joined with newlines."""
        return "\n".join(part.text for part in self.parts if part.text is not None)

    def reply(self, *parts: Part | str) -> Message:
        """Create an agent message with a new id, in the same conversation as this message.

        Args:
            *parts: The content. A string becomes a text part.

        Raises:
            ValidationError: No part is given.
        """
        content = [Part(text=part) if isinstance(part, str) else part for part in parts]
        return Message(message_id=generate_id(), role=Role.AGENT, parts=content, context_id=self.context_id)


class Artifact(Model):
    """An output of a task.

    Args:
        artifact_id: An id that is unique within the task.
        parts: The content.
        name: A display name.
        description: A description for people.
        metadata: A JSON object for extensions and applications.
        extensions: The URIs of the extensions that the artifact uses.
    """

    model_config = _OMIT_DOCSTRING

    artifact_id: str
    parts: Annotated[list[Part], Field(fail_fast=True)]
    name: str | None = None
    description: str | None = None
    metadata: Json | None = None
    extensions: StringList | None = None


@dataclass(slots=True)
class Chunk:
    """A streamed update to an artifact.

    Args:
        artifact: The id of the artifact, and the parts in this chunk.
        append: Whether the parts are appended to the artifact with the same id. Otherwise they replace it.
        last: Whether this is the artifact's final chunk.
    """

    artifact: Artifact
    append: bool = False
    last: bool = False


class TaskStatus(Model):
    """A task's state, with the time at which it was set and the agent's accompanying message."""

    model_config = _OMIT_DOCSTRING

    state: TaskState
    message: Message | None = None
    timestamp: AwareDatetime | None = None

    @property
    def text(self) -> str:
        """The progress, question or reason, with data parts as JSON."""
        return format_parts(self.message.parts) if self.message else ""


class Task(Model):
    """A snapshot of one unit of work: its status, its output in `artifacts`, and its messages in `history`."""

    model_config = _OMIT_DOCSTRING

    id: str
    context_id: str | None = None
    status: TaskStatus
    artifacts: Annotated[list[Artifact], Field(fail_fast=True)] | None = None
    history: Annotated[list[Message], Field(fail_fast=True)] | None = None
    metadata: Json | None = None


class TaskStatusUpdateEvent(Model):
    """A stream event that replaces a task's status."""

    task_id: str
    context_id: str
    status: TaskStatus
    metadata: Json | None = None


class TaskArtifactUpdateEvent(Model):
    """A stream event that adds, replaces or appends to an artifact of a task."""

    task_id: str
    context_id: str
    artifact: Artifact
    append: bool | None = None
    last_chunk: bool | None = None
    metadata: Json | None = None


class Event(Model):
    """The proto's StreamResponse. With only `task` or `message` set, it is also the response to SendMessage."""

    task: Task | None = None
    message: Message | None = None
    status_update: TaskStatusUpdateEvent | None = None
    artifact_update: TaskArtifactUpdateEvent | None = None


def add_chunk(artifacts: dict[str, Artifact], chunk: Artifact, append: bool | None) -> None:
    """Merge `chunk` into `artifacts`, which is keyed by artifact id. `chunk` is not modified."""
    if append and chunk.artifact_id in artifacts:
        artifacts[chunk.artifact_id].parts.extend(chunk.parts)
    else:
        artifacts[chunk.artifact_id] = chunk.model_copy(update={"parts": list(chunk.parts)})
