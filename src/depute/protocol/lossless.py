"""Finds the values that pydantic changes, without an error, when it serializes them as JSON."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime, time
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationError, SchemaSerializer, core_schema, to_json

_EXACT_TYPES = frozenset({str, int, bool, type(None)})
_SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)
_ANY_SERIALIZER = SchemaSerializer(core_schema.any_schema())

type BytesRule = Literal["allow", "reject", "reject_text"]
"""`reject_text` rejects only bytes that were written as their own text, and so not as the base64 of a `File`."""
type _Path = tuple[str | int, ...]


class LossyValue(ValueError):
    """A value has no JSON form that equals it. The message names the field and the cause, but never the value."""

    def __init__(self, cause: str, path: _Path = ()) -> None:
        super().__init__(f"{format_field_path(path)}: {cause}" if path else cause)
        self.cause, self.path = cause, path


def format_field_path(location: Iterable[str | int]) -> str:
    """A location in the form that `google.rpc.BadRequest` uses: `items[0].amount`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")


def has_external_flags(pattern: re.Pattern[Any]) -> bool:
    """Whether the pattern was compiled with flags that its source text does not contain."""
    try:
        return re.compile(pattern.pattern).flags != pattern.flags
    except re.PatternError:  # the text is valid only under re.VERBOSE
        return True


def convert_mapping(value: Any) -> dict[Any, Any]:
    """The serializers' `fallback`: pydantic writes no mapping but a dict, and `runtime.context` is a read-only one."""
    if not isinstance(value, Mapping):
        raise PydanticSerializationError(f"the type {type(value).__name__} has no JSON form")
    return dict(value)


def dump_plain(value: Any, adapter: TypeAdapter[Any] | None = None, *, round_trip: bool = False) -> Any:
    """The value with its models as dicts, keyed as in its JSON, and its scalars unconverted."""
    serializer = adapter.serializer if adapter else _ANY_SERIALIZER
    try:
        return serializer.to_python(value, by_alias=True, round_trip=round_trip, warnings=False)
    except TypeError:  # a set of models, whose dicts are not hashable
        return serializer.to_python(value, mode="json", by_alias=True, round_trip=round_trip, warnings=False)


def check_lossless(value: Any, data: Any, *, round_trip: bool = False, bytes_rule: BytesRule = "reject") -> None:
    """Raises LossyValue if `data`, the parsed JSON of `value`, has lost information.

    `round_trip` must be what the serializer was given.
    """
    if isinstance(value, dict) and isinstance(data, dict):
        if len(value) > len(data) and len(_ANY_SERIALIZER.to_python(dict.fromkeys(value), mode="json")) < len(value):
            raise LossyValue("two keys are equal as JSON strings; use keys of one type")
        if _EXACT_TYPES.issuperset(map(type, value.values())):
            return None
        is_aligned = len(value) == len(data)
        pairs = (
            zip(data, value.values(), strict=True)
            if is_aligned
            else ((key, value[key]) for key in data if key in value)
        )
    elif isinstance(value, _SEQUENCE_TYPES) and isinstance(data, list):
        if len(value) != len(data) or _EXACT_TYPES.issuperset(map(type, value)):
            return None
        # A set that `dump_plain` has copied may iterate in another order than `data`.
        if isinstance(value, set | frozenset) and (error := locate_unserializable(dump_plain(list(value)))):
            raise error
        pairs = enumerate(value)  # type: ignore[assignment]
    elif (isinstance(value, BaseModel) or is_dataclass(value)) and not isinstance(value, type):
        plain = dump_plain(value, round_trip=round_trip)
        try:
            return check_lossless(plain, data, round_trip=round_trip, bytes_rule="reject_text")
        except LossyValue:  # the dump of a `Base64Bytes` field is bytes too, so the declarations decide
            if bytes_rule != "allow" and _has_undeclared_bytes(value):
                raise
        return check_lossless(plain, data, round_trip=round_trip, bytes_rule="allow")
    elif isinstance(value, Mapping) and isinstance(data, dict):
        return check_lossless(dict(value), data, round_trip=round_trip, bytes_rule=bytes_rule)
    else:
        return _check_scalar(value, data, bytes_rule)
    for key, item in pairs:
        if type(item) not in _EXACT_TYPES and (type(item) is not float or data[key] is None):
            try:
                check_lossless(item, data[key], round_trip=round_trip, bytes_rule=bytes_rule)
            except LossyValue as inner:
                raise LossyValue(inner.cause, (key, *inner.path)) from None
    return None


def _has_undeclared_bytes(value: Any, annotation: Any = Any) -> bool:
    """Whether `value` holds bytes in a field, such as one of type `Any`, that would not read them back as bytes."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, _SEQUENCE_TYPES):
        return any(_has_undeclared_bytes(item, annotation) for item in value)
    if isinstance(value, BaseModel):
        annotations = {name: field.annotation for name, field in type(value).model_fields.items()}
        return any(_has_undeclared_bytes(item, annotations.get(name)) for name, item in value)
    if is_dataclass(value):
        return any(_has_undeclared_bytes(getattr(value, field.name), field.type) for field in fields(value))
    return isinstance(value, bytes | bytearray) and "bytes" not in str(annotation).lower()


def _check_scalar(value: Any, data: Any, bytes_rule: BytesRule) -> None:
    if isinstance(value, float):
        if data is None and not math.isfinite(value):
            raise LossyValue(f"JSON has no number {value}; use None or a string")
    elif isinstance(value, bytes | bytearray):
        if bytes_rule == "reject" or (bytes_rule == "reject_text" and value and data == value.decode(errors="replace")):
            raise LossyValue("bytes have no JSON form; use `File`, or a model with a `Base64Bytes` field")
    elif isinstance(value, datetime | time):
        if isinstance(data, str) and (offset := value.utcoffset()) and offset.total_seconds() % 60:
            raise LossyValue("a UTC offset with seconds would be rounded; convert the value to UTC")
    elif isinstance(value, re.Pattern):
        if data == value.pattern and has_external_flags(value):
            raise LossyValue("the flags of a compiled pattern would be dropped; write them inline, as in (?i)")
    elif hasattr(value, "get_secret_value") and data == "**********":
        raise LossyValue("a secret would arrive as stars; pass its value if it may be stored with the task")


def locate_unserializable(value: Any, path: _Path = ()) -> LossyValue | None:
    """The error for the first scalar of a `dump_plain` value that cannot be serialized, or None."""
    if isinstance(value, (Mapping, *_SEQUENCE_TYPES)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            step = key if isinstance(key, int) else str(key).encode(errors="replace").decode()
            if error := locate_unserializable(key, path) or locate_unserializable(item, (*path, step)):
                return error
        return None
    try:
        _check_scalar(value, None, "allow")
        if not isinstance(value, Iterator):  # serializing would exhaust it
            to_json(value, bytes_mode="base64")
    except LossyValue as error:
        return LossyValue(error.cause, path)
    except ValueError:
        subject = "a string with a lone surrogate" if isinstance(value, str) else f"the type {type(value).__name__}"
        return LossyValue(f"{subject} has no JSON form", path)
    return None
