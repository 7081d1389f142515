"""Converts the parts of a completed task to Python values."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.files import File
from depute.protocol.models import Part, Task, is_data_as_text

FALLBACK_METADATA = {DELEGATION_URI: {"retells": True}}
"""Marks a text part that is no content: a copy of the data for text-only callers, or a withdrawn artifact."""


def get_artifact_parts(task: Task) -> list[list[Part]]:
    """Return the content parts of each artifact that has any."""
    groups = ([part for part in artifact.parts if not _is_fallback(part)] for artifact in task.artifacts or ())
    return [parts for parts in groups if parts]


def get_result_parts(task: Task) -> list[list[Part]]:
    """Return the parts of each artifact or, if there is none, of the status message."""
    return get_artifact_parts(task) or ([task.status.message.parts] if task.status.message else [])


def combine_values(values: list[Any]) -> Any:
    """Return None for no value, the value itself for one, and the list for several."""
    return values[0] if len(values) == 1 else values or None


def get_parts_value(parts: Sequence[Part]) -> Any:
    """Return all the content of `parts`: one value, or a list in their order. Chunks of text are joined."""
    if all(part.text is not None for part in parts):
        return "".join(part.text or "" for part in parts)
    return combine_values([get_part_value(part) for part in remove_repeated_text(parts)])


def get_data_value(parts: Sequence[Part]) -> Any:
    """As `get_parts_value`, but without the text if `parts` has data."""
    return get_parts_value(
        [part for part in parts if part.text is None] if any(part.has_data for part in parts) else parts
    )


def get_part_value(part: Part) -> Any:
    """Return the text, data or file in `part`."""
    if part.text is not None:
        return part.text
    return part.data if part.has_data else File.from_part(part)


def remove_repeated_text(parts: Sequence[Part]) -> Sequence[Part]:
    """Return `parts` without the text that only repeats a data part. Adjacent text beside data is joined."""
    data_values = [part.data for part in parts if part.has_data]
    if len(data_values) in (0, len(parts)):
        return parts
    remaining: list[Part] = []
    for is_text, group in groupby(parts, key=lambda part: part.text is not None):
        if not is_text:
            remaining += group
            continue
        text = "".join(part.text or "" for part in group if not _is_fallback(part))
        if text.strip() and not any(is_data_as_text(text, data) for data in data_values):
            remaining.append(Part(text=text))
    return remaining


def parse_json_text(value: Any) -> Any:
    """Return the object or array that `value` holds as JSON text, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


def _is_fallback(part: Part) -> bool:
    info = part.metadata and part.metadata.get(DELEGATION_URI)
    return isinstance(info, dict) and bool(info.get("retells"))
