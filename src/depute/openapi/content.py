"""Selects the media types of an operation's request and responses, and derives their schemas."""

from contextlib import suppress
from typing import Any, NamedTuple, get_args

from openapi_pydantic import Encoding
from pydantic import TypeAdapter

from depute.openapi.description import (
    BodyKind,
    RequestBody,
    ResultKind,
    Serialization,
    get_media_type_essence,
    is_json_media_type,
    is_text_media_type,
)
from depute.openapi.document import UnusableOperation, get_array, get_object, get_text, parse_fields, resolve_object
from depute.openapi.schemas import Fragment, SchemaConverter, flatten_union
from depute.protocol.base import Json
from depute.protocol.files import File
from depute.skills.schema import generate_schema

QUERY_STYLES = ("form", "spaceDelimited", "pipeDelimited", "deepObject")

_FILE_SCHEMA = generate_schema(TypeAdapter(File), "validation")
_HEADERS_SCHEMA: Json = {
    "type": "object",
    "properties": {
        "status": {"type": "integer"},
        "headers": {"type": "object", "additionalProperties": {"type": "string"}},
    },
    "required": ["status", "headers"],
}
_KINDS_BY_PREFERENCE: tuple[BodyKind, ...] = get_args(BodyKind.__value__)
_ALL_COMBINATORS = ("allOf", "anyOf", "oneOf")


class Representation(NamedTuple):
    """One entry of a `content` map."""

    kind: BodyKind
    media_type: str
    fields: Json


class ResponseDescription(NamedTuple):
    """What the successful responses of an operation have in common."""

    kind: ResultKind
    accept: str
    output: Fragment


def describe_request_body(fields: Json, converter: SchemaConverter) -> tuple[RequestBody, Json] | None:
    """Return the representation and the schema of the Request Body Object `fields`, or None if it has no content."""
    if not (representations := _list_representations(fields, converter)):
        return None
    kind, media_type, media = representations[0]
    if not (media_type.isascii() and media_type.isprintable()):
        raise UnusableOperation(f"its media type {media_type!r} is invalid")
    if kind == "file" and media_type.startswith("multipart/"):
        raise UnusableOperation(f"its body is {media_type}, and only multipart/form-data is supported")
    if "*" in media_type and kind != "file":
        media_type = "application/json" if kind == "json" else "text/plain"
    body = RequestBody(kind=kind, media_type=media_type)
    if kind in ("form", "multipart"):
        body.fields = {name: _read_encoding(name, item) for name, item in get_object(media.get("encoding")).items()}
    if kind == "multipart":
        schema = _convert_multipart_schema(media.get("schema"), converter)
    elif kind == "form":
        schema = converter.inline_reference(converter.convert_schema(media.get("schema"))) | {"type": "object"}
    else:
        schema = _convert_body_schema(representations[0], converter)
    description = get_text(fields.get("description"))
    return body, schema | {"description": description} if description else schema


def describe_responses(method: str, responses: Json, document: Json, converter: SchemaConverter) -> ResponseDescription:
    """Combine the 2xx entries of `responses`. A response that cannot be understood allows any result."""
    statuses = [status for status in responses if status.startswith("2")]
    is_redirect = not statuses and any(status in ("301", "302", "303", "307", "308") for status in responses)
    if method == "HEAD" or is_redirect:
        return ResponseDescription("headers", "*/*", Fragment(_HEADERS_SCHEMA))
    with suppress(UnusableOperation):
        preferred: list[Representation] = []
        schemas: list[Json] = []
        for status in statuses:
            if representations := _list_representations(resolve_object(responses[status], document), converter):
                preferred.append(representations[0])
                schemas.append(_convert_body_schema(representations[0], converter))
            else:  # many documents omit the content of a 200 that has a body
                schemas.append({"type": "null"} if status in ("204", "205") else {})
        alternatives = flatten_union(schemas)
        schema = {"anyOf": alternatives} if len(alternatives) > 1 else next(iter(alternatives), {})
        media_types = dict.fromkeys(item.media_type for item in preferred)
        return ResponseDescription(
            "file" if preferred and all(item.kind == "file" for item in preferred) else "body",
            ", ".join(name for name in media_types if name.isascii() and name.isprintable()) or "*/*",
            converter.create_fragment({} if {} in alternatives else converter.inline_reference(schema)),
        )
    return ResponseDescription("body", "*/*", Fragment({}))


def _list_representations(fields: Json, converter: SchemaConverter) -> list[Representation]:
    representations = [
        Representation(_classify_content(media_type, get_object(media), converter), media_type, get_object(media))
        for media_type, media in get_object(fields.get("content")).items()
    ]
    return sorted(
        representations, key=lambda item: (_KINDS_BY_PREFERENCE.index(item.kind), item.media_type != "application/json")
    )


def _classify_content(media_type: str, media: Json, converter: SchemaConverter) -> BodyKind:
    essence, branches = get_media_type_essence(media_type), converter.list_branches(media.get("schema"))
    if essence == "application/x-www-form-urlencoded":
        return "form"
    if essence == "multipart/form-data":
        return "multipart"
    if any(branch.get("format") == "binary" for branch in branches):
        return "file"
    if is_json_media_type(essence) or (essence == "*/*" and media.get("schema")):
        return "json"
    return "text" if is_text_media_type(essence) else "file"


def _convert_body_schema(representation: Representation, converter: SchemaConverter) -> Json:
    if representation.kind == "json":
        return converter.convert_schema(representation.fields.get("schema"))
    return _FILE_SCHEMA if representation.kind == "file" else {"type": "string"}


def _convert_multipart_schema(node: Any, converter: SchemaConverter) -> Json:
    """Merge the fields of all branches into one object, in which the binary ones are files."""
    hidden_names = converter.find_hidden_names(get_object(node))
    alternatives: dict[str, list[Json]] = {}
    for branch in converter.list_branches(node, _ALL_COMBINATORS):
        for name, child in get_object(branch.get("properties")).items():
            if name not in hidden_names:
                alternatives.setdefault(name, []).append(_convert_multipart_field(child, converter))
    required_names = dict.fromkeys(
        get_text(name) for branch in converter.list_branches(node) for name in get_array(branch.get("required"))
    )
    return {
        "type": "object",
        "properties": {name: items[0] if len(items) == 1 else {"anyOf": items} for name, items in alternatives.items()},
        "required": [name for name in required_names if name not in hidden_names],
    }


def _convert_multipart_field(node: Any, converter: SchemaConverter) -> Json:
    branches = converter.list_branches(node, _ALL_COMBINATORS)
    items = [item for branch in branches for item in converter.list_branches(branch.get("items"), _ALL_COMBINATORS)]
    alternatives = [_FILE_SCHEMA] if any(map(_is_binary, branches)) else []
    if any(map(_is_binary, items)):
        alternatives.append({"type": "array", "items": _FILE_SCHEMA})
    if not alternatives:
        return converter.convert_schema(node)
    schema = alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}
    description = get_text(branches[0].get("description"))
    return schema | {"description": description} if description else schema


def _is_binary(node: Json) -> bool:
    if "contentMediaType" in node and "contentEncoding" not in node:
        return not is_json_media_type(get_text(node["contentMediaType"]))
    return node.get("format") == "binary" or node.get("type") == "file"


def _read_encoding(name: str, fields: Any) -> Serialization:
    subject = f"the encoding of its field {name}"
    encoding = parse_fields(Encoding, get_object(fields), ("contentType", "style", "explode"), subject)
    style = encoding.style or (None if encoding.explode is None else "form")
    if style not in (None, *QUERY_STYLES):
        raise UnusableOperation(f"{subject} has the unknown style {style!r}")
    media_type = (encoding.contentType or "").partition(",")[0].strip()
    return Serialization(
        style=style,
        explode=style in (None, "form") if encoding.explode is None else encoding.explode,
        media_type=media_type if media_type and "*" not in media_type else None,
    )
