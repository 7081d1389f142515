"""Restricts a schema to what llama.cpp converts to a grammar, and OpenAI accepts.

llama.cpp compiles all the tools of a request to one grammar. One keyword that it rejects fails the request or
disables the whole grammar, and one that it misreads prevents the model from generating valid arguments.
"""

import json
import re
from typing import Any

from depute.protocol.base import Json
from depute.skills.export.patterns import MAX_REPETITIONS, is_openai_pattern, to_grammar_pattern

_MAX_INTEGER_BOUND = 10**15 - 1
"""The grammar of an integer has at most 16 digits."""
_INTEGER_BOUNDS = {"minimum": 0, "exclusiveMinimum": 1, "maximum": 0, "exclusiveMaximum": -1}
"""What to add to each keyword's value to get an inclusive bound."""
_PLAIN_PROPERTY_NAME = re.compile(r"[\w$@.:/ -]*", re.ASCII)
_ARRAY_KEYWORDS = frozenset({"items", "prefixItems", "contains", "minContains"})
"""These depend on each other, so a merge takes all of them from one schema."""
_PATTERN_PREFIX = "Must match "
_ANY_VALUE_DESCRIPTION = "Any JSON value."


class NodeAdapter:
    """Adapts one schema node, whose subschemas are already adapted. The result accepts at least the same values.

    Attributes:
        node: The adapted copy.
        sentences: Describe the removed constraints, for the node's description.
        is_exact: Whether `node` accepts exactly the same values as the original.
    """

    def __init__(self, node: Json) -> None:
        self.node = dict(node)
        self.sentences: list[str] = []
        self.is_exact = True
        self._merge_all_of()
        self._adapt_patterns()
        self._adapt_counts("minLength", "maxLength")
        self._adapt_counts("minItems", "maxItems")
        self._adapt_integer_bounds()
        self._remove_reference_keys()
        self._adapt_items()
        self._adapt_unconstrained_subschemas()
        # Nothing delimits the end of a pattern, so no sentence may follow it.
        self.sentences.sort(key=lambda sentence: sentence.startswith(_PATTERN_PREFIX))

    def _describe_keyword(self, keyword: str) -> None:
        self.sentences.append(f"{keyword}: {json.dumps(self.node.pop(keyword))}.")
        self.is_exact = False

    def _merge_all_of(self) -> None:
        """llama.cpp reads any `allOf` as an object, and requires all of its properties."""
        parts = [self.node, *self.node.get("allOf", ())]
        keywords = {keyword for part in parts for keyword in part}
        if len(parts) == 1 or "$ref" in keywords or ("properties" in keywords and keywords & {"anyOf", "oneOf"}):
            return
        merged: Json = {}
        for part in parts:
            for keyword, value in part.items():
                if keyword in ("properties", "patternProperties"):
                    current = merged.setdefault(keyword, {})
                    current |= {name: field for name, field in value.items() if _is_unconstrained(current.get(name))}
                elif keyword == "required":
                    merged[keyword] = list(dict.fromkeys([*merged.get(keyword, ()), *value]))
                elif keyword == "description" and keyword in merged:
                    merged[keyword] += f" {value}"
                elif keyword != "allOf" and keyword not in _ARRAY_KEYWORDS:
                    merged.setdefault(keyword, value)
        array_part = max(parts, key=lambda part: (not _is_unconstrained(part.get("items")), "items" in part))
        self.node = merged | {keyword: value for keyword, value in array_part.items() if keyword in _ARRAY_KEYWORDS}
        self.is_exact = False

    def _adapt_patterns(self) -> None:
        node = self.node
        if "pattern" in node:
            if pattern := to_grammar_pattern(node["pattern"]):
                node["pattern"] = pattern
            else:
                self.sentences.append(_PATTERN_PREFIX + node.pop("pattern"))
                self.is_exact = False
        if not all(map(is_openai_pattern, node.get("patternProperties", ()))):
            self._describe_keyword("patternProperties")
            node["additionalProperties"] = True

    def _adapt_counts(self, min_keyword: str, max_keyword: str) -> None:
        node = self.node
        # An empty range makes llama.cpp allocate rules until it runs out of memory.
        is_empty = node.get(min_keyword, 0) > node.get(max_keyword, node.get(min_keyword, 0))
        for keyword in (min_keyword, max_keyword):
            if keyword in node and (is_empty or node[keyword] > MAX_REPETITIONS):
                self._describe_keyword(keyword)
            elif keyword in node:
                node[keyword] = int(node[keyword])

    def _adapt_integer_bounds(self) -> None:
        types = self.node.get("type", [])
        if "integer" not in (types if isinstance(types, list) else [types]):
            return
        bounds = {key: self.node[key] + offset for key, offset in _INTEGER_BOUNDS.items() if key in self.node}
        lower_bounds = [bound for key, bound in bounds.items() if key.endswith("inimum")]
        upper_bounds = [bound for key, bound in bounds.items() if key.endswith("aximum")]
        is_empty = any(lower > upper for lower in lower_bounds for upper in upper_bounds)
        for keyword, bound in bounds.items():
            if is_empty or abs(bound) > _MAX_INTEGER_BOUND or bound % 1:
                self._describe_keyword(keyword)

    def _remove_reference_keys(self) -> None:
        """llama.cpp resolves every `$ref` key, even the name of a property or a key in a default value."""
        node = self.node
        for keyword in ("default", "examples", "const", "enum", "dependentRequired", "dependentSchemas"):
            if '"$ref":' in json.dumps(node.get(keyword)) or (keyword == "enum" and node.get(keyword) == []):
                self._describe_keyword(keyword)
        if "$ref" in node.get("patternProperties", ()):
            self._describe_keyword("patternProperties")
            node["additionalProperties"] = True
        if "$ref" in node.get("properties", ()):
            node["properties"] = dict(node["properties"])
            self.sentences.append(f"Also takes `$ref`: {json.dumps(node['properties'].pop('$ref'))}.")
            node["additionalProperties"], self.is_exact = True, False

    def _adapt_items(self) -> None:
        """llama.cpp applies `items` to the elements of `prefixItems` too, and rejects a boolean."""
        node = self.node
        if node.get("items") is False:
            prefix_length = len(node.get("prefixItems", ()))
            node["maxItems"], node["items"] = min(node.get("maxItems", prefix_length), prefix_length), {}
            self._adapt_counts("minItems", "maxItems")
        elif "prefixItems" in node and not _is_unconstrained(node.get("items")):
            self._describe_keyword("items")
            node["items"] = {}

    def _adapt_unconstrained_subschemas(self) -> None:
        """llama.cpp reads `{}` as any object, and a schema with only a description as any value."""
        node = self.node
        if "items" in node:
            node["items"] = _describe_if_empty(node["items"])
        if "properties" in node:
            node["properties"] = {name: _describe_if_empty(field) for name, field in node["properties"].items()}
        for keyword in node.keys() & {"anyOf", "oneOf", "prefixItems"}:
            node[keyword] = list(map(_describe_if_empty, node[keyword]))
        if node.get("additionalProperties", False) is False:
            return
        if _is_unconstrained(node["additionalProperties"]):
            node["additionalProperties"] = True
        # The rule for additional keys holds the characters of the declared names without escapes.
        if not all(map(_PLAIN_PROPERTY_NAME.fullmatch, node.get("properties", ()))):
            self._describe_keyword("additionalProperties")


def _is_unconstrained(schema: Any) -> bool:
    return schema in (None, True) or (isinstance(schema, dict) and schema.keys() <= {"title", "description"})


def _describe_if_empty(schema: Any) -> Any:
    if not _is_unconstrained(schema):
        return schema
    return {"description": _ANY_VALUE_DESCRIPTION} | (schema if isinstance(schema, dict) else {})
