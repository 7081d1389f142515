"""Appends a skill's result to the log, whole or in chunks."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from depute.concurrency import yield_one_iteration, yield_to_event_loop
from depute.engine.context import ExecutionContext
from depute.engine.log.writer import MAX_UNSAVED_EVENTS
from depute.engine.operations.files import store_contents
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.files import File, address_large_files, count_inline_bytes, list_large_files
from depute.protocol.local_content import LocalContent
from depute.protocol.models import Artifact, Chunk, Message, Part, add_chunk
from depute.protocol.tools import is_plain_text
from depute.skills.result import check_raw_result
from depute.transport.limits import Limits

_ARTIFACT_ID = "result"
_NOT_A_VALUE = {DELEGATION_URI: {"retells": True}}
"""The metadata of a part that Depute's clients leave out of the result."""
_CHUNKS_PER_YIELD = 16
_MAX_INLINE_BYTES = Limits().reply_bytes - 64 * 1024
"""The base64 that a client accepts by default. Further files of the result travel by reference."""


async def _wait_despite_cancellation(future: asyncio.Future[Any]) -> None:
    """The function has finished, so a cancellation comes too late."""
    while not future.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([future])


class ResultWriter:
    """Converts the values that a skill returns or yields to artifacts."""

    __slots__ = (
        "_context",
        "_count",
        "_earlier_chunks",
        "_has_values",
        "_inline_bytes",
        "_last_chunk",
        "_skill",
        "reply",
    )

    def __init__(self, context: ExecutionContext) -> None:
        self.reply: Message | None = None
        self._context = context
        self._skill = context.invocation.skill
        self._count = self._inline_bytes = 0
        self._has_values = False
        self._last_chunk: Chunk | None = None
        events = context.writer.log.events if context.projection.has_chunks else ()
        self._earlier_chunks = [event for event in events if type(event) is Chunk]
        """What earlier runs streamed. As far as the replay agrees with it, it is not sent again."""

    async def write_result(self, value: Any) -> None:
        """Append the skill's return `value` as its result."""
        if self._skill.output.schema is None:
            items = value if isinstance(value, list) and value else [value]
            if value is None or all(isinstance(item, Artifact | Chunk | Message) for item in items):
                for item in filter(None, items):
                    self._add_raw(item)
                return
        started_at = time.perf_counter()
        value, contents = self._address_large_files(value)
        if conversion := self._skill.output.offload_conversion(value, self._skill.output_mode):
            await _wait_despite_cancellation(conversion)
            parts, started_at = self._add_text_fallback(conversion.result()), time.perf_counter()
        else:
            parts = self._build_parts(value)
        if contents:
            storing = self._context.resources.start_background_task(store_contents(self._context, contents))
            await _wait_despite_cancellation(storing)  # a stop of the agent cancels `storing` itself
            storing.result()
        with suppress(asyncio.CancelledError):  # the function has finished, so a cancellation comes too late
            await yield_to_event_loop(started_at)
        self._add_chunk(Chunk(Artifact(artifact_id=_ARTIFACT_ID, parts=parts), False, True))

    async def write_chunk(self, value: Any) -> None:
        """Append a yielded `value`, with backpressure above `MAX_UNSAVED_EVENTS`."""
        if self._context.is_stopping:
            raise asyncio.CancelledError
        if self._skill.output.schema is None and isinstance(value, Artifact | Chunk | Message):
            self._add_raw(value)
        else:
            value, contents = self._address_large_files(value)
            await store_contents(self._context, contents)
            self._add_chunk(Chunk(Artifact(artifact_id=_ARTIFACT_ID, parts=self._build_parts(value)), self._has_values))
            self._has_values = True
        if self._context.writer.unsaved_count > MAX_UNSAVED_EVENTS:
            await self._context.writer.persist()
        elif self._count % _CHUNKS_PER_YIELD == 1:  # for fairness: a generator need not await anything
            await yield_one_iteration()

    def finish_stream(self) -> None:
        """End the chunk stream, and discard an earlier attempt's chunks that this one did not repeat."""
        if self._count < len(self._earlier_chunks):  # the replay produced fewer chunks than the earlier run
            self._replace_earlier_chunks(self._count)
        elif self._last_chunk and self._has_values and self._context.writer.is_unsubmitted(self._last_chunk):
            self._last_chunk.last = True
        elif self._has_values and is_plain_text(self._skill.output.schema or {}):  # only text has an empty value
            self._add_chunk(Chunk(Artifact(artifact_id=_ARTIFACT_ID, parts=[Part(text="")]), True, True))

    def _address_large_files(self, value: Any) -> tuple[Any, list[LocalContent]]:
        if not list_large_files(value):
            return value, []
        # Data is repeated as text for some callers, and file parts are not.
        is_parts = all(isinstance(item, File) for item in (value if isinstance(value, list) else [value]))
        copy_count = 2 if self._context.header.needs_text_result and not is_parts else 1
        value, contents = address_large_files(value, (_MAX_INLINE_BYTES - self._inline_bytes) / copy_count)
        self._inline_bytes += copy_count * count_inline_bytes(list_large_files(value))
        return value, contents

    def _build_parts(self, value: Any) -> list[Part]:
        return self._add_text_fallback(self._skill.output.to_parts(value, self._skill.output_mode))

    def _add_text_fallback(self, parts: list[Part]) -> list[Part]:
        if self._context.header.needs_text_result and parts[0].has_data:
            data = parts[0].data
            text = data if isinstance(data, str) else to_json(data, indent=2).decode()
            parts.append(Part(text=text + "\n" * self._skill.streams, metadata=_NOT_A_VALUE))
        return parts

    def _add_raw(self, item: Artifact | Chunk | Message) -> None:
        check_raw_result(item)
        if isinstance(item, Message):
            self.reply = item
        else:
            chunk = item if isinstance(item, Chunk) else Chunk(item, False, True)
            self._add_chunk(Chunk(chunk.artifact.model_copy(deep=True), chunk.append, chunk.last))

    def _add_chunk(self, chunk: Chunk) -> None:
        self._count += 1
        if self._count <= len(self._earlier_chunks):
            earlier = self._earlier_chunks[self._count - 1]
            if (earlier.artifact, earlier.append) == (chunk.artifact, chunk.append):
                return
            self._replace_earlier_chunks(self._count - 1, chunk.artifact.artifact_id)
        self._last_chunk = chunk
        self._context.append(chunk)

    def _replace_earlier_chunks(self, valid_count: int, next_artifact_id: str | None = None) -> None:
        """Replace the artifacts of earlier runs by their first `valid_count` chunks."""
        artifacts: dict[str, Artifact] = {}
        for chunk in self._earlier_chunks[:valid_count]:
            add_chunk(artifacts, chunk.artifact, chunk.append)
        for artifact_id in {chunk.artifact.artifact_id for chunk in self._earlier_chunks} - {
            next_artifact_id,
            *artifacts,
        }:
            # A2A can neither delete an artifact nor send an empty one.
            artifacts[artifact_id] = Artifact(artifact_id=artifact_id, parts=[Part(text="", metadata=_NOT_A_VALUE)])
        self._earlier_chunks = []
        for artifact in artifacts.values():
            self._context.append(Chunk(artifact))
