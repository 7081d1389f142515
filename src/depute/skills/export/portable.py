"""Rewrites any JSON Schema as a self-contained draft 2020-12 schema.

Keywords that cannot be converted are omitted, so the copy may accept more. The agent validates against the original.
"""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from jsonschema_rs import Draft202012Validator

from depute.protocol.base import Json
from depute.protocol.files import FILE_FORMAT
from depute.protocol.schemas import resolve_pointer
from depute.skills.export.grammar import NodeAdapter
from depute.skills.export.patterns import LOOKAROUND

_MAX_DEPTH = 32
_MAX_CACHED_CHARACTERS = 1000
_MAX_INLINED_CHARACTERS = 100_000
"""Bounds inlining, since references can double a schema's size at each level."""

_SCHEMA_LIST_KEYWORDS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_SCHEMA_MAP_KEYWORDS = frozenset({"properties", "patternProperties", "dependentSchemas"})
_REMAINDER_KEYWORDS = frozenset({"additionalProperties", "items", "unevaluatedProperties", "unevaluatedItems"})
_SUBSCHEMA_KEYWORDS = _REMAINDER_KEYWORDS | {"not", "if", "then", "else", "contains", "propertyNames"}
_ANNOTATION_KEYWORDS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"format", "contentEncoding", "contentMediaType"}
)
_ASSERTION_KEYWORDS = frozenset(
    {"type", "enum", "const", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"minLength", "maxLength", "pattern", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains"}
    | {"minProperties", "maxProperties", "required", "dependentRequired"}
)
_UNSUPPORTED_KEYWORDS = frozenset({"dependencies", "$dynamicRef", "$recursiveRef"})
# Under these, loosening one part of a schema can tighten the whole.
_NON_MONOTONIC_KEYWORDS = frozenset(
    {"not", "if", "then", "else", "maxContains", "unevaluatedProperties", "unevaluatedItems"}
)


@dataclass(frozen=True, slots=True)
class PortableSchema:
    """A self-contained draft 2020-12 copy of a schema."""

    schema: Json
    is_exact: bool
    """Whether it accepts exactly the same values as the original."""


def make_portable(
    schema: Json, *, allow_refs: bool = True, allow_lookaround: bool = True, for_grammar: bool = False
) -> PortableSchema:
    """Return a copy of `schema` with its references inlined. Nothing is fetched.

    Args:
        schema: A JSON Schema of any draft.
        allow_refs: Whether a recursive subschema may move to `$defs`. If not, it is unconstrained where it recurs.
        allow_lookaround: Whether a pattern may use lookaround. If not, the pattern moves into the description.
        for_grammar: Whether to move what llama.cpp or OpenAI rejects into the description.
    """
    copier = _SchemaCopier(schema, allow_refs, allow_lookaround, for_grammar, is_lossy=False)
    copy = copier.copy_root()
    if copier.is_exact:
        return PortableSchema(copy, is_exact=True)
    return PortableSchema(
        _SchemaCopier(schema, allow_refs, allow_lookaround, for_grammar, is_lossy=True).copy_root(), is_exact=False
    )


def append_description(schema: Json, sentence: str) -> Json:
    """Return a copy of `schema` with `sentence` appended to its description."""
    return {**schema, "description": f"{schema.get('description', '')} {sentence}".strip()}


class _SchemaCopier:
    def __init__(
        self, root: Json, allow_refs: bool, allow_lookaround: bool, for_grammar: bool, *, is_lossy: bool
    ) -> None:
        self.is_exact = True
        self._root, self._allow_refs, self._allow_lookaround, self._is_lossy = (
            root,
            allow_refs,
            allow_lookaround,
            is_lossy,
        )
        self._for_grammar = for_grammar
        self._size = 0
        self._definitions_queue: list[tuple[str, Any, Json]] = []
        self._definition_names: dict[int, str] = {}

    def copy_root(self) -> Json:
        copy = self._copy_node(self._root, self._root, ())
        definitions = {}
        for name, target, resource in self._definitions_queue:  # grows during the iteration
            definitions[name] = self._copy_node(target, resource, ())
        return {**copy, "$defs": definitions} if definitions else copy

    def _copy_node(self, node: Any, resource: Json, ancestor_ids: tuple[int, ...]) -> Json:
        """Copy `node`.

        `resource` is the schema that `#` refers to, and `ancestor_ids` identify the enclosing schemas.
        """
        self._size += 10
        if isinstance(node, bool):
            return {} if node else {"not": {}}
        if not isinstance(node, dict) or len(ancestor_ids) > _MAX_DEPTH:
            self.is_exact = False
            return {}
        if isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
            resource = node
        ancestor_ids = (*ancestor_ids, id(node))
        copy: Json = {}
        for key, value in _upgrade_tuple_items(node).items():
            if self._is_lossy and key in _NON_MONOTONIC_KEYWORDS:
                continue
            if key in _REMAINDER_KEYWORDS and isinstance(value, bool):
                copy[key] = value
            elif key in _SUBSCHEMA_KEYWORDS:
                copy[key] = self._copy_node(value, resource, ancestor_ids)
            elif key in _SCHEMA_LIST_KEYWORDS and isinstance(value, list) and value:
                copy[key] = [self._copy_node(subschema, resource, ancestor_ids) for subschema in value]
            elif (
                key in _SCHEMA_MAP_KEYWORDS
                and isinstance(value, dict)
                and _is_valid_keyword(key, {name: {} for name in value})
            ):
                self._size += sum(map(len, value))
                copy[key] = {
                    name: self._copy_node(subschema, resource, ancestor_ids) for name, subschema in value.items()
                }
            elif (key in _ASSERTION_KEYWORDS or key in _ANNOTATION_KEYWORDS) and _is_valid_keyword(key, value):
                text = json.dumps(value)
                self._size += len(text)
                copy[key] = json.loads(text)
            elif (
                key in _ASSERTION_KEYWORDS
                or key in _SCHEMA_LIST_KEYWORDS
                or key in _SCHEMA_MAP_KEYWORDS
                or key in _UNSUPPORTED_KEYWORDS
            ):
                self.is_exact = False
        copy = self._apply_provider_rules(copy)
        if "$ref" in node:
            target = self._copy_reference(node["$ref"], resource, ancestor_ids)
            if copy.keys() <= _ANNOTATION_KEYWORDS:
                copy = {**target, **copy}
            else:
                copy["allOf"] = [target, *copy.get("allOf", ())]
        return self._adapt_to_grammar(copy) if self._for_grammar else copy

    def _adapt_to_grammar(self, copy: Json) -> Json:
        adapter = NodeAdapter(copy)
        self.is_exact &= adapter.is_exact
        return append_description(adapter.node, " ".join(adapter.sentences)) if adapter.sentences else adapter.node

    @cached_property
    def _definition_suffix(self) -> str:
        """The tools of one llama.cpp request share a namespace of definitions."""
        return f"_{zlib.crc32(ascii(self._root).encode()):08x}" if self._for_grammar else ""

    def _apply_provider_rules(self, copy: Json) -> Json:
        if copy.get("format") == FILE_FORMAT:
            del copy["format"]
        if self._is_lossy and "oneOf" in copy:
            copy.setdefault("anyOf", copy.pop("oneOf"))
        types = copy.get("type", [])
        if "array" in (types if isinstance(types, list) else [types]):
            copy.setdefault("items", {})  # OpenAI rejects an array without `items`
        if not self._allow_lookaround and LOOKAROUND.search(copy.get("pattern", "")):
            self.is_exact = False
            sentence = f"Must match {copy.pop('pattern')}"
            return append_description(copy, sentence)
        return copy

    def _copy_reference(self, ref: Any, resource: Json, ancestor_ids: tuple[int, ...]) -> Json:
        target = _resolve_reference(ref, resource)
        if not isinstance(target, dict):
            return self._copy_node(target, resource, ancestor_ids)
        if (
            id(target) not in ancestor_ids
            and self._size < _MAX_INLINED_CHARACTERS
            and len(ancestor_ids) < _MAX_DEPTH // 2
        ):
            return self._copy_node(target, resource, ancestor_ids)
        label = re.sub(r"[^A-Za-z0-9]", "", ref.rpartition("/")[2])[:40] or "Root"
        if self._allow_refs and "$ref" not in target:  # a cycle of bare references would never resolve
            if id(target) not in self._definition_names:
                name = f"{label}_{len(self._definitions_queue) + 1}{self._definition_suffix}"
                self._definition_names[id(target)] = name
                self._definitions_queue.append((name, target, resource))
            return {"$ref": f"#/$defs/{self._definition_names[id(target)]}"}
        self.is_exact = False
        placeholder = self._copy_node({"type": target["type"]} if "type" in target else {}, resource, ())
        return append_description(placeholder, f"A nested {label}.")


def _upgrade_tuple_items(node: Json) -> Json:
    if not isinstance(node.get("items"), list):
        return node
    return {**node, "prefixItems": node["items"], "items": node.get("additionalItems", True)}


def _is_valid_keyword(keyword: str, value: Any) -> bool:
    try:
        text = json.dumps(value, allow_nan=False)  # pydantic keeps an infinite default in the schema
    except TypeError, ValueError:
        return False
    can_compile = _can_compile_cached if len(text) <= _MAX_CACHED_CHARACTERS else _can_compile
    return can_compile(keyword, text)


def _can_compile(keyword: str, value_json: str) -> bool:
    try:
        Draft202012Validator({keyword: json.loads(value_json)})
    except TypeError, ValueError:
        return False
    return True


_can_compile_cached = lru_cache(maxsize=4096)(_can_compile)


def _resolve_reference(ref: Any, resource: Json) -> Any:
    """Return the target of `ref` within `resource`, or None."""
    if not isinstance(ref, str):
        return None
    document, _, fragment = ref.partition("#")
    if document and document != resource.get("$id"):
        return None
    if fragment and not fragment.startswith("/"):
        return next(
            (definition for definition in _iterate_definitions(resource) if definition.get("$anchor") == fragment), None
        )
    return resolve_pointer(fragment, resource)


def _iterate_definitions(resource: Json) -> Iterator[Json]:
    if isinstance(definitions := resource.get("$defs"), dict):
        yield from (definition for definition in definitions.values() if isinstance(definition, dict))
