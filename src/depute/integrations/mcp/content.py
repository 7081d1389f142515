"""Converts between skill results and MCP content blocks."""

import base64
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mcp import types
from pydantic import ValidationError

from depute.planning.text import to_text
from depute.protocol.files import File
from depute.protocol.models import Part, is_data_as_text
from depute.remote.result_parts import FALLBACK_METADATA

_FILE_KEYS = {"name", "mediaType", "content", "url"}


def to_text_block(text: str) -> types.TextContent:
    """Wrap `text` in a content block."""
    return types.TextContent(text=text)


def to_content_blocks(result: Any, *, nested_files: bool) -> list[types.ContentBlock]:
    """Return `result` as a text or JSON block, followed by a block for each file. The JSON omits file contents.

    With `nested_files`, a dict that has the fields of a `File` also counts as a file.
    """
    files: list[File] = []

    def extract_files(value: Any) -> Any:
        if nested_files and isinstance(value, dict) and value.keys() <= _FILE_KEYS:
            with suppress(ValidationError):
                value = File.model_validate(value)
        match value:
            case File():
                files.append(value)
                return value.model_copy(update={"content": None}).to_dict()
            case dict():
                return dict(zip(value, map(extract_files, value.values()), strict=True))
            case list():
                return list(map(extract_files, value))
        return value

    return [to_text_block(to_text(extract_files(result))), *map(_file_to_block, files)]


def split_attached_files(result: Any) -> tuple[Any, list[File]]:
    """Separate the data of an external tool's `result` from the files beside it, which its output schema omits."""
    files = [item for item in result if isinstance(item, File)] if isinstance(result, list) else []
    if not files or len(result) != len(files) + 1:
        return result, []
    return next(item for item in result if not isinstance(item, File)), files


def to_attachment_blocks(data: Any, files: list[File]) -> list[types.ContentBlock]:
    """Return `data` as text and a block for each file. The text omits base64 content that a block repeats."""
    text = to_text(data)
    for content in filter(None, (file.content for file in files)):
        text = text.replace(f'"{base64.b64encode(content).decode()}"', '"(attached)"')
    return [to_text_block(text), *map(_file_to_block, files)]


def _file_to_block(file: File) -> types.ContentBlock:
    name, media_type = file.name or "file", file.media_type or "application/octet-stream"
    if file.content is None:
        return types.ResourceLink(name=name, uri=file.url or "", mime_type=file.media_type)
    data, uri = base64.b64encode(file.content).decode(), f"attachment:///{quote(name, safe='')}"
    if media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media_type)
    if media_type.startswith("text/"):
        with suppress(UnicodeDecodeError):
            text = types.TextResourceContents(uri=uri, mime_type=media_type, text=file.content.decode())
            return types.EmbeddedResource(resource=text)
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=media_type, blob=data))


def join_text_blocks(result: types.CallToolResult) -> str:
    """Return the text blocks of `result`, joined with newlines."""
    return "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))


def to_parts(result: types.CallToolResult) -> list[Part]:
    """Convert a tool's `result` to A2A parts: structured content, then text, then files."""
    data = [] if result.structured_content is None else [Part(data=result.structured_content)]
    metadata = FALLBACK_METADATA if _is_list_as_text(result) else None
    text = [Part(text=join_text_blocks(result), metadata=metadata)] if join_text_blocks(result) else []
    return [*data, *text, *(_block_to_file(block).to_part() for block in result.content if block.type != "text")]


def _is_list_as_text(result: types.CallToolResult) -> bool:
    """Whether the text blocks only repeat a structured list. The Python SDK writes a block for each item."""
    items = result.structured_content
    if isinstance(items, dict) and len(items) == 1:
        [items] = items.values()
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    is_same_length = isinstance(items, list) and len(items) == len(texts)
    return is_same_length and all(map(is_data_as_text, texts, items, strict=True))


def _block_to_file(
    block: types.ImageContent | types.AudioContent | types.ResourceLink | types.EmbeddedResource,
) -> File:
    if isinstance(block, types.ResourceLink):
        return File(name=block.name, media_type=block.mime_type, url=block.uri)
    if not isinstance(block, types.EmbeddedResource):
        return File(media_type=block.mime_type, content=base64.b64decode(block.data))
    resource = block.resource
    content = (
        resource.text.encode() if isinstance(resource, types.TextResourceContents) else base64.b64decode(resource.blob)
    )
    return File(name=resource.uri.rpartition("/")[2] or None, media_type=resource.mime_type, content=content)
