"""A running task's large files. It refers to each by a URN, and has its own copy in the blob store."""

import logging
import math
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json, to_json

from depute.engine.context import ExecutionContext
from depute.errors import DeputeError
from depute.protocol.blobs import LINK_PATTERN, BlobReference
from depute.protocol.files import File, get_local_content
from depute.protocol.local_content import LocalContent
from depute.protocol.models import Task
from depute.remote.agent_client import AgentClient
from depute.remote.file_transfer import download_parts, send_files

logger = logging.getLogger("depute.tasks")

_MIN_READ_LIMIT_BYTES = 64 * 1024 * 1024


async def read_file(context: ExecutionContext, file: File) -> bytes:
    """See `Runtime.read`."""
    max_bytes = context.resources.settings.max_request_bytes
    if (reference := BlobReference.from_url(file.url)) and not get_local_content(file):
        max_bytes = max(max_bytes, _MIN_READ_LIMIT_BYTES)
        if reference.size > max_bytes:
            raise DeputeError(
                f"The file has {reference.size} bytes, and runtime.read loads at most {max_bytes}. "
                "Use runtime.stream_file or runtime.save_file."
            )
    return b"".join([chunk async for chunk in stream_file(context, file, max_bytes)])


async def stream_file(context: ExecutionContext, file: File, max_download_bytes: int) -> AsyncGenerator[bytes]:
    """Yield the content of `file`. `max_download_bytes` limits one that is at an HTTP URL."""
    if file.content is not None:
        yield file.content
        return
    if content := get_local_content(file):
        chunks = content.iter_parts()
    elif reference := BlobReference.from_url(file.url):
        chunks = context.resources.files.iter_parts(context.header.id, reference)
    else:
        chunks = context.resources.ssrf_policy.stream_content(file.url or "", max_download_bytes)
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk


async def store_contents(context: ExecutionContext, contents: Iterable[LocalContent]) -> None:
    """Copy `contents` to the task's blobs. This must precede the log entry that refers to them."""
    for content in contents:
        parts, retry_timeout = content.iter_parts(), context.remaining_seconds
        await context.resources.files.write_file(context.header.id, content.reference, parts, retry_timeout)


async def send_argument_files(
    context: ExecutionContext,
    client: AgentClient,
    key: str,
    data: Any,
    contents: Iterable[LocalContent],
    retry_timeout: float,
) -> Any:
    """As `send_files`, for the files of this task and the local `contents`."""
    contents_by_reference = {content.reference: content for content in contents}

    def read_parts(reference: BlobReference) -> AsyncGenerator[bytes]:
        content = contents_by_reference.get(reference)
        return content.iter_parts() if content else context.resources.files.iter_parts(context.header.id, reference)

    return await send_files(client, key, data, read_parts, retry_timeout)


async def fetch_result_files(
    context: ExecutionContext, client: AgentClient, child: Task, max_bytes: float = math.inf
) -> None:
    """Copy the large files of `child` to this task, whose retention may end later, and refer to them by URN.

    A file above `max_bytes` keeps its URL.
    """
    references: dict[BlobReference, None] = {}

    def replace_link(match: re.Match[str]) -> str:
        reference = BlobReference.from_name(match["name"])
        # This agent can also read the children of other people's tasks.
        if match["task_id"] != child.id or reference.size > max_bytes:
            return match[0]
        references[reference] = None
        return reference.urn

    marker = f"/blobs/{child.id}/"
    for part in (part for artifact in child.artifacts or () for part in artifact.parts):
        if part.url is not None:
            part.url = LINK_PATTERN.sub(replace_link, part.url)
        elif part.text and marker in part.text:
            part.text = LINK_PATTERN.sub(replace_link, part.text)
        elif part.has_data and marker.encode() in (document := to_json(part.data)):
            part.data = from_json(LINK_PATTERN.sub(replace_link, document.decode()))
    for reference in references:
        parts = download_parts(client, child.id, reference, float("inf"))  # the task's deadline ends the retries
        try:
            await context.resources.files.write_file(context.header.id, reference, parts, float("inf"))
        except DeputeError as error:  # the child has completed, so only a read of this file may fail
            logger.warning("The file %s of task %s cannot be fetched: %s", reference.urn, child.id, error)
