"""Converts a skill's result to model input: text, JSON, and attachments for images and documents."""

import math
import re
from contextlib import suppress
from email.message import Message
from typing import Any

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name
from pydantic import ValidationError

from depute.planning.text import to_text, truncate_text
from depute.protocol.files import File
from depute.remote.results import ResultWithText

_MAX_CHARACTERS = 50_000
_MAX_FILE_BYTES = 3_750_000  # 5 MB in base64, the smallest of the providers' limits
_MAX_ATTACHMENTS = 20
_ATTACHABLE_MEDIA_TYPES = {"image/png", "image/jpeg", "image/webp", "application/pdf"}
"""The types that OpenAI, Anthropic and Gemini all accept."""
_REFERENCE_KEY = re.compile(r'"\$ref"\s*:')
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of precedence: nearly all bytes are valid Windows-1252. UTF-16 requires a byte order mark."""


def to_model_content(result: Any) -> Any:
    """Convert `result` to the content of a Pydantic AI tool return."""
    data, files = extract_attachments(result)
    data = escape_references(data)
    return [data, *map(to_binary_content, files)] if files else data


def escape_references(data: Any) -> Any:
    """Return `data` unchanged, or as labeled JSON text if it has a `$ref` key or is JSON text with one.

    Gemini reads `$ref` in a function response as the name of an attachment, and rejects the request. The label stops a
    gateway or a framework from parsing the text back into an object on its way to Gemini.
    """
    text = to_text(data)
    return f"JSON: {text}" if text.lstrip().startswith(("{", "[")) and _REFERENCE_KEY.search(text) else data


def to_binary_content(file: File) -> Any:
    """Convert `file` to a Pydantic AI `BinaryContent`."""
    from pydantic_ai.messages import BinaryContent  # `extract_attachments` must work without this extra

    return BinaryContent.narrow_type(BinaryContent(file.content or b"", media_type=file.media_type or ""))


def extract_attachments(result: Any, *, attach: bool = True) -> tuple[Any, list[File]]:
    """Return `result` with each file replaced by a summary, and the files to attach (none unless `attach`)."""
    files: list[File] = []

    def replace_files(value: Any) -> Any:
        if isinstance(value, ResultWithText):
            value = {"text": value.text, "result": value.result}
        if isinstance(value, dict) and "content" in value and "mediaType" in value:
            with suppress(ValidationError):
                value = File.model_validate(value)
        if isinstance(value, dict):
            return {key: replace_files(item) for key, item in value.items()}
        if isinstance(value, list):
            return [replace_files(item) for item in value]
        if not isinstance(value, File):
            return value
        summary = value.model_copy(update={"content": None}).to_dict()
        if value.content is None:  # the URL comes from another agent, so it is never fetched
            return summary
        media_type = (value.media_type or "").partition(";")[0].strip().lower()
        if len(value.content) <= _MAX_FILE_BYTES:
            if attach and media_type in _ATTACHABLE_MEDIA_TYPES and len(files) < _MAX_ATTACHMENTS:
                files.append(value.model_copy(update={"media_type": media_type}))
                return summary | {"attachment": len(files)}
            is_text = media_type.startswith("text/") or media_type.endswith(("json", "xml"))
            if is_text and (text := _decode_text(value.content, value.media_type or "")) is not None:
                return summary | {"text": text}
        return summary | {"bytes": len(value.content), "note": "This file cannot be shown to you."}

    data = replace_files(result)
    if data is None or len(to_text(data)) > _MAX_CHARACTERS:
        data = truncate_text(data, _MAX_CHARACTERS)
    return data, files


def _decode_text(content: bytes, media_type: str) -> str | None:
    """Decode with the charset that `media_type` declares, or else one of `_ENCODINGS`. None if that fails."""
    headers = Message()
    headers["Content-Type"] = media_type
    charset = headers.get_content_charset()
    encodings = [iana_name(charset, strict=False)] if charset else _ENCODINGS
    # The statistical ranking of `best()` misreads short texts.
    matches = from_bytes(content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    return next((str(match) for name in encodings for match in matches if name in match.could_be_from_charset), None)
