"""Generates the published JSON Schema of a Python type, and validates data against it."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter
from typing import Any

import jsonschema_rs
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import SchemaValidator, core_schema, to_json

from depute.offloading import yield_gil
from depute.protocol.base import Json
from depute.protocol.errors import (
    MAX_VIOLATIONS,
    InvalidParams,
    format_field_path,
    get_violations,
    list_validation_errors,
)
from depute.protocol.files import FILE_FORMAT
from depute.protocol.lossless import dump_plain, has_external_flags
from depute.protocol.schemas import SchemaSize, measure_schema, transform_schema
from depute.skills.aliases import inline_aliases
from depute.skills.unique_keys import NON_SCHEMA_KEYS, may_convert_keys, require_unique_keys

# A double holds 15 digits exactly. With more, the sender's or our JSON parser may have rounded.
_EXACT_DIGITS = 15
_NORMALIZED_DIGITS = bytes.maketrans(b"123456789.", b"0000000000")
_DATE_MESSAGE = "Write the date as YYYY-MM-DD"
_UNKNOWN_FIELD_MESSAGE = "Unknown field"
_MESSAGE_OVERRIDES = {
    "decimal_parsing": "Write a number like 1234.50, with no unit or separator",
    "float_parsing": "Write a number like 1234.5, with no unit or separator",
    "int_parsing": "Write a whole number like 1234, with no unit or separator",
    "extra_forbidden": _UNKNOWN_FIELD_MESSAGE,
}
"""Replaces the pydantic messages that do not state the expected format."""
_FILE_MESSAGE = "Give a file: an object with `content` in base64 or a `url`, which in Python is `File.from_path(...)`"
_MAX_FULL_REPORT_COST = 500_000
"""Above this product of schema values and data bytes, only the first violation is reported.

Each keyword may fail on each value, and every error holds a copy of both.
"""
_RECORD_TYPES = ("model", "dataclass", "typed-dict", "definition-ref")
_FAIL_FAST_VALUE_COUNT = 10_000
"""Above this number of values, validation stops at a collection's first error. Each error uses about 500 bytes."""
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_UNION_MESSAGE = "It matches none of the alternatives that the schema allows"
_INLINE_FLAGS = re.compile(r"(?<!\\)\(\?[a-zA-Z-]+[:)]")
_ACCESSOR_TYPES = (attrgetter,)
_ErrorKind = jsonschema_rs.ValidationErrorKind


class _SchemaGenerator(GenerateJsonSchema):
    """Omits field titles, and forbids unknown fields unless the type itself allows them."""

    forbids_extra = True

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        text: JsonSchemaValue = {"type": "string", "format": "decimal"}
        if self.mode == "serialization":
            return text
        number = next(branch for branch in super().decimal_schema(schema)["anyOf"] if branch["type"] == "number")
        return {"anyOf": [text, number]}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        result = super().str_schema(schema)
        if (pattern := schema.get("pattern")) is not None and not _is_portable(pattern, self.mode):
            # Pydantic enforces it. A JSON Schema validator would apply other rules, and refuse valid strings.
            del result["pattern"]
            result["$comment"] = f"Must match the Python regular expression {_describe_pattern(pattern)}"
        return result

    def ser_schema(self, schema: Any) -> JsonSchemaValue | None:
        """A user's serializer without a return annotation may return any JSON, whatever type it is given."""
        module = getattr(schema.get("function"), "__module__", None) or ""
        is_builtin = module.partition(".")[0] == "pydantic" or isinstance(schema.get("function"), _ACCESSOR_TYPES)
        if "function" in schema and "return_schema" not in schema and not is_builtin:
            return {"type": "string"} if schema["function"] is str else {}
        return super().ser_schema(schema)

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        result = super().datetime_schema(schema)
        if self.mode == "serialization" and "format" in result and schema.get("tz_constraint") != "aware":
            result["format"] = "iso-date-time"
        return result

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return self._forbid_extra(super().model_schema(schema), schema["cls"].model_config.get("extra") == "ignore")

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return self._forbid_extra(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return self._forbid_extra(super().typed_dict_schema(schema))

    def _forbid_extra(self, schema: JsonSchemaValue, ignores_extra: bool = False) -> JsonSchemaValue:
        if self.forbids_extra and self.mode == "validation" and "properties" in schema and not ignores_extra:
            schema.setdefault("additionalProperties", False)
        return schema

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


class _OpenSchemaGenerator(_SchemaGenerator):
    forbids_extra = False


def _is_portable(pattern: str | re.Pattern[str], mode: JsonSchemaMode) -> bool:
    """Whether JSON Schema, which has no regex flags and ASCII word characters, accepts what the pattern does."""
    text = pattern if isinstance(pattern, str) else pattern.pattern
    is_compiled = isinstance(pattern, re.Pattern)
    if _INLINE_FLAGS.search(text) or (isinstance(pattern, re.Pattern) and pattern.flags != re.UNICODE):
        return False
    return not ((is_compiled or mode == "serialization") and re.search(r"\\[wb]", text))


def _describe_pattern(pattern: str | re.Pattern[str]) -> str:
    if isinstance(pattern, str):
        return pattern
    letters = "".join(letter for letter in "aimsx" if pattern.flags & re.RegexFlag[letter.upper()])
    return f"(?{letters}){pattern.pattern}" if has_external_flags(pattern) else pattern.pattern


def _describe_keys_as_strings(definitions: Json, node: Json) -> Json:
    """Pydantic refers to the key type's own schema, which no JSON key matches if that type is numeric."""
    reference = names.get("$ref", "") if isinstance(names := node.get("propertyNames"), dict) else ""
    key_schema = definitions.get(reference.rpartition("/")[2], {})
    if key_schema.get("type") not in ("integer", "number"):
        return node
    return node | {"propertyNames": {"enum": list(map(str, key_schema["enum"]))} if "enum" in key_schema else {}}


def _apply_result_format(node: Json) -> Json:
    name = node.get("format")
    return node | {"format": _RESULT_FORMATS[name]} if isinstance(name, str) and name in _RESULT_FORMATS else node


_RESULT_FORMATS = {
    "time": "iso-time",
    "duration": "iso-duration",
    "uri": "whatwg-url",
    "email": "idn-email",
    "regex": "python-regex",
    "ipv6": "scoped-ipv6",
}
"""Pydantic writes a superset of each standard format, such as a time with no offset, which clients would reject."""
_REJECTED_FORMATS = {
    b'"format":"binary"': "`bytes` have no JSON form; use `File`, or pydantic's `Base64Bytes`",
    b'"format":"password"': "a secret would be stored with the task; give it to the agent as `config` instead",
}


def generate_schema(adapter: TypeAdapter[Any], mode: JsonSchemaMode, *, closed: bool = True) -> Json:
    """Return the JSON Schema of `adapter`. With `closed`, it forbids unknown fields in the input.

    Raises ValueError if the type contains raw bytes or a secret, and NameError if an annotation is unresolved.
    """
    adapter.rebuild()  # unlike `json_schema`, this raises a NameError with the unresolved name
    schema = adapter.json_schema(mode=mode, schema_generator=_SchemaGenerator if closed else _OpenSchemaGenerator)
    text = to_json(schema)
    for marker, message in _REJECTED_FORMATS.items():
        if marker in text:
            raise ValueError(message)
    if b'"propertyNames":{"$ref"' in text:
        schema = transform_schema(schema, partial(_describe_keys_as_strings, schema.get("$defs", {})))
    return inline_aliases(transform_schema(schema, _apply_result_format) if mode == "serialization" else schema)


def iterate_core_nodes(schema: Any) -> Iterator[Json]:
    """Every node of a core schema, without those of its serializers."""
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from iterate_core_nodes(item)
    elif isinstance(schema, dict):
        if isinstance(schema.get("type"), str):
            yield schema
            schema = {key: child for key, child in schema.items() if key not in NON_SCHEMA_KEYS}
        yield from iterate_core_nodes(list(schema.values()))


def find_file_fields(schema: Json) -> dict[str, bool]:
    """Return the properties of `schema` that accept a file, each mapped to whether it accepts a list of files."""

    def list_variants(field: Any, visited_ids: set[int]) -> list[Json]:
        if not isinstance(field, dict):
            return []
        field = schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field)
        if id(field) in visited_ids:  # a union may include itself
            return []
        visited_ids.add(id(field))
        if "anyOf" not in field:
            return [field]
        return [variant for branch in field["anyOf"] for variant in list_variants(branch, visited_ids)]

    file_fields = {}
    for name, field in schema.get("properties", {}).items():
        for variant in list_variants(field, set()):
            if any(
                candidate.get("format") == FILE_FORMAT
                for candidate in [variant, *list_variants(variant.get("items"), set())]
            ):
                file_fields[name] = "items" in variant
    return file_fields


def _reject_remote_reference(uri: str) -> Any:
    raise ValueError(f"{uri} is outside the schema, and is never fetched")


def _list_formats(schema: Json) -> list[str]:
    return [name.decode() for name in re.findall(rb'"format":"([^"]+)"', to_json(schema))]


def _has_date_prefix(text: str) -> bool:
    return bool(re.match(r"\d{4}-\d\d-\d\d", text))


# Pydantic would read "20240314" as seconds since 1970. Pydantic validates all other formats.
_FORMAT_CHECKS: dict[str, Callable[[str], bool]] = {"date": _has_date_prefix, "date-time": _has_date_prefix}


class SchemaChecker:
    """Validates JSON data against a JSON Schema. `accepts(data)` returns whether the data is valid.

    Args:
        schema: The schema. Remote references are never fetched.
        mask: Text that replaces the validated value in error messages.

    Raises:
        ValueError: `schema` is invalid.
    """

    def __init__(self, schema: Json, *, mask: str | None = None) -> None:
        self.schema = schema
        self._mask = mask
        self._validator = _compile_validator(schema, mask)
        self.accepts = self._validator.is_valid

    def find_violations(self, data: Any) -> dict[str, str]:
        """Return the errors of invalid `data` by field path, or only the first if listing all is too expensive."""
        if not self._size.is_unbounded and self._size.inlined_value_count * len(to_json(data)) <= _MAX_FULL_REPORT_COST:
            return dict(islice(_describe_errors(self._validator.iter_errors(data)), MAX_VIOLATIONS))
        try:
            if self._compact_error_validator:
                self._compact_error_validator.validate(data)
        except jsonschema_rs.ValidationError as error:
            return dict(islice(_describe_errors([error]), MAX_VIOLATIONS))
        return {"": _UNION_MESSAGE}

    @cached_property
    def _size(self) -> SchemaSize:
        return measure_schema(self.schema)

    @cached_property
    def _compact_error_validator(self) -> jsonschema_rs.Validator | None:
        try:
            return _compile_validator(transform_schema(self.schema, _compact_union_errors), self._mask)
        except ValueError:  # a reference points into a union
            return None


def _compile_validator(schema: Json, mask: str | None) -> jsonschema_rs.Validator:
    formats = dict.fromkeys(_list_formats(schema), lambda _: True) | _FORMAT_CHECKS
    return jsonschema_rs.validator_for(
        schema, retriever=_reject_remote_reference, validate_formats=True, formats=formats, mask=mask
    )


def _compact_union_errors(node: Json) -> Json:
    """Rewrites unions with `not`, whose error is small. A union's own error holds every error of every branch."""
    for key in ("anyOf", "oneOf"):
        if isinstance(node.get(key), list) and isinstance(node.get("allOf", []), list):
            branches = node.pop(key)
            is_optional = branches[1:] == [{"type": "null"}]
            compact = {"if": branches[1], "else": branches[0]} if is_optional else {"not": {"not": {key: branches}}}
            node["allOf"] = [*node.get("allOf", []), compact]
    return node


def _describe_errors(errors: Iterable[jsonschema_rs.ValidationError]) -> Iterator[tuple[str, str]]:
    for error in errors:
        path, kind = error.instance_path, error.kind
        if isinstance(kind, _ErrorKind.AdditionalProperties):
            yield from ((format_field_path([*path, name]), _UNKNOWN_FIELD_MESSAGE) for name in kind.unexpected)
        elif isinstance(kind, _ErrorKind.Format):
            yield format_field_path(path), _DATE_MESSAGE
        elif isinstance(kind, _ErrorKind.Not):
            yield format_field_path(path), _UNION_MESSAGE
        elif isinstance(kind, _ErrorKind.Required):
            yield format_field_path([*path, kind.property]), "Field required"
        elif isinstance(kind, _ErrorKind.AnyOf | _ErrorKind.OneOfNotValid) and (
            closest := _find_closest_branch(kind.context, path)
        ):
            yield from _describe_errors(closest)
        else:
            # The message starts with the value, which may be very long.
            yield format_field_path(path), error.message if len(error.message) < 200 else f"...{error.message[-200:]}"


def _find_closest_branch(
    branches: list[list[jsonschema_rs.ValidationError]], path: list[str | int]
) -> list[jsonschema_rs.ValidationError]:
    """Return the errors of the union branch that the value at `path` is closest to matching."""

    def get_distance(errors: list[jsonschema_rs.ValidationError]) -> tuple[bool, int]:
        return any(isinstance(error.kind, _ErrorKind.Type) and error.instance_path == path for error in errors), len(
            errors
        )

    return min(branches, key=get_distance, default=[])


class InputParser:
    """Parses JSON data as the Python type of `adapter`.

    The published schema decides what is accepted, so `"3"` and `true` are not integers while `3.0` is. Pydantic then
    converts the data, and runs the checks that a schema cannot express.
    """

    def __init__(self, adapter: TypeAdapter[Any], schema: Json | None = None) -> None:
        self.adapter = adapter
        self._checker = SchemaChecker(generate_schema(adapter, "validation") if schema is None else schema)
        self.schema = self._checker.schema
        self.accepts = self._checker.accepts

    @cached_property
    def _has_date_union(self) -> bool:
        """Whether a string that the schema accepts as text may be read as a date, as in `datetime | str`."""
        unions = (node for node in iterate_core_nodes(self.adapter.core_schema) if node["type"] == "union")
        return any(node["type"] in ("date", "datetime") for node in iterate_core_nodes(list(unions)))

    @cached_property
    def _core_schema(self) -> Any:
        schema = self.adapter.core_schema
        is_checked = any(map(may_convert_keys, iterate_core_nodes(schema)))
        return require_unique_keys(schema) if is_checked else schema

    @cached_property
    def _validator(self) -> Any:
        if self._core_schema is self.adapter.core_schema:
            return self.adapter.validator
        return SchemaValidator(self._core_schema, _use_prebuilt=False)

    @cached_property
    def _fail_fast_validator(self) -> SchemaValidator:
        def enable_fail_fast(node: Json) -> Json:
            if node.get("type") == "list" and node.get("items_schema", {}).get("type") in _RECORD_TYPES:
                items = core_schema.no_info_after_validator_function(_yield_after_item, node["items_schema"])
                node = node | {"items_schema": items}
            return node | {"fail_fast": True} if node.get("type") in _COLLECTIONS else node

        # A model's prebuilt validator would be reused, and would collect every error.
        return SchemaValidator(transform_schema(self._core_schema, enable_fail_fast), _use_prebuilt=False)

    def parse(self, data: Any, subject: str) -> Any:
        """Return `data` as the Python type. Raises InvalidParams, whose message starts with `subject`."""
        violations = {} if self.accepts(data) else self._checker.find_violations(data)
        raw = to_json(data)
        if is_large := raw.count(b",") > _FAIL_FAST_VALUE_COUNT:
            yield_gil()
        if violations and is_large:
            raise InvalidParams.from_violations(subject, violations)
        try:
            value = (self._fail_fast_validator if is_large else self._validator).validate_json(raw)
        except ValidationError as error:
            violations |= {
                field: text
                for field, text in _get_located_violations(error, data).items()
                if violations.get(field) != _DATE_MESSAGE
            }
            for name, is_list in find_file_fields(self.schema).items():
                if name in violations and not is_list and isinstance(data.get(name), str):
                    violations[name] = _FILE_MESSAGE
            raise InvalidParams.from_violations(subject, violations or get_violations(error)) from None
        if not violations and (self._has_date_union or _may_be_rounded(raw)):
            violations = dict(_find_misparsed_numbers(data, dump_plain(value, self.adapter), ()))
        if violations:
            raise InvalidParams.from_violations(subject, violations)
        return value


def _yield_after_item(item: Any) -> Any:
    """Without a call into Python, the validation of a long list would hold the GIL from start to end."""
    yield_gil()
    return item


def _get_located_violations(error: ValidationError, data: Any) -> dict[str, str]:
    """Return the errors whose location exists in `data`. The other locations name union branches."""

    def is_in_data(location: tuple[int | str, ...]) -> bool:
        value = data
        try:
            for step in location:
                value = value[step]
        except LookupError, TypeError:
            return False
        return True

    error_types = {
        format_field_path(detail["loc"]): detail["type"]
        for detail in list_validation_errors(error)
        if is_in_data(detail["loc"])
    }
    return {
        field: _MESSAGE_OVERRIDES.get(error_types[field], text)
        for field, text in get_violations(error).items()
        if field in error_types
    }


def _may_be_rounded(raw: bytes) -> bool:
    """Whether `raw` may contain a long number or an exponent. A regular expression would be ten times slower."""
    normalized = raw.translate(_NORMALIZED_DIGITS)
    return b"0" * (_EXACT_DIGITS + 2) in normalized or b"0e" in normalized


def _find_misparsed_numbers(sent: Any, parsed: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str, str]]:
    """Yield a violation for each float that may have been rounded and was parsed as an exact type.

    A string of digits that was parsed as a date is a violation too.
    """
    if isinstance(sent, float):
        is_too_long = len(Decimal(repr(sent)).normalize().as_tuple().digits) > _EXACT_DIGITS
        if (isinstance(parsed, Decimal) and is_too_long) or (isinstance(parsed, int) and abs(sent) >= 2**53):
            exact_form = "a string" if isinstance(parsed, Decimal) else "an integer without a point or exponent"
            yield format_field_path(path), f"This number may have been rounded on the way; send it as {exact_form}"
    elif isinstance(parsed, date) and isinstance(sent, str) and sent.lstrip("+-").replace(".", "", 1).isdigit():
        yield format_field_path(path), f"A number would be read as a Unix timestamp. {_DATE_MESSAGE}"
    elif isinstance(sent, dict) and isinstance(parsed, dict):
        for key in sent.keys() & parsed.keys():
            yield from _find_misparsed_numbers(sent[key], parsed[key], (*path, key))
    elif isinstance(sent, list) and isinstance(parsed, list | tuple):
        for index, pair in enumerate(zip(sent, parsed, strict=False)):
            yield from _find_misparsed_numbers(*pair, (*path, index))
