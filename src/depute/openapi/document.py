"""Parses an OpenAPI document from JSON or YAML, and resolves its references."""

import json
import re
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError

from depute.errors import DefinitionError
from depute.openapi.numbers import parse_json_number
from depute.protocol.base import Json
from depute.protocol.errors import get_violations
from depute.protocol.schemas import resolve_pointer

_MAX_YAML_DEPTH = 200
_MAX_YAML_NODES = 10_000_000
_MAX_REFERENCE_CHAIN_LENGTH = 32
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class UnusableOperation(Exception):
    """One operation cannot become a skill. The message is the reason, as a clause."""


class _Loader(yaml.CSafeLoader):
    """Applies OpenAPI's YAML rules: keys are strings, and dates, `on` and `no` are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        for text_node in _list_text_nodes(node):
            for item in text_node.value if isinstance(text_node, yaml.SequenceNode) else [text_node]:
                if item.tag.endswith((":int", ":float", ":bool")):
                    item.tag = self.DEFAULT_SCALAR_TAG
        return {self.construct_scalar(key): self.construct_object(value, deep) for key, value in node.value}


def _list_text_nodes(node: yaml.MappingNode) -> list[yaml.Node]:
    """Return the values of `node` that are strings even if unquoted. As numbers, `1.10` and `+1` would change."""
    fields = _get_fields(node)
    owners = [fields] if "type" in fields and fields["type"].value == "string" else []
    if "url" in fields:  # a server
        owners += map(_get_fields, _get_fields(fields.get("variables")).values())
    nodes = [owner[key] for owner in owners for key in ("enum", "const", "default") if key in owner]
    return [*nodes, fields["version"]] if fields.keys() >= {"title", "version"} else nodes


def _get_fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    return {key.value: value for key, value in entries if isinstance(key, yaml.ScalarNode)}


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
for _tag in ("timestamp", "binary", "merge"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:float", lambda loader, node: parse_json_number(node.value))


def parse_document(content: bytes) -> Json:
    """Return the OpenAPI 3 document in `content`. Raises DefinitionError, with the cause, if it is not one."""
    try:  # JSON and YAML are always Unicode, and a guess at another encoding could change an enum's value
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise DefinitionError(f"Line {line_number} of the OpenAPI document is not Unicode. Save it as UTF-8.") from None
    if text.lstrip().startswith("<"):
        raise DefinitionError("The OpenAPI document is HTML or XML. Pass its JSON or YAML, such as /openapi.json.")
    is_json = text.lstrip().startswith(("{", "//", "/*"))  # a comment is then reported as invalid JSON
    try:
        document = json.loads(text, parse_float=parse_json_number, parse_constant=str) if is_json else _parse_yaml(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise DefinitionError(
            f"The OpenAPI document is not valid {'JSON' if is_json else 'YAML'}: {_describe_syntax_error(error)}."
        ) from None
    if not isinstance(document, dict) or not document.keys() & {"openapi", "swagger"}:
        raise DefinitionError("The document is not an OpenAPI document: it has no `openapi` field with its version.")
    if "openapi" not in document:
        raise DefinitionError(
            f"The document is Swagger {document['swagger']}, and only OpenAPI 3 is supported. "
            "Convert it first, for example with swagger2openapi."
        )
    if str(document["openapi"]).strip().partition(".")[0] != "3":
        raise DefinitionError(f"The document has `openapi: {document['openapi']}`, and only OpenAPI 3 is supported.")
    return document


def _parse_yaml(text: str) -> Any:
    _check_yaml_limits(text)
    return yaml.load(text, _Loader)


def _check_yaml_limits(text: str) -> None:
    """The loader recurses in C, and each alias can double the size of the data."""
    node_count = 0
    open_collections: list[tuple[str | None, int]] = []
    sizes_by_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias *{event.anchor} contains itself; use $ref for a recursive schema")
            node_count += sizes_by_anchor.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            sizes_by_anchor[anchor] = node_count - start_count
        node_count += 1
        if node_count > _MAX_YAML_NODES or len(open_collections) > _MAX_YAML_DEPTH:
            raise ValueError(
                f"with its aliases expanded, it is over {_MAX_YAML_NODES} nodes or {_MAX_YAML_DEPTH} levels"
            )


def _describe_syntax_error(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        return f"{cause} (line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1})"
    return " ".join(str(error).split())


def get_object(value: Any) -> Json:
    """Return `value` if it is a JSON object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def get_array(value: Any) -> list[Any]:
    """Return `value` if it is a JSON array, or else an empty one."""
    return value if isinstance(value, list) else []


def get_text(value: Any) -> str:
    """Return `value` as text. YAML reads an unquoted title or version such as 2.1 as a number."""
    return str(value).strip().encode(errors="replace").decode() if type(value) in (str, int, float) else ""


def resolve_reference(reference: str, document: Json) -> Any:
    """Return the target of `reference`. Raises UnusableOperation if it is missing or in another document."""
    if not reference.startswith("#"):
        raise UnusableOperation(f"it refers to another document ({reference[:200]}); bundle them into one")
    if not reference.startswith("#/") or (target := resolve_pointer(reference[1:], document)) is None:
        raise UnusableOperation(f"it refers to {reference[:200]}, which the document lacks")
    return target


def resolve_object(value: Any, document: Json) -> Json:
    """Follow the references from `value` to an object. Fields beside a `$ref` override those of its target."""
    fields = get_object(value)
    for _ in range(_MAX_REFERENCE_CHAIN_LENGTH):
        if not isinstance(reference := fields.get("$ref"), str):
            return fields
        siblings = {key: item for key, item in fields.items() if key != "$ref"}
        fields = get_object(resolve_reference(reference, document)) | siblings
    raise UnusableOperation(f"its reference {str(reference)[:200]} is circular")


def parse_fields[M: BaseModel](model: type[M], fields: Json, keys: tuple[str, ...], subject: str) -> M:
    """Validate only `keys` of `fields`, so that an invalid example or link does not reject an operation."""
    try:
        return model.model_validate({key: fields[key] for key in keys if fields.get(key) is not None})
    except ValidationError as error:
        causes = "; ".join(f"`{field}`: {cause}" for field, cause in get_violations(error).items())
        raise UnusableOperation(f"{subject} is invalid ({causes})") from None
