"""Parsers and default values for options that `Settings`, the client and the CLI share.

This module is separate from `settings` so that clients do not pay the import time of pydantic-settings.
"""

import re
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

EMBEDDING_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
"""The files that a local embedding model's directory must contain."""

DEFAULT_MAX_JSON_VALUES = 1_000_000
DEFAULT_MAX_NESTING = 32
"""Protobuf has a recursion limit of 100 messages, and uses three for each level of JSON objects."""
NESTING_HARD_LIMIT = 128
"""The upper bound of the `max_nesting` option."""

MAX_TURNS = 10
"""The default limit on model turns in one planning loop."""
MAX_TOKENS = 200_000
"""The default limit on input and output tokens in one planning loop."""

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: str | float | timedelta) -> float:
    """Return `value` in seconds. It is a number of seconds, a timedelta, or text such as `90`, `15m`, `12h` or `30d`.

    Raises:
        ValueError: `value` is text in any other format.
    """
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", value.strip().lower()):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    raise ValueError(f"{value!r} is not a duration; use a number and a unit, such as 90s, 15m, 12h or 30d")


def parse_embeddings(value: str) -> str:
    """Return `hub`, `off`, or the absolute path of the embedding model's directory.

    Raises:
        ValueError: `value` is neither keyword, nor a directory that contains `EMBEDDING_FILES`.
    """
    if (keyword := value.strip().lower()) in ("hub", "off"):
        return keyword
    directory = Path(value.strip()).expanduser()
    if missing_files := [name for name in EMBEDDING_FILES if not (directory / name).is_file()]:
        raise ValueError(f"{value!r} is not hub, off, or a directory with {' and '.join(missing_files)}")
    return str(directory.resolve())


def parse_url(value: str) -> str:
    """Return `value` as a base URL, without a trailing slash or a fragment (which console links have).

    Raises:
        ValueError: `value` is not an http or https URL with a host and a valid port.
    """
    url = value.partition("#")[0].strip().rstrip("/")
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{value!r} is not a valid URL; use an http or https URL such as http://127.0.0.1:8000")
    return url
