"""Moves large files to and from an agent in parts, each of which is one request that can be repeated."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic_core import from_json, to_json

from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.blobs import PART_BYTES, URN_PREFIX, BlobReference, Manifest, UploadStatus, get_base64_length
from depute.protocol.errors import InvalidAgentResponse, TooLarge, parse_response
from depute.protocol.files import File
from depute.protocol.models import generate_id
from depute.remote.agent_client import AgentClient
from depute.retry import call_with_retry
from depute.transport.http import NotFound

MAX_INLINE_ARGUMENT_BYTES = 30 * 1024 * 1024
"""Above this much base64, a call's files get content addresses, and the agent's limit decides how they travel."""
_MAX_FORCED_INLINE_BYTES = 256 * 1024 * 1024
_ENVELOPE_BYTES = 4096
_FILE_KEYS = {"name", "mediaType", "content", "url"}

type PartReader = Callable[[BlobReference], AsyncGenerator[bytes]]
"""Yields the content of a reference in parts of `PART_BYTES`."""


def has_references(data: Any) -> bool:
    """Whether the JSON `data` may contain a file whose `url` is a blob's URN."""
    return URN_PREFIX.encode() in to_json(data)


def find_reference(data: Any) -> BlobReference | None:
    """Return the first blob that a file in the JSON `data` refers to, if any."""
    return next((reference for _, reference in _iter_references(data)), None) if has_references(data) else None


async def send_files(client: AgentClient, key: str, data: Any, read_parts: PartReader, retry_timeout: float) -> Any:
    """Make the files that `data` refers to available to the call with the idempotency key `key`.

    Returns:
        `data` after an upload, or a copy with the files inline if it fits in a request or the agent takes no uploads.

    Raises:
        TooLarge: The files exceed the agent's limits.
    """
    references = [reference for _, reference in _iter_references(data)]
    if not references:
        return data

    async def send_request(method: str, path: str, body: bytes | None = None) -> bytes:
        # An agent hashes the whole file before it responds to a manifest.
        target, may_idle = f"/uploads{path}?key={quote(key, safe='')}", path.startswith("/files/")
        return await call_with_retry(
            partial(client.request_bytes, method, target, body, may_idle=may_idle), retry_timeout
        )

    status = None
    if client.is_depute_agent:
        with suppress(NotFound):  # from 0.1.0, or from the proxy of an external agent
            status = parse_response(UploadStatus, from_json(await send_request("GET", "")))
    inline_bytes = len(to_json(data)) + _ENVELOPE_BYTES + sum(get_base64_length(item.size) for item in references)
    if status is None:
        if inline_bytes > _MAX_FORCED_INLINE_BYTES:
            raise TooLarge(f"{client.name} accepts no uploads, and {inline_bytes} bytes are too many for one message.")
        return await _inline_files(data, read_parts)
    if inline_bytes <= status.max_request_bytes and not status.files:
        return await _inline_files(data, read_parts)
    missing = [reference for reference in dict.fromkeys(references) if reference.name not in status.files]
    if (byte_count := sum(reference.size for reference in missing)) > status.max_upload_bytes:
        raise TooLarge(
            f"The files have {byte_count} bytes, and {client.name} has max_upload_bytes={status.max_upload_bytes}."
        )
    for reference in missing:
        manifest = Manifest(parts=[])
        async with aclosing(read_parts(reference)) as parts:
            async for part in parts:
                manifest.parts.append((await asyncio.to_thread(hashlib.sha256, part)).hexdigest())
                await send_request("PUT", f"/parts/{manifest.parts[-1]}", part)
        await send_request("PUT", f"/files/{reference.name}", manifest.to_json())
    return data


def iter_url_objects(data: Any) -> Iterator[Json]:
    """Yield the objects in the JSON `data` that are a serialized `File` with a `url`, and so have a null `content`."""
    if isinstance(data, dict) and data.keys() == _FILE_KEYS and isinstance(data["url"], str):
        yield data
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from iter_url_objects(item)


def _iter_references(data: Any) -> Iterator[tuple[Json, BlobReference]]:
    return ((node, reference) for node in iter_url_objects(data) if (reference := BlobReference.from_url(node["url"])))


async def _inline_files(data: Any, read_parts: PartReader) -> Any:
    copy = from_json(to_json(data))
    for node, reference in list(_iter_references(copy)):
        del node["url"]
        node.update(File(content=b"".join([part async for part in read_parts(reference)])).to_dict())
    return copy


async def download_parts(
    client: AgentClient, task_id: str, reference: BlobReference, retry_timeout: float
) -> AsyncGenerator[bytes]:
    """Yield a file of the task `task_id` in parts, with the credentials of `client`.

    Raises:
        TaskNotFound: The caller may not read the task, or the task has no such file.
        InvalidAgentResponse: The content does not match `reference`. The last part is then not yielded.
    """
    path, digest = f"/blobs/{quote(task_id, safe='')}/{reference.name}", hashlib.sha256()
    for offset in range(0, reference.size, PART_BYTES):
        end = min(offset + PART_BYTES, reference.size)
        request_part = partial(client.request_bytes, "GET", path, headers={"range": f"bytes={offset}-{end - 1}"})
        part = await call_with_retry(request_part, retry_timeout)
        await asyncio.to_thread(digest.update, part)
        if len(part) != end - offset or (end == reference.size and digest.hexdigest() != reference.sha256):
            raise InvalidAgentResponse(f"The file that {client.name} sent does not match {reference.urn}.")
        yield part


async def save_chunks(chunks: AsyncIterator[bytes], path: str | os.PathLike[str]) -> Path:
    """Write `chunks` to `path`, which is replaced only once they have all arrived. Raises OSError or their error."""
    path = Path(path)
    if path.is_dir():
        raise DeputeError(f"path={str(path)!r} is a directory. Pass the path of the file to write.")
    temporary_path = path.with_name(f".{generate_id()}.partial")
    try:
        with temporary_path.open("xb") as file:
            async for chunk in chunks:
                await asyncio.to_thread(file.write, chunk)
            file.flush()
            await asyncio.to_thread(os.fsync, file)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return path
