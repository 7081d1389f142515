"""Converts validated JSON arguments to the values that are sent: exact numbers and files."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from depute.openapi.description import NUMBER_TEXT_SCHEMA
from depute.protocol.base import Json
from depute.protocol.errors import get_violations
from depute.protocol.files import FILE_FORMAT, File
from depute.protocol.lossless import LossyValue

_NUMBER_TEXT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_EXACT_DIGITS = 15

type _Converter = Callable[[Any, list[Json]], Any]
"""Takes a value and the schemas that may describe it, and returns its replacement. Raises ValueError to reject it."""


def convert_numbers(data: Json, schema: Json, *, rejects_rounded: bool) -> Json:
    """Return `data` with a `Decimal` for each string that stands for a number. Raises `LossyValue`.

    Args:
        rejects_rounded: Whether to reject a float with more digits than a JSON parser is certain to have kept.
    """

    def convert_number(value: Any, branches: list[Json]) -> Any:
        if isinstance(value, str) and NUMBER_TEXT_SCHEMA in branches and not _accepts_text(value, branches):
            if not _NUMBER_TEXT.fullmatch(value):
                raise ValueError("Write a number like 1234.50, with no unit or separator")
            return Decimal(value)
        if not isinstance(value, float):
            return value
        numbers = [branch for branch in branches if _has_type(branch, "number")]
        if not numbers and value.is_integer() and any(_has_type(branch, "integer") for branch in branches):
            if abs(value) >= 2**53:
                raise ValueError("This number may have been rounded on the way; send it without a point or exponent")
            return int(value)
        is_decimal = numbers and not any(branch.get("format") in ("float", "double") for branch in numbers)
        if rejects_rounded and is_decimal and len(Decimal(repr(value)).normalize().as_tuple().digits) > _EXACT_DIGITS:
            raise ValueError("This number may have been rounded on the way; send it as a string")
        return value

    return dict(_convert_value(data, [schema], schema.get("$defs", {}), convert_number))


def convert_files(data: Json, schema: Json) -> Json:
    """Return `data` with a `File` for each object that stands for one. Raises `LossyValue`."""

    def convert_file(value: Any, branches: list[Json]) -> Any:
        if not (isinstance(value, dict) and any(branch.get("format") == FILE_FORMAT for branch in branches)):
            return value
        try:
            return File.model_validate(value)
        except ValidationError as error:
            raise ValueError("; ".join(get_violations(error).values())) from None

    return dict(_convert_value(data, [schema], schema.get("$defs", {}), convert_file))


def _convert_value(value: Any, schemas: list[Json], definitions: Json, convert: _Converter) -> Any:
    if not schemas:
        return value
    results: dict[int, bool] = {}
    branches: list[Json] = []
    for schema in schemas:
        _collect_branches(schema, value, definitions, results, branches)
    try:
        value = convert(value, branches)
    except ValueError as error:
        raise LossyValue(str(error)) from None

    def convert_member(key: str | int, member: Any) -> Any:
        member_schemas = [schema for branch in branches for schema in _list_member_schemas(branch, key)]
        try:
            return _convert_value(member, member_schemas, definitions, convert)
        except LossyValue as error:
            raise LossyValue(error.cause, (key, *error.path)) from None

    if isinstance(value, dict):
        return {key: convert_member(key, member) for key, member in value.items()}
    return [convert_member(*entry) for entry in enumerate(value)] if isinstance(value, list) else value


def _collect_branches(
    schema: Json, value: Any, definitions: Json, results: dict[int, bool], branches: list[Json]
) -> bool:
    """Add `schema` and what it includes to `branches`, unless `value` is evidently another alternative of a union."""
    if id(schema) in results:
        return results[id(schema)]
    results[id(schema)] = not (isinstance(value, dict) and _contradicts_object(schema, value))
    conjuncts = list(schema.get("allOf", ()))
    if "$ref" in schema:
        conjuncts.append(definitions.get(schema["$ref"].rpartition("/")[2], {}))
    previous_count = len(branches)
    if results[id(schema)] and all(
        _collect_branches(item, value, definitions, results, branches) for item in conjuncts
    ):
        branches.append(schema)
        for alternative in schema.get("anyOf", ()):
            _collect_branches(alternative, value, definitions, results, branches)
        return True
    for branch in branches[previous_count:]:  # another alternative may include the same schemas
        del results[id(branch)]
    del branches[previous_count:]
    results[id(schema)] = False
    return False


def _contradicts_object(schema: Json, value: Json) -> bool:
    return any(name not in value for name in schema.get("required", ())) or any(
        name in value and not _is_listed(value[name], field) for name, field in schema.get("properties", {}).items()
    )


def _list_member_schemas(schema: Json, key: str | int) -> list[Json]:
    if isinstance(key, int):
        members = schema.get("prefixItems", [])[key : key + 1] or [schema.get("items")]
    elif key in schema.get("properties", ()):
        members = [schema["properties"][key]]
    else:
        members = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")]
    return [member for member in members if isinstance(member, dict)]


def _accepts_text(text: str, branches: list[Json]) -> bool:
    return any(
        branch != NUMBER_TEXT_SCHEMA
        and (_has_type(branch, "string") or branch.keys() & {"enum", "const"})
        and _is_listed(text, branch)
        for branch in branches
    )


def _is_listed(value: Any, schema: Json) -> bool:
    return value in schema.get("enum", [value]) and value == schema.get("const", value)


def _has_type(schema: Json, name: str) -> bool:
    types = schema.get("type", ())
    return types == name if isinstance(types, str) else name in types
