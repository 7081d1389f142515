"""Reads the parameters of an operation, and names the arguments that supply them."""

import re
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import openapi_pydantic

from depute.openapi.content import QUERY_STYLES
from depute.openapi.description import BODY_ARGUMENT, Parameter, is_json_media_type
from depute.openapi.document import UnusableOperation, get_object, get_text, parse_fields, resolve_object
from depute.openapi.paths import list_path_variables
from depute.openapi.schemas import SchemaConverter
from depute.protocol.base import Json
from depute.protocol.card_reader import make_unique_name

_STYLES_BY_LOCATION = {
    "path": ("simple", "label", "matrix"),
    "query": QUERY_STYLES,
    "header": ("simple",),
    "cookie": ("form", "cookie"),
}
"""The first is the default."""
_RESERVED_HEADERS = frozenset(
    {"accept", "content-type", "authorization", "cookie", "proxy-authorization", "host", "accept-encoding"}
    | {"content-length", "transfer-encoding", "connection", "upgrade", "expect", "te"}
    | {"x-http-method-override", "x-http-method", "x-method-override"}
)
"""OpenAPI ignores the first three. The others would let an argument change the request's framing or target."""
_HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class ParameterDefinition(NamedTuple):
    """A parameter with the schema of its argument."""

    parameter: Parameter
    schema: Json
    is_required: bool


def read_parameters(
    entries: list[Any], path: str, document: Json, converter: SchemaConverter, credential_keys: Container[str]
) -> list[ParameterDefinition]:
    """Return the parameters in `entries`, of which a later one overrides an earlier one.

    Args:
        path: The path template. A variable that no entry declares is a string.
        credential_keys: The parameters that credentials supply, in the form of `get_parameter_key`.

    Raises:
        UnusableOperation: A parameter is invalid.
    """
    variables = list_path_variables(path)
    definitions: dict[str, ParameterDefinition] = {}
    for entry in [*({"name": name, "in": "path", "schema": {"type": "string"}} for name in variables), *entries]:
        definition = _read_parameter(resolve_object(entry, document), converter)
        name, location = definition.parameter.name, definition.parameter.location
        key = get_parameter_key(location, name)
        is_reserved = key in credential_keys or (location == "header" and name.lower() in _RESERVED_HEADERS)
        if not is_reserved and (location != "path" or name in variables):
            definitions[key] = definition
    _assign_argument_names([definition.parameter for definition in definitions.values()])
    return list(definitions.values())


def get_parameter_key(location: str, name: str) -> str:
    """Return `LOCATION:NAME`, which identifies a parameter. Only a header's name is case-insensitive."""
    return f"{location}:{name.lower() if location == 'header' else name}"


def _read_parameter(fields: Json, converter: SchemaConverter) -> ParameterDefinition:
    name = get_text(fields.get("name"))
    subject = f"its parameter {name or 'without a name'}"
    declared = parse_fields(
        openapi_pydantic.Parameter,
        fields | {"name": name or None},
        ("name", "in", "required", "style", "explode", "allowReserved"),
        subject,
    )
    location = declared.param_in.value
    if (style := declared.style or _STYLES_BY_LOCATION[location][0]) not in _STYLES_BY_LOCATION[location]:
        raise UnusableOperation(f"{subject} has the style {style!r}, which a {location} parameter cannot have")
    if location in ("header", "cookie") and not _HTTP_TOKEN.fullmatch(name):
        raise UnusableOperation(f"{name!r} is not a valid name for a {location}")
    media_type, media = next(iter(get_object(fields.get("content")).items()), (None, fields))
    if media_type and not is_json_media_type(media_type):
        schema, media_type = {"type": "string"}, None
    else:
        schema = converter.convert_schema(get_object(media).get("schema"))
    if description := get_text(fields.get("description")):
        schema = schema | {"description": description}
    parameter = Parameter(
        name=name,
        location=location,
        argument=re.sub(r"[^A-Za-z0-9_.-]+", "_", name.strip("$[]")).strip(".")[:56] or "parameter",
        style=style,
        explode=style == "form" if declared.explode is None else declared.explode,
        media_type=media_type,
        allows_slash=location == "path" and (declared.allowReserved or fields.get("x-multi-segment") is True),
    )
    return ParameterDefinition(parameter, schema, declared.required or location == "path")


def _assign_argument_names(parameters: list[Parameter]) -> None:
    """Prefix a name that several parameters have with their location."""
    counts = Counter([BODY_ARGUMENT, *(parameter.argument for parameter in parameters)])
    used_names = {name for name, count in counts.items() if count == 1}
    for parameter in parameters:
        if counts[parameter.argument] > 1:
            parameter.argument = make_unique_name(f"{parameter.location}_{parameter.argument}", used_names)
            used_names.add(parameter.argument)
