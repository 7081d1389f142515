"""Resolves `type X = ...` aliases in annotations and in JSON Schemas."""

from typing import Any, TypeAliasType, TypeVar, get_args, get_origin

from pydantic_core import to_json

from depute.protocol.base import Json
from depute.protocol.schemas import transform_schema


def resolve_alias(hint: Any) -> Any:
    """Return the type that the alias `hint` stands for, with its arguments substituted. Nested aliases remain."""
    alias = get_origin(hint) or hint
    if not isinstance(alias, TypeAliasType):
        return hint
    value, type_arguments = alias.__value__, dict(zip(alias.__type_params__, get_args(hint), strict=False))
    if isinstance(value, TypeVar):
        return resolve_alias(type_arguments.get(value, Any))
    if type_arguments and (parameters := getattr(value, "__parameters__", ())):
        value = value[tuple(type_arguments.get(parameter, parameter) for parameter in parameters)]
    return resolve_alias(value)


def contains_type(hint: Any, target_types: tuple[type, ...], visited: tuple[TypeAliasType, ...] = ()) -> bool:
    """Whether `hint` contains one of `target_types`, at any depth."""
    origin = get_origin(hint) or hint
    if (
        isinstance(origin, TypeAliasType)
        and origin not in visited
        and contains_type(origin.__value__, target_types, (*visited, origin))
    ):
        return True
    return origin in target_types or any(contains_type(argument, target_types, visited) for argument in get_args(hint))


def inline_aliases(schema: Json) -> Json:
    """Inline the aliases that pydantic puts in `$defs`, so that each field shows its own type and description."""
    for name in [
        name for name, definition in schema.get("$defs", {}).items() if "title" not in definition
    ]:  # only classes have titles
        schema = _inline_definition(name, schema)
    if schema.get("$defs") == {}:
        del schema["$defs"]
    return schema


def _inline_definition(name: str, schema: Json) -> Json:
    reference, target = f"#/$defs/{name}", schema["$defs"][name]
    if to_json(reference) in to_json(target):  # recursive
        return schema

    def inline_reference(node: Json) -> Json:
        if node.get("$ref") != reference:
            return node
        return {**target, **{key: value for key, value in node.items() if key != "$ref"}}

    result: Json = transform_schema(schema, inline_reference)
    if to_json(reference) not in to_json(result):  # a discriminator's mapping may still name it
        del result["$defs"][name]
    return result
