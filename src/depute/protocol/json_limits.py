"""Checks the size and depth of JSON before parsing, since the parsed objects use up to 50 times the memory."""

import re
from array import array
from itertools import accumulate
from typing import Any

from pydantic_core import from_json, to_json

from depute.offloading import yield_gil
from depute.options import DEFAULT_MAX_JSON_VALUES, DEFAULT_MAX_NESTING, NESTING_HARD_LIMIT
from depute.protocol.errors import ParseError, TooLarge

MAX_DATA_NESTING = DEFAULT_MAX_NESTING - 4
"""The depth that remains for a part's data below the request, its message, the list of parts and the part."""
MAX_RESPONSE_NESTING = NESTING_HARD_LIMIT + 16
"""Includes the levels of the task around the data. A stored task can be parsed up to 200 levels deep."""

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NORMALIZED_DIGITS = bytes.maketrans(b"123456789E", b"000000000e")
_LONG_EXPONENT = re.compile(rb"e000+(?![^\s,\]}])")
_BLOCK_BYTES = 256 * 1024


def check_json_limits(text: bytes, max_values: int, max_depth: int, *, envelope: int = 0) -> None:
    """Raise TooLarge if the JSON `text` has more than `max_values` values or `max_depth` levels.

    Each comma and opening bracket outside a string counts as a value. The outer `envelope` levels are not counted.
    """
    if len(text) <= max_values and text.count(b"{") + text.count(b"[") <= max_depth:
        return
    if b"\\" in text:  # searching for one byte is ten times faster than for two
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = text.translate(None, _NON_STRUCTURAL_BYTES)
    value_count = depth = in_string = 0
    for start in range(0, len(structure), _BLOCK_BYTES):
        segments = structure[start : start + _BLOCK_BYTES].replace(b'""', b"").split(b'"')
        unquoted = b"".join(segments[in_string::2])
        in_string = (in_string + len(segments) - 1) % 2
        value_count += len(unquoted) - unquoted.count(b"]") - unquoted.count(b"}")
        if value_count > max_values:
            raise TooLarge(f"The JSON is over the limit of {max_values} values.")
        depths = list(accumulate(array("b", unquoted.translate(_DEPTH_DELTAS, b",")), initial=depth))
        if max(depths) > max_depth + envelope:
            raise TooLarge(f"The JSON is nested beyond the limit of {max_depth} levels.")
        if (depth := depths[-1]) < 0:  # malformed JSON, which the parser reports
            return


def parse_json(body: bytes, max_values: int, max_depth: int, *, envelope: int = 0) -> Any:
    """Parse `body` within the limits of `check_json_limits`. Raises ParseError or TooLarge."""
    check_json_limits(body, max_values, max_depth, envelope=envelope)
    yield_gil()
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ParseError(f"The body is not JSON: {error}") from None
    yield_gil()
    # The parser reads 1e999 as infinity, which would be stored as null.
    if _may_overflow(body) and to_json(data) != to_json(data, inf_nan_mode="null"):
        raise ParseError("The body holds a number that is too large for a double.")
    return data


def _may_overflow(body: bytes) -> bool:
    normalized = body.translate(_NORMALIZED_DIGITS, b"+")
    return b"0" * 200 in normalized or _LONG_EXPONENT.search(normalized) is not None


def parse_json_text(text: str, text_count: int = 1) -> Any:
    """Parse a caller's `text` as JSON. Raises ParseError if it is malformed or exceeds the default limits.

    The limit on values is divided among `text_count` texts.
    """
    try:
        return parse_json(text.encode(errors="surrogatepass"), DEFAULT_MAX_JSON_VALUES // text_count, MAX_DATA_NESTING)
    except TooLarge as error:
        raise ParseError(str(error)) from None
