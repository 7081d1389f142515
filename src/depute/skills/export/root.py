"""Converts the root of a schema to a plain object, which providers require."""

from typing import Any

from depute.protocol.base import Json, compute_digest
from depute.protocol.tools import Tool
from depute.skills.export.portable import PortableSchema, append_description, make_portable

_WRAPPER_PROPERTY = "input"
_FORBIDDEN_ROOT_KEYWORDS = frozenset({"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "enum", "const", "$ref"})


def ensure_object_root(source: PortableSchema) -> PortableSchema:
    """Merge a root union into one object. A schema that accepts no object becomes the property `input`."""
    schema = source.schema
    if not _accepts_object(schema):
        root = {"type": "object", "additionalProperties": False, "required": [_WRAPPER_PROPERTY]}
        return PortableSchema(nest_schema(schema, root, "properties", _WRAPPER_PROPERTY), source.is_exact)
    if schema.get("type") == "object" and not schema.keys() & _FORBIDDEN_ROOT_KEYWORDS:
        return PortableSchema({**schema, "properties": schema.get("properties", {})}, source.is_exact)
    properties, required = _merge_properties(schema)
    # The `unevaluated` keywords depend on the branches, which the merge removes.
    merged = {
        key: value for key, value in schema.items() if key not in _FORBIDDEN_ROOT_KEYWORDS and "unevaluated" not in key
    }
    merged |= {"type": "object", "properties": properties, "required": required}
    required_sets = [" + ".join(_merge_properties(branch)[1]) for branch in _list_object_branches(schema)]
    if len(set(required_sets)) > 1 and all(required_sets):
        merged = append_description(merged, f"Give one of: {'; '.join(dict.fromkeys(required_sets))}.")
    return PortableSchema(merged, is_exact=False)


def get_parameters_schema(tool: Tool) -> Json:
    """Return the arguments of `tool` as an object schema without references or lookaround."""
    return ensure_object_root(make_portable(tool.input_schema, allow_refs=False, allow_lookaround=False)).schema


def get_model_schema(tool: Tool) -> Json:
    """Return the arguments of `tool` as an object schema that every provider and llama.cpp accept."""
    return ensure_object_root(make_portable(tool.input_schema, allow_refs=False, for_grammar=True)).schema


def arguments_for(tool: Tool, arguments: Json) -> Any:
    """Convert the `arguments` that a model generated for the exported `tool` to those of the skill.

    This removes the `input` wrapper that `export` adds when the skill's schema is not an object.
    """
    return arguments if _accepts_object(make_portable(tool.input_schema).schema) else arguments.get(_WRAPPER_PROPERTY)


def nest_schema(inner: Json, outer: Json, *path: str) -> Json:
    """Return `outer` with `inner` at `path`. `$defs` moves to the root, since references are relative to it."""
    nested = {key: value for key, value in inner.items() if key != "$defs"}
    for key in reversed(path):
        nested = {key: nested}
    return outer | nested | ({"$defs": inner["$defs"]} if "$defs" in inner else {})


def _accepts_object(schema: Json) -> bool:
    types = schema.get("type", "object")
    alternatives = schema.get("anyOf") or schema.get("oneOf") or ()
    return (
        "object" in (types if isinstance(types, list) else [types])
        and any(isinstance(value, dict) for value in schema.get("enum", [schema.get("const", {})]))
        and all(map(_accepts_object, schema.get("allOf", ())))
        and (not alternatives or any(map(_accepts_object, alternatives)))
    )


def _list_object_branches(schema: Json) -> list[Json]:
    return [branch for branch in schema.get("anyOf") or schema.get("oneOf") or () if _accepts_object(branch)]


def _merge_properties(schema: Json) -> tuple[Json, list[str]]:
    """Every property that some branch declares, and those that all branches require."""
    parts = [_merge_properties(subschema) for subschema in schema.get("allOf", ())]
    if branches := [_merge_properties(branch) for branch in _list_object_branches(schema)]:
        variants: dict[str, dict[str, Json]] = {}
        for declared, _ in branches:
            for name, field in declared.items():
                variants.setdefault(name, {})[compute_digest(field)] = field
        unions = {name: _build_union(list(schemas.values())) for name, schemas in variants.items()}
        parts.append(
            (unions, [name for name in branches[0][1] if all(name in required_names for _, required_names in branches)])
        )
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for declared, required_names in parts:
        properties |= {name: field for name, field in declared.items() if not properties.get(name)}
        required += required_names
    return properties, list(dict.fromkeys(required))


def _build_union(schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
