"""A CRC-32 at the end of a stored JSON document, written as whitespace so that the document remains valid JSON.

Documents of format 1 have no checksum, and end in a bracket.
"""

from itertools import product
from zlib import crc32

_DIGITS = b" \t\n\r"
_DIGITS_BY_BYTE = [bytes(digits) for digits in product(_DIGITS, repeat=4)]
_CHECKSUM_BYTES = 16


def append_checksum(document: bytes) -> bytes:
    """Return the JSON `document` followed by its checksum."""
    return document + _compute_checksum(document)


def get_checksum(stored: bytes) -> bytes:
    """Return the checksum at the end of `stored`, which is empty if it has none."""
    return stored[-_CHECKSUM_BYTES:] if stored and stored[-1] in _DIGITS else b""


def has_wrong_checksum(stored: bytes) -> bool:
    """Whether `stored` ends in a checksum that does not match the document before it."""
    checksum = get_checksum(stored)
    return bool(checksum) and checksum != _compute_checksum(memoryview(stored)[:-_CHECKSUM_BYTES])


def _compute_checksum(document: bytes | memoryview) -> bytes:
    first, second, third, fourth = crc32(document).to_bytes(4)
    return _DIGITS_BY_BYTE[first] + _DIGITS_BY_BYTE[second] + _DIGITS_BY_BYTE[third] + _DIGITS_BY_BYTE[fourth]
