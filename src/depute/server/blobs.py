"""The routes that upload and download the large files of tasks."""

import re
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import HTTPConnection
from starlette.routing import Route
from starlette.types import Scope

from depute.protocol.blobs import BASE_URL_HEADER, NAME_PATTERN, PART_BYTES, BlobReference, Manifest, UploadStatus
from depute.protocol.delegation import derive_task_id
from depute.protocol.errors import InvalidParams, parse_params
from depute.protocol.json_limits import parse_json
from depute.server.agent_service import AgentService
from depute.server.cards import get_base_url
from depute.server.requests import read_body
from depute.server.responses import build_model_response

# A skill chooses a file's content, so a browser must never render it on this origin.
_DOWNLOAD_HEADERS = {
    "content-type": "application/octet-stream",
    "content-disposition": "attachment",
    "x-content-type-options": "nosniff",
    "cache-control": "private, no-store",
    "accept-ranges": "bytes",
}
_RANGE_PATTERN = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})")


def create_blob_routes(service: AgentService) -> list[Route]:
    """Return the routes. The proxy of an external agent has none, since that agent could not resolve a URN."""
    if not service.stores_files:
        return []
    return [
        Route("/uploads", partial(_get_upload_status, service)),
        Route("/uploads/parts/{sha256}", partial(_put_part, service), methods=["PUT"]),
        Route("/uploads/files/{name}", partial(_put_manifest, service), methods=["PUT"]),
        Route("/blobs/{id}/{name}", partial(_download_file, service)),
    ]


async def add_links(service: AgentService, scope: Scope, body: bytes) -> bytes:
    """Return the A2A result `body` with download URLs that the sender of the request `scope` can reach."""

    def find_base_url() -> str:
        request = HTTPConnection(scope)
        # A forged header affects only the response to its sender.
        return request.headers.get(BASE_URL_HEADER) or get_base_url(request, service.settings.public_url)

    if not service.stores_files:
        return body
    return await service.engine.resources.file_links.add_links(body, scope.get(BASE_URL_HEADER) or find_base_url)


def _identify_upload(service: AgentService, request: Request) -> tuple[str, str]:
    """Return the ids of the caller, and of the task that its call with the query's idempotency key creates."""
    caller = service.authenticate(request.headers)
    if not (key := request.query_params.get("key")):
        raise InvalidParams("The query parameter `key` must be the idempotency key of the call that takes the file.")
    return caller.id, derive_task_id(service.name, caller.id, key)


def _parse_reference(request: Request) -> BlobReference:
    if not re.fullmatch(NAME_PATTERN, name := request.path_params["name"]):
        raise InvalidParams(f"The file's name {name[:100]!r} must be SHA256-SIZE, in lowercase hexadecimal and bytes.")
    return BlobReference.from_name(name)


async def _get_upload_status(service: AgentService, request: Request) -> Response:
    _, task_id = _identify_upload(service, request)
    settings, names = service.settings, await service.engine.resources.files.list_names(task_id)
    return build_model_response(
        UploadStatus(
            max_request_bytes=settings.max_request_bytes, max_upload_bytes=settings.max_upload_bytes, files=names
        )
    )


async def _put_part(service: AgentService, request: Request) -> Response:
    caller_id, task_id = _identify_upload(service, request)
    content = await read_body(request.headers, request.receive, PART_BYTES)
    await service.engine.resources.files.receive_part(caller_id, task_id, request.path_params["sha256"], content)
    return Response(status_code=204)


async def _put_manifest(service: AgentService, request: Request) -> Response:
    caller_id, task_id = _identify_upload(service, request)
    settings, body = service.settings, await read_body(request.headers, request.receive, PART_BYTES)
    manifest = parse_params(Manifest, parse_json(body, settings.max_values, settings.max_nesting))
    await service.engine.resources.files.receive_manifest(caller_id, task_id, _parse_reference(request), manifest)
    return Response(status_code=204)


async def _download_file(service: AgentService, request: Request) -> Response:
    engine, task_id, query = service.engine, request.path_params["id"], request.query_params
    reference, files, caller = _parse_reference(request), engine.resources.files, None
    if "signature" in query:
        await engine.resources.file_links.verify_link(
            task_id, reference.name, query.get("expires", ""), query["signature"]
        )
    else:
        caller = service.authenticate(request.headers)
    await engine.check_readable(caller, task_id)
    manifest = await files.read_manifest(task_id, reference)
    start, end, status, headers = 0, reference.size, 200, dict(_DOWNLOAD_HEADERS)
    if match := _RANGE_PATTERN.fullmatch(request.headers.get("range", "")):  # RFC 9110 lets a server ignore others
        start, end, status = int(match[1]), min(int(match[2] or end) + 1, end), 206
        if start >= end:
            return Response(status_code=416, headers={"content-range": f"bytes */{reference.size}"})
        headers["content-range"] = f"bytes {start}-{end - 1}/{reference.size}"
    headers["content-length"] = str(end - start)
    offsets = range(start - start % PART_BYTES, end, PART_BYTES) if request.method == "GET" else range(0)

    async def read_chunk(offset: int) -> bytes:
        part = await files.read_part(task_id, manifest.parts[offset // PART_BYTES])
        return part[max(start - offset, 0) : end - offset]

    async def iter_chunks(chunk: bytes) -> AsyncIterator[bytes]:
        yield chunk
        for offset in offsets[1:]:
            yield await read_chunk(offset)

    # The first part is read before the status is sent. A later error closes the connection short of Content-Length.
    return StreamingResponse(iter_chunks(await read_chunk(offsets[0]) if offsets else b""), status, headers)
