"""Shortens the waits in a task's head, so that no caller's payload can make a page of tasks unreadable."""

from dataclasses import replace

from pydantic_core import to_json

from depute.engine.log.codec import TaskHead, encode_head
from depute.protocol.delegation import Wait
from depute.protocol.models import Part

_MAX_PAYLOAD_BYTES = 30_000
"""For the arguments of all waits together, and for the status message. A page then fits a client's default limits."""
_MAX_TEXT_LENGTH = 10_000


def encode_listed_head(head: TaskHead) -> bytes:
    """Serialize `head` without large arguments and texts in its waits. The task's log keeps them whole."""
    if not (head.metadata and head.metadata.waits):
        return encode_head(head)
    waits, remaining_bytes = [], _MAX_PAYLOAD_BYTES
    for wait in head.metadata.waits:
        byte_count = 0 if wait.arguments is None else len(to_json(wait.arguments))
        if byte_count > remaining_bytes:
            wait = _omit_arguments(wait, byte_count)
        else:
            remaining_bytes -= byte_count
        waits.append(
            wait.model_copy(update={"text": _truncate_text(wait.text)}) if len(wait.text) > _MAX_TEXT_LENGTH else wait
        )
    status, message = head.status, head.status.message
    if message and len(message.to_json()) > _MAX_PAYLOAD_BYTES:
        message = message.model_copy(update={"parts": [Part(text=_truncate_text(status.text))]})
        status = status.model_copy(update={"message": message})
    return encode_head(replace(head, status=status, metadata=head.metadata.model_copy(update={"waits": waits})))


def _omit_arguments(wait: Wait, byte_count: int) -> Wait:
    """The digest is omitted too, so that no client can approve arguments that it has not shown."""
    text = f"{wait.text} Its arguments ({byte_count:,} bytes) are not listed. Open the task to review them."
    return wait.model_copy(update={"arguments": None, "digest": None, "text": text, "is_abridged": True})


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}… Open the task to read the rest."
