"""Converts values to text for a user or a model."""

from typing import Any

from pydantic_core import to_json

_DEFAULT_MAX_LENGTH = 300


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def truncate_text(value: Any, max_length: int = _DEFAULT_MAX_LENGTH) -> str:
    """Return `value` as text, truncated to `max_length` characters and followed by the count of omitted ones."""
    text = to_text(value)
    if len(text) <= max_length:
        return text
    return f"{text[:max_length]} [and {len(text) - max_length:,} more characters]"
