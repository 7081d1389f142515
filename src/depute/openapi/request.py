"""Builds the HTTP request for a call of an operation."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httpx

from depute.openapi.description import BODY_ARGUMENT, Operation, Parameter, RequestBody, Serialization
from depute.openapi.paths import PATH_VARIABLE, matches_template
from depute.openapi.styles import encode_json, expand_style, format_header, format_query, format_scalar
from depute.protocol.base import Json
from depute.protocol.files import File, iter_files
from depute.protocol.lossless import LossyValue

_HEADER_TEXT = re.compile(r"[ -~]*")
_CONTROL_OR_BACKSLASH = re.compile(r"[\x00-\x1f\x7f\\]")
_LITERAL_URL_CHARACTERS = "/%:@!$&'()*+,;=?"
_COOKIE_CHARACTERS = "!#$&'()*+/:<=>?@[]^`{|}"
"""RFC 6265 allows these in a value, and many servers do not decode a cookie."""
_DEFAULT_FIELD = Serialization(explode=True)
_BINARY_MEDIA_TYPE = "application/octet-stream"

type FileReader = Callable[[File], Awaitable[bytes]]


class RequestHead(NamedTuple):
    """The part of a request that its parameters determine."""

    url: str
    headers: dict[str, str]


def build_request_head(operation: Operation, arguments: Json) -> RequestHead:
    """Return the URL and the headers. Raises `LossyValue` for an argument that would not remain data."""
    template, _, constant_query = operation.path.partition("?")
    query_pairs = [quote(constant_query, safe=_LITERAL_URL_CHARACTERS)] if constant_query else []
    headers, path_values = {"accept": operation.accept}, {}
    cookies: list[str] = []
    for parameter in operation.parameters:
        value = arguments.get(parameter.argument)
        if value is None and parameter.location != "path":
            continue
        with _attribute_error_to(parameter.argument):
            if parameter.location == "path":
                path_values[parameter.name] = _format_path_value(parameter, value)
            elif parameter.location == "query":
                query_pairs += _format_query_parameter(operation, parameter, value)
            elif parameter.location == "header":
                headers[parameter.name.lower()] = _validate_header_text(format_header(value, parameter))
            else:
                cookies += map(_format_cookie, format_query(parameter.name, value, parameter))
    if cookies:
        headers["cookie"] = "; ".join(cookies)
    url = operation.server_url + _expand_path(operation, template, path_values)
    return RequestHead(f"{url}?{'&'.join(query_pairs)}" if query_pairs else url, headers)


def check_body(body: RequestBody, value: Any) -> None:
    """Raise `LossyValue` if `encode_body` would reject `value`. No file is read."""
    with _attribute_error_to(BODY_ARGUMENT):
        if body.kind == "form":
            _encode_form(body, value)
        elif body.kind in ("multipart", "file"):
            for file in iter_files(value):
                _validate_header_text(file.media_type or "")


async def encode_body(body: RequestBody, value: Any, read_file: FileReader) -> tuple[str, bytes]:
    """Return the media type and the bytes for the argument `value`."""
    match body.kind:
        case "json":
            return body.media_type, encode_json(value).encode()
        case "form":
            return body.media_type, _encode_form(body, value)
        case "multipart":
            return await _encode_multipart(body, value, read_file)
        case "text":
            return body.media_type, value.encode()
        case "file":
            media_type = value.media_type or _BINARY_MEDIA_TYPE if "*" in body.media_type else body.media_type
            return media_type, await read_file(value)


@contextmanager
def _attribute_error_to(argument: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LossyValue(str(error), (argument,)) from None


def _format_path_value(parameter: Parameter, value: Any) -> str:
    """Servers such as uvicorn decode `%2F` before they route, so percent-encoding alone does not protect a path."""
    text = "" if value is None else expand_style(parameter.name, value, parameter, parameter.style or "simple")
    decoded = unquote(text)
    if "/" in decoded and not parameter.allows_slash:
        raise ValueError(
            "A path parameter cannot contain `/`, which would select another resource, "
            "unless the document gives it `x-multi-segment: true`"
        )
    if _CONTROL_OR_BACKSLASH.search(decoded):
        raise ValueError("A path parameter cannot contain a backslash or a control character")
    if any(not segment.strip(". ") and len(segment.strip()) <= 2 for segment in decoded.split("/")):
        raise ValueError("A path segment cannot be empty, `.` or `..`, which would select another resource")
    return text.replace("%2F", "/")


def _expand_path(operation: Operation, template: str, values: dict[str, str]) -> str:
    pieces = PATH_VARIABLE.split(template)
    path = "".join(
        values[piece.strip()] if index % 2 else quote(piece, safe=_LITERAL_URL_CHARACTERS)
        for index, piece in enumerate(pieces)
    )
    for other in operation.shadowing_paths:
        if matches_template(unquote(path), other):
            raise LossyValue(f"The path arguments select another operation, {operation.method} {other}")
    return path


def _format_query_parameter(operation: Operation, parameter: Parameter, value: Any) -> list[str]:
    if isinstance(value, dict) and parameter.style != "deepObject" and parameter.explode and not parameter.media_type:
        for other in operation.parameters:  # each key becomes a parameter of its own
            if other is not parameter and other.location == "query" and other.name in value:
                raise ValueError(f"The key {other.name!r} is the name of another parameter")
    return format_query(parameter.name, value, parameter)


def _format_cookie(pair: str) -> str:
    name, _, value = pair.partition("=")
    items = (quote(unquote(item), safe=_COOKIE_CHARACTERS) for item in value.split(","))
    return f"{name}={','.join(items)}"


def _validate_header_text(text: str) -> str:
    if not _HEADER_TEXT.fullmatch(text):
        raise ValueError("A header can hold only printable ASCII, without a line break")
    return text


def _encode_form(body: RequestBody, fields: Json) -> bytes:
    return "&".join(
        pair
        for name, value in fields.items()
        if value is not None
        for pair in format_query(name, value, body.fields.get(name, _DEFAULT_FIELD))
    ).encode()


async def _encode_multipart(body: RequestBody, fields: Json, read_file: FileReader) -> tuple[str, bytes]:
    parts: list[tuple[str, tuple[str | None, bytes, str | None]]] = []
    for name, value in fields.items():
        serialization = body.fields.get(name, _DEFAULT_FIELD)
        if serialization.style and value is not None and not any(iter_files(value)):
            pairs = (pair.partition("=") for pair in format_query(name, value, serialization))
            parts += [(unquote(key), (None, unquote(text).encode(), None)) for key, _, text in pairs]
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, File):
                media_type = item.media_type or serialization.media_type or _BINARY_MEDIA_TYPE
                parts.append((name, (item.name or name, await read_file(item), media_type)))
            elif item is not None:
                default_type = "application/json" if isinstance(item, dict | list) else None
                parts.append((name, (None, format_scalar(item).encode(), serialization.media_type or default_type)))
    if not parts:
        return "multipart/form-data; boundary=empty", b"--empty--\r\n"
    request = httpx.Request("POST", "/", files=parts)
    return request.headers["content-type"], request.read()
