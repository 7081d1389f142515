"""Converts an HTTP response to a skill's result, or to the text of its failure. Secrets are redacted from both."""

import json
from contextlib import suppress
from email.message import Message
from pathlib import PureWindowsPath
from typing import Any

import httpx

from depute.engine.execution.proxy import Redactor
from depute.openapi.description import Operation, is_json_media_type, is_text_media_type
from depute.openapi.numbers import parse_json_number
from depute.options import NESTING_HARD_LIMIT
from depute.protocol.errors import TooLarge
from depute.protocol.files import File
from depute.protocol.json_limits import check_json_limits
from depute.transport.limits import Limits

_MAX_ERROR_CHARACTERS = 2000
_REPORTED_HEADERS = ("location", "link")
_SECRET_HEADERS = ("set-cookie", "authorization")


def read_result(operation: Operation, response: httpx.Response, content: bytes, redact: Redactor) -> Any:
    """Return the result for a successful `response`. A malformed body is returned as text or as a file."""
    if operation.result_kind == "headers":
        headers = {name: redact(value) for name, value in response.headers.items() if name not in _SECRET_HEADERS}
        return {"status": response.status_code, "headers": headers}
    if not content and (operation.result_kind != "file" or response.status_code == 204):
        return None
    media_type = response.headers.get("content-type", "")
    disposition = Message()
    disposition["content-disposition"] = response.headers.get("content-disposition", "")
    if operation.result_kind != "file":
        is_json = is_json_media_type(media_type) or not media_type
        is_text = is_text_media_type(media_type) and disposition.get_content_disposition() != "attachment"
        if is_json or (is_text and "json" in operation.accept and content.lstrip().startswith((b"{", b"["))):
            with suppress(ValueError, TooLarge):
                return redact(_parse_json(content))
        if is_json or is_text:
            with suppress(ValueError, LookupError):
                return redact(content.decode(response.charset_encoding or "utf-8-sig"))
    return File(
        name=PureWindowsPath(redact(disposition.get_filename(""))).name or None,
        media_type=redact(media_type) or None,
        content=redact(content.decode("latin-1")).encode("latin-1"),
    )


def list_reported_headers(response: httpx.Response, redact: Redactor) -> list[str]:
    """Return the headers that name a created resource or the next page, as lines of text."""
    return [
        redact(f"{name.title()}: {response.headers[name]}") for name in _REPORTED_HEADERS if name in response.headers
    ]


def describe_failure(operation: Operation, response: httpx.Response, content: bytes, redact: Redactor) -> str:
    """Return the status of an unsuccessful `response` and the start of its body, as complete sentences."""
    text = f"{operation.label} answered HTTP {response.status_code}."
    if location := response.headers.get("location"):
        text += f" It redirects to {redact(location).partition('?')[0]}, which is not followed."
    if retry_after := response.headers.get("retry-after"):
        text += f" Retry-After: {redact(retry_after)}."
    try:  # parsed first, because JSON has several spellings of one secret
        details = json.dumps(redact(_parse_json(content)), ensure_ascii=False)
    except ValueError, TooLarge:
        details = " ".join(redact(content.decode(errors="replace")).split())
    if len(details) > _MAX_ERROR_CHARACTERS:
        details = f"{details[:_MAX_ERROR_CHARACTERS]}..."
    return f"{text} Response: {details.removesuffix('.')}." if details else text


def _parse_json(content: bytes) -> Any:
    check_json_limits(content, Limits().reply_values, NESTING_HARD_LIMIT)
    data = json.loads(content, parse_float=parse_json_number, parse_constant=str)
    if b"\\u" in content:
        json.dumps(data, ensure_ascii=False).encode()  # a lone surrogate could not be stored
    return data
