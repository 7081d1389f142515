"""Validates a skill's return value, and serializes it as the parts of an artifact."""

import asyncio
import re
from functools import partial
from typing import Any

from pydantic import EncodedBytes, EncodedStr, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError, SchemaSerializer, SchemaValidator, core_schema, from_json, to_json

from depute.offloading import run_offloaded, yield_gil
from depute.options import NESTING_HARD_LIMIT
from depute.protocol.base import Json, to_data
from depute.protocol.errors import MAX_VIOLATIONS, TooLarge, format_field_path, list_validation_errors
from depute.protocol.files import File
from depute.protocol.json_limits import check_json_limits
from depute.protocol.lossless import (
    BytesRule,
    LossyValue,
    check_lossless,
    convert_mapping,
    dump_plain,
    locate_unserializable,
)
from depute.protocol.models import Artifact, Chunk, Message, Part
from depute.protocol.schemas import transform_schema
from depute.skills.aliases import contains_type
from depute.skills.schema import SchemaChecker, generate_schema, iterate_core_nodes

_EXACT_NODE_TYPES = frozenset(
    {"none", "bool", "int", "float", "str", "decimal", "date", "uuid", "list", "nullable", "union", "default"}
    | {"model", "model-fields", "model-field", "dataclass", "dataclass-args", "dataclass-field", "computed-field"}
    | {"typed-dict", "typed-dict-field", "definitions", "definition-ref", "literal", "tagged-union"}
)
_MIN_OFFLOADED_ITEMS = 10_000
_NOT_FINITE = re.compile(rb"null|NaN|Infinity")
"""What a float that JSON cannot hold may have been written as."""
_USER_ERROR_TYPES = ("value_error", "assertion_error")


class InvalidResult(ValueError):
    """A skill returned a value that does not match its annotation, or that JSON cannot represent.

    The message names the field and the cause but never the value, so it is safe to send to the caller.
    """


class ResultSerializer:
    """Serializes the results of a skill whose return type is `annotation`.

    With `raw`, or if the type contains A2A's own types, there is no schema and any JSON value is accepted.
    """

    def __init__(self, annotation: Any, *, raw: bool = False) -> None:
        raw = raw or contains_type(annotation, (Artifact, Chunk, Message))
        self._adapter: TypeAdapter[Any] = TypeAdapter(Any if raw else annotation)
        self._checker = SchemaChecker(generate_schema(self._adapter, "serialization"), mask="The value")
        # Pydantic writes NaN as null by default, and an iterator cannot be read a second time to find it.
        is_class = self._adapter.core_schema["type"] in ("model", "dataclass", "definitions")
        constants = SchemaSerializer(self._adapter.core_schema, {"ser_json_inf_nan": "constants"})
        self._serializer = self._adapter.serializer if is_class else constants
        self._is_untyped = self._adapter.core_schema["type"] == "any"
        self._passes_text = "serialization" not in self._adapter.core_schema
        self._bytes_rule: BytesRule = "allow" if b"base64" in to_json(self._checker.schema) else "reject_text"
        nodes = list(iterate_core_nodes(self._adapter.core_schema))
        self._validator = self._adapter.validator
        if any(map(_get_encoding, nodes)):
            self._validator = SchemaValidator(transform_schema(self._adapter.core_schema, _require_encoded_input))
        self._has_floats = any(node["type"] == "float" for node in nodes)
        self._is_exact = all(map(_is_exact_node, nodes))
        self.schema: Json | None = None if raw else self._checker.schema

    def to_parts(self, returned: Any, media_type: str) -> list[Part]:
        """Convert `returned` to parts. Raises InvalidResult if it does not match the type or would not round-trip."""
        try:
            value = self._validator.validate_python(returned)
            if type(value) is str and self._passes_text:
                value.encode()  # a lone surrogate could not be stored
                return [Part(text=value)]
            if isinstance(value, File):
                return [value.to_part()]
            if isinstance(value, list) and value and all(isinstance(item, File) for item in value):
                return [file.to_part() for file in value]
            data = self._serialize_value(value)
        except ValidationError as error:
            raise InvalidResult(_describe_validation_error(error)) from error
        except UnicodeEncodeError as error:
            raise InvalidResult("a string with a lone surrogate has no JSON form") from error
        except (LossyValue, TooLarge) as error:
            raise InvalidResult(str(error)) from error
        return [Part(data=data, media_type=None if self.schema is None else media_type)]

    def offload_conversion(self, returned: Any, media_type: str) -> asyncio.Future[list[Part]] | None:
        """Begin `to_parts` for a long list, or return None. Later changes to `returned` do not reach the result."""
        if not (type(returned) is list and len(returned) > _MIN_OFFLOADED_ITEMS and self._is_exact):
            return None
        try:
            value = self._validator.validate_python(returned)
            raw = self._serializer.to_json(value, by_alias=True, warnings="error")
        except ValueError:  # `to_parts` explains it
            return None
        if not isinstance(value, list) or isinstance(value[0], File) or (self._has_floats and _NOT_FINITE.search(raw)):
            return None
        return run_offloaded(partial(self._parse_exact_result, raw, media_type))

    def _parse_exact_result(self, raw: bytes, media_type: str) -> list[Part]:
        try:
            check_json_limits(raw, len(raw), NESTING_HARD_LIMIT)
            yield_gil()
            data = from_json(raw, allow_inf_nan=False)
        except (TooLarge, ValueError) as error:
            raise InvalidResult(str(error)) from error
        yield_gil()
        if not self._checker.accepts(data):
            raise InvalidResult(_join_violations(self._checker.find_violations(data)))
        return [Part(data=data, media_type=media_type)]

    def _serialize_value(self, value: Any) -> Any:
        try:
            raw = self._serializer.to_json(value, by_alias=True, warnings="error", fallback=convert_mapping)
        except ValueError as error:
            raise InvalidResult(self._explain_failure(value)) from error
        check_json_limits(raw, len(raw), NESTING_HARD_LIMIT)  # a deeper result could not be loaded from the store
        try:
            data = from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            located = locate_unserializable(dump_plain(value, self._adapter))
            raise located or LossyValue("JSON cannot hold NaN, infinity or an integer this long") from error
        if not self._is_exact or (self._has_floats and b"null" in raw):
            plain = value if self._is_untyped else dump_plain(value, self._adapter)
            check_lossless(plain, data, bytes_rule=self._bytes_rule)
        # Pydantic does not revalidate a model instance, so the serialized data is validated too.
        if not self._checker.accepts(data):
            raise InvalidResult(_join_violations(self._checker.find_violations(data)))
        return data

    def _explain_failure(self, value: Any) -> str:
        """Pydantic's own message names no field, and may quote the value."""
        try:
            if error := locate_unserializable(dump_plain(value, self._adapter)):
                return str(error)
            data = from_json(self._adapter.serializer.to_json(value, by_alias=True, warnings=False))
        except ValueError, RecursionError:
            return "a serializer raised an exception, or the value contains itself or undecodable bytes"
        if self._checker.accepts(data):
            return "a field holds a value of another type than it declares"
        return _join_violations(self._checker.find_violations(data))


def _is_exact_node(node: Json) -> bool:
    """Whether serializing this core schema node can lose nothing but a non-finite float, which it writes as null."""
    extra = node.get("extra_behavior") or node.get("config", {}).get("extra_fields_behavior")
    return node["type"] in _EXACT_NODE_TYPES and "serialization" not in node and extra != "allow"


def _get_encoding(node: Json) -> EncodedBytes | EncodedStr | None:
    """Return the annotation of a core schema node that decodes its input, as `Base64Bytes` does."""
    owner = getattr(node["function"]["function"], "__self__", None) if node.get("type") == "function-after" else None
    return owner if isinstance(owner, EncodedBytes | EncodedStr) else None


def _require_encoded_input(node: Json) -> Json:
    """Pydantic's decoder discards every byte outside its alphabet, so raw content would be lost without an error."""
    if (encoding := _get_encoding(node)) is None:
        return node

    def check_encoded(value: str | bytes) -> str | bytes:
        data = b"".join((value.encode() if isinstance(value, str) else value).splitlines())
        if b"".join(encoding.encoder.encode(encoding.encoder.decode(data)).splitlines()) != data:
            raise PydanticCustomError("not_encoded", "Pydantic decodes this type, so return it encoded or use `File`")
        return value

    return node | {"schema": core_schema.no_info_after_validator_function(check_encoded, node["schema"])}


def check_raw_result(result: Artifact | Chunk | Message) -> None:
    """Raises InvalidResult if a data part of an A2A object that a skill built itself would not arrive equal."""
    for part in (result.artifact if isinstance(result, Chunk) else result).parts:
        try:
            to_data(part.data if part.has_data else None)
        except ValueError as error:
            raise InvalidResult(str(error) if isinstance(error, LossyValue) else "a data part is not JSON") from error


def _join_violations(violations: dict[str, str]) -> str:
    return "; ".join(f"{field}: {cause}" if field else cause for field, cause in violations.items())


def _describe_validation_error(error: ValidationError) -> str:
    """The message of a user's validator may quote a secret, so it goes only to the log."""
    violations = {
        format_field_path(detail["loc"]): "A validator rejected it"
        if detail["type"] in _USER_ERROR_TYPES
        else detail["msg"]
        for detail in list_validation_errors(error)[:MAX_VIOLATIONS]
    }
    return _join_violations(violations)
