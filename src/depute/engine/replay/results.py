"""The values and exceptions of runtime calls, as journal entries hold them.

The first run receives the decoded form too, so it cannot depend on anything that a replay would lack.
"""

import re
import typing
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import ConfigDict, PydanticUserError, TypeAdapter
from pydantic_core import from_json, to_json

from depute.engine.log.events import JournalEntry
from depute.engine.replay.objects import ObjectEncoder, build_exception, decode_object, find_class, get_class_path
from depute.errors import DeputeError
from depute.protocol.models import Task
from depute.remote.errors import TaskError

_SCALAR_TYPE_PATHS: dict[type, str] = {
    type(None): "builtins:object",
    **{kind: get_class_path(kind) for kind in (bool, int, str)},
}
_OBJECT_TYPE_PATH = "<object>"
"""The `value_type` of a value in the form of `ObjectEncoder`."""
_UTC_OFFSET = re.compile(rb':\d\d(?:\.\d+)?(?:[+-]\d\d:\d\d|Z)"')


class EncodedResult(NamedTuple):
    """A result's JSON form, the path of its class, and the copy that was decoded from them."""

    value: Any
    value_type: str | None
    decoded: Any


def get_function_name(function: Any) -> str:
    """Return the qualified name of `function`, of the function that a partial wraps, or of a callable's class."""
    function = getattr(function, "func", function)  # a partial
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def encode_value(function: Callable[..., Any], value: Any) -> EncodedResult:
    """Encode a step's return value as its function's annotation, or else as the value's own type.

    Raises:
        DeputeError: The decoded value would not equal `value`.
    """
    if (value_type := _SCALAR_TYPE_PATHS.get(type(value))) and _is_trivially_storable(value):
        return EncodedResult(value, value_type, value)
    for declared in (_get_return_annotation(function), None):
        try:
            kind: Any = declared or type(value)
            adapter = _get_adapter(kind)
            raw = adapter.dump_json(value, warnings="error", round_trip=True, by_alias=True)
            if (decoded := adapter.validate_json(raw, by_name=True)) == value:
                if _UTC_OFFSET.search(raw) and (zoned := _encode_with_time_zones(value)):
                    return zoned
                return EncodedResult(from_json(raw), None if declared else get_class_path(type(value)), decoded)
        except ValueError, TypeError, PydanticUserError:
            continue
    raise DeputeError(
        f"The step {get_function_name(function)} ran, but its {type(value).__name__} cannot be journaled and read "
        "back the same. Annotate what it returns, using JSON types, dates, Decimal or pydantic models."
    )


def _encode_with_time_zones(value: Any) -> EncodedResult | None:
    """JSON keeps only the UTC offset of a `datetime`, with which arithmetic would ignore daylight saving time."""
    encoder = ObjectEncoder(is_size_limited=False)
    data = encoder.encode(value)
    if encoder.has_time_zones and not encoder.is_lossy:
        with suppress(Exception):  # an object's own `__setstate__` may raise anything
            if (decoded := decode_object(data, encoder.classes)) == value:
                return EncodedResult(data, _OBJECT_TYPE_PATH, decoded)
    return None


def _is_trivially_storable(value: str | int | None) -> bool:
    return value.isascii() if isinstance(value, str) else abs(value or 0) < 2**63


def decode_value(function: Callable[..., Any], entry: JournalEntry, classes: Iterable[type]) -> Any:
    """Decode the value in `entry` as its stored type, or else by the return annotation of `function`."""
    if entry.value_type == _OBJECT_TYPE_PATH:
        return decode_object(entry.value, classes)
    kind = find_class(entry.value_type, classes) if entry.value_type else _get_return_annotation(function)
    return _get_adapter(kind).validate_json(to_json(entry.value), by_name=True)


def encode_error(error: BaseException) -> EncodedResult:
    """Encode an exception. One that cannot be decoded again is replaced by a DeputeError that names its class."""
    encoder = ObjectEncoder()
    try:
        decoded = decode_object(data := encoder.encode(error), encoder.classes)
        str(decoded)
        return EncodedResult(data, None, decoded.with_traceback(error.__traceback__))
    except Exception:
        rejection = DeputeError(
            f"A step raised {get_class_path(type(error))}, which cannot be journaled and raised again in a replay. "
            "Catch it inside the step, and return a value or raise another exception."
        )
        encoded = encode_error(rejection)
        encoded.decoded.__cause__ = error
        return encoded


def decode_error(entry: JournalEntry, classes: Iterable[type] = ()) -> BaseException:
    """Rebuild the exception in `entry`. `classes` are candidates for types that cannot be imported."""
    if entry.value_type is None:
        error: BaseException = decode_object(entry.value, classes)
        return error
    kind, (args, attributes) = find_class(entry.value_type, classes), entry.value  # format 1
    if issubclass(kind, TaskError):
        return typing.cast(TaskError, kind(Task.model_validate(attributes["task"])))
    return build_exception(kind, args, attributes)


def _get_return_annotation(function: Callable[..., Any]) -> Any:
    function = getattr(function, "func", function)
    # Any of its annotations may name something that is imported only for type checkers.
    declared = get_annotations(function, format=Format.FORWARDREF).get("return")
    if isinstance(declared, str):
        declared = typing.get_type_hints(function, format=Format.FORWARDREF).get("return")
    return None if isinstance(declared, ForwardRef) else declared


@lru_cache(maxsize=1024)
def _get_adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(kind, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
    except PydanticUserError:  # models and dataclasses have their own config
        return TypeAdapter(kind)
