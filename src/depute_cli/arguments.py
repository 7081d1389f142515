"""Parses skill arguments and answers from the command line and from files, guided by their JSON Schema."""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from depute.protocol.files import File, count_inline_bytes, list_large_files
from depute.remote.file_transfer import MAX_INLINE_ARGUMENT_BYTES
from depute_cli.exit_status import UsageError
from depute_cli.schema import SchemaView, get_enum_values, get_types
from depute_cli.terminal import collapse_whitespace, print_message

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?")


def describe_source(source: str) -> str:
    """Return the name that error messages use for `source`: a path, `-` for stdin, or inline JSON."""
    return "The input" if source == "-" or _is_inline_json(source) else source


def _is_inline_json(source: str) -> bool:
    return source.lstrip().startswith("{")


def _read_source(source: str) -> bytes | str:
    return source if _is_inline_json(source) else read_bytes(source)


def read_bytes(source: str) -> bytes:
    """Return the content of the file `source`, or of stdin if it is `-`."""
    try:
        return sys.stdin.buffer.read() if source == "-" else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {source} ({error.strerror}). Pass the path of a readable file.") from None


def read_input(source: str, schema: SchemaView) -> Any:
    """Return the JSON value in `source`, with its numbers converted to the types in `schema`."""
    return parse_json(_read_source(source), schema, describe_source(source))


def read_arguments(source: str, schema: SchemaView | None = None) -> dict[str, Any]:
    """Return the JSON object that `--input` names. Without `schema`, numbers are parsed as plain JSON."""
    if not isinstance(arguments := read_input(source, schema) if schema else read_document(source), dict):
        raise UsageError(f"--input {source} is not a JSON object. Pass one object that maps parameters to values.")
    return arguments


def read_document(source: str) -> Any:
    """Return the JSON value in `source` without schema-guided conversion, as for an agent card."""
    try:
        return json.loads(_read_source(source), parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        raise _build_json_error(describe_source(source), error) from None


def parse_json(document: bytes | str, schema: SchemaView, source_name: str) -> Any:
    """Parse `document`, converting its numbers to the types in `schema`. Errors refer to it as `source_name`."""
    try:
        return _convert_decimals(_parse_exact_json(document), schema, "")
    except (ValueError, RecursionError, InvalidOperation) as error:
        raise _build_json_error(source_name, error) from None


def _build_json_error(source_name: str, error: Exception) -> UsageError:
    if not isinstance(error, json.JSONDecodeError):
        return UsageError(f"{source_name} is not valid JSON: {error}")
    if not error.doc.strip():
        return UsageError(f"{source_name} is empty. It must contain JSON.")
    excerpt_lines = error.doc[error.pos : error.pos + 20].splitlines()
    location = f"at {excerpt_lines[0]!r}" if excerpt_lines else "at its end"
    reason = error.msg.removesuffix(" at")
    return UsageError(f"{source_name} is not valid JSON {location} (line {error.lineno}): {reason}.")


def parse_pairs(pairs: Iterable[str], schema: SchemaView, base: Any = None) -> Any:
    """Return `base` updated with `key=value` pairs. A dotted key is a nested path; a repeated key builds a list."""
    values_by_key: dict[str, list[str]] = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if _is_inline_json(pair):
            raise UsageError("Write each argument as key=value. Pass JSON after --input, inline or as a file.")
        if not separator or not key.strip():
            raise UsageError(f"Write each argument as key=value, not as {pair!r}. Quote a value that has spaces.")
        values_by_key.setdefault(key.strip(), []).append(value)
    result = {} if base is None else base
    for key, values in values_by_key.items():
        result = _assign_path(result, [key] if key in schema.field_names else key.split("."), values, schema, key)
    files = list_large_files(result)
    is_large = any(file.content is None for file in files) or count_inline_bytes(files) > MAX_INLINE_ARGUMENT_BYTES
    return result if is_large else _serialize_files(result)


def _serialize_files(value: Any) -> Any:
    """Omit a file's unset fields, as earlier calls with the same idempotency key did."""
    if isinstance(value, dict):
        return {key: _serialize_files(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_serialize_files, value))
    return File.from_part(value.to_part()).to_dict() if isinstance(value, File) else value


def parse_context(values: list[str]) -> Any:
    """Return the context in the `--context` values, which are pairs or one JSON object, or None if there are none."""
    # A context has no published schema, so the value of a pair is a string. Other types require JSON.
    if len(values) == 1 and _is_inline_json(values[0]):
        return parse_json(values[0], SchemaView({}), "--context")
    return parse_pairs(values, SchemaView({"additionalProperties": {"type": "string"}})) or None


def parse_answer(answer: str | list[str], schema: SchemaView, subject: str = "The answer") -> Any:
    """Parse a prompt's input line or a command's arguments. An object is JSON or `key=value` pairs."""
    line = answer if isinstance(answer, str) else " ".join(answer)
    if (schema.types and "object" not in schema.types) or schema.is_file or not re.match(r"\s*[^\s{\[=]+=", line):
        return _parse_value(line, schema, subject)
    try:
        pairs = shlex.split(answer) if isinstance(answer, str) else answer
    except ValueError as error:
        raise UsageError(f'Cannot parse {line!r}: {error}. Quote the value, as in name="O\'Hara".') from None
    return parse_pairs(pairs, schema)


def _parse_value(text: str, schema: SchemaView, key: str) -> Any:
    """Return `text` unchanged if it matches no type in `schema`, so that the agent reports all errors together."""
    token, types = text.strip(), schema.types
    if token == "null" and "null" in types:
        return None
    if schema.is_file and (token.startswith("@") or not _accepts_string(token, schema)):
        return _parse_file_argument(token, schema, key)
    case_insensitive_matches: list[str] = []
    for branch in schema.branches:
        if choices := get_enum_values(branch):
            if token in choices:
                return token
            case_insensitive_matches += [
                choice for choice in choices if isinstance(choice, str) and choice.casefold() == token.casefold()
            ]
        elif "string" in get_types(branch):
            return token if schema.is_decimal or "format" in branch else text
    if len(case_insensitive_matches) == 1:
        return case_insensitive_matches[0]
    if types & {"integer", "number"} and _NUMBER.fullmatch(token):
        return _convert_decimals(Decimal(token), schema, key)
    if "boolean" in types and token.lower() in _BOOLEANS:
        return _BOOLEANS[token.lower()]
    if types & {"object", "array"} and token.startswith(("{", "[")):
        return parse_json(token, schema, key)
    if "array" in types:
        if "," in token and "array" not in schema.get_item(0).types:
            warning = f'{key} is read as a list of one item. Write several as ["a", "b"].'
            print_message(collapse_whitespace(warning), style="yellow")
        return [_parse_value(text, schema.get_item(0), key)]
    if not types:
        with suppress(ValueError, RecursionError, InvalidOperation):
            return _convert_decimals(_parse_exact_json(token), schema, key)
    return text


def _accepts_string(token: str, schema: SchemaView) -> bool:
    return any(
        "string" in get_types(branch) and token in (get_enum_values(branch) or [token]) for branch in schema.branches
    )


def _assign_path(container: Any, path: list[str], values: list[str], schema: SchemaView, key: str) -> Any:
    """Return a copy of `container` with the parsed `values` at `path`."""
    if not path:
        if len(values) == 1:
            return _parse_value(values[0], schema, key)
        if schema.types and "array" not in schema.types:
            raise UsageError(f"{key} is passed {len(values)} times, but is not a list. Pass it once.")
        return [_parse_value(value, schema.get_item(index), key) for index, value in enumerate(values)]
    segment, *remaining_path = path
    if "array" in schema.types and segment.isdecimal():
        items, index = [] if container is None else container, int(segment)
        if not isinstance(items, list) or index > len(items):
            raise UsageError(f"The index {index} in {key} is out of range. Number the items consecutively from 0.")
        previous_item = items[index] if index < len(items) else None
        item = _assign_path(previous_item, remaining_path, values, schema.get_item(index), key)
        return [*items[:index], item, *items[index + 1 :]]
    fields = _serialize_files(container) if isinstance(container, File) else {} if container is None else container
    if not isinstance(fields, dict):
        raise UsageError(f"{key} sets the field {segment!r} of a value that is not an object. Set the whole value.")
    return fields | {segment: _assign_path(fields.get(segment), remaining_path, values, schema.get_field(segment), key)}


def _parse_file_argument(token: str, schema: SchemaView, key: str) -> Any:
    if token.startswith("{"):
        return parse_json(token, schema, key)
    if token.startswith(("http://", "https://")):
        return File(url=token).to_dict()
    path = token.removeprefix("@")
    try:
        return File.from_path(Path(path).expanduser())
    except OSError as error:
        raise UsageError(f"{key}: Cannot read {path} ({error.strerror}). Pass a readable file or a URL.") from None


def _parse_exact_json(document: bytes | str) -> Any:
    return json.loads(
        document, parse_float=Decimal, parse_constant=_reject_constant, object_pairs_hook=_reject_duplicate_keys
    )


def _reject_constant(constant: str) -> Any:
    raise ValueError(f"{constant} is not a JSON number")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} occurs twice")
    return fields


def _convert_decimals(value: Any, schema: SchemaView, path: str) -> Any:
    """Convert each Decimal in `value` to its field's type. Only a float field may lose precision."""
    if isinstance(value, dict):
        return {
            key: _convert_decimals(item, schema.get_field(key), f"{path}.{key}".lstrip("."))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_convert_decimals(item, schema.get_item(index), f"{path}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, Decimal):
        return value
    if schema.is_decimal:
        return str(value)
    is_integral = value == value.to_integral_value() and value.adjusted() < sys.int_info.default_max_str_digits
    if is_integral and "integer" in schema.types:
        return int(value)
    if "number" in schema.types or Decimal(repr(float(value))) == value:
        return float(value)
    raise UsageError(f"{path or 'The value'}: {value} cannot be sent without rounding. Quote it as a JSON string.")
