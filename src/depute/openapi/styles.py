"""Writes a value in one of OpenAPI's parameter styles. Every character of the value stays data."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote, unquote

import simplejson
import uritemplate

from depute.openapi.description import Serialization, is_json_media_type
from depute.openapi.numbers import format_number

_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
_OPERATORS = {"simple": "", "label": ".", "matrix": ";", "form": "&"}
"""The RFC 6570 operator of each style."""


def encode_json(value: Any) -> str:
    """Return `value` as JSON, in which a `Decimal` is a number with all its digits."""
    return simplejson.dumps(value, use_decimal=True, ensure_ascii=False, separators=(",", ":"))


def format_scalar(value: Any) -> str:
    """Return a string unchanged, a number without an exponent, and any other `value` as JSON."""
    if isinstance(value, float | Decimal):
        return format_number(value)
    return value if isinstance(value, str) else encode_json(value)


def expand_style(name: str, value: Any, serialization: Serialization, style: str) -> str:
    """Return the percent-encoded RFC 6570 expansion of `value` in `style`, which is a key of `_OPERATORS`."""
    variable = quote(name, safe="")
    template = f"{{{_OPERATORS[style]}{variable}{'*' if serialization.explode else ''}}}"
    if not _OPERATORS[style]:  # the name is not written, and its first character could be read as an operator
        template, variable = template.replace(variable, "value", 1), "value"
    return uritemplate.expand(template, {variable: _to_template_value(value, serialization)})


def format_header(value: Any, serialization: Serialization) -> str:
    """Return `value` in the style `simple`, which is not percent-encoded in a header."""
    return unquote(expand_style("value", value, serialization, "simple"))


def format_query(name: str, value: Any, serialization: Serialization) -> list[str]:
    """Return the percent-encoded `name=value` pairs of a query parameter or a form field."""
    style = serialization.style
    if style == "deepObject" and not serialization.media_type:
        return list(_iter_deep_pairs(quote(name, safe=""), value))
    if style is None and isinstance(value, dict):
        value = encode_json(value)
    pairs = list(filter(None, expand_style(name, value, serialization, "form").split("&")))
    # A comma within a value is percent-encoded, so each literal one is a delimiter.
    return [pair.replace(",", _DELIMITERS[style]) for pair in pairs] if style in _DELIMITERS else pairs


def _to_template_value(value: Any, serialization: Serialization) -> Any:
    if serialization.media_type and is_json_media_type(serialization.media_type):
        return encode_json(value)
    if isinstance(value, dict):  # as pairs, because the library would sort a dict
        return [(key, format_scalar(item)) for key, item in value.items() if item is not None]
    if isinstance(value, list):
        return [format_scalar(item) for item in value if item is not None]
    return format_scalar(value)


def _iter_deep_pairs(prefix: str, value: Any) -> Iterator[str]:
    """OpenAPI defines one level of an object. Deeper levels and lists follow the convention of Rails and PHP."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if "[" in str(key) or "]" in str(key):
                raise ValueError(f"The key {key!r} contains a bracket, which would address another field")
            yield from _iter_deep_pairs(f"{prefix}%5B{quote(str(key), safe='')}%5D", item)
    elif value is not None:
        yield f"{prefix}={quote(format_scalar(value), safe='')}"
