"""Schemas of one argument that llama.cpp cannot convert to a grammar, or converts to a wrong one."""

from depute.protocol.tools import Tool

INTEGER = {"type": "integer", "minimum": 0, "maximum": 9}


def create_string_schema(**keywords):
    return {"type": "string", **keywords}


def create_argument_tool(name, schema):
    """Return a tool whose only argument, `value`, has `schema`."""
    root = {"type": "object", "properties": {"value": schema}, "required": ["value"], "additionalProperties": False}
    return Tool("test", name, "A test.", root)


REJECTED_SCHEMAS = {
    "max_length": create_string_schema(maxLength=2000),
    "min_length": create_string_schema(minLength=2000),
    "max_items": {"type": "array", "items": INTEGER, "maxItems": 1999},
    "min_items": {"type": "array", "items": INTEGER, "minItems": 5000},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "unanchored": create_string_schema(pattern="[a-z]+"),
    "digit_escape": create_string_schema(pattern=r"^\d{4}$"),
    "word_escape": create_string_schema(pattern=r"^\w+$"),
    "slash_escape": create_string_schema(pattern=r"^a\/b$"),
    "escape_in_set": create_string_schema(pattern=r"^[a-z\-\.]+$"),
    "unicode_property": create_string_schema(pattern=r"^\p{L}+$"),
    "long_repetition": create_string_schema(pattern="^[a-z]{1,4096}$"),
    "boolean_items": {"type": "array", "prefixItems": [INTEGER], "items": False},
    "reference_property": {"type": "object", "properties": {"$ref": {"type": "string"}}},
    "reference_default": {"type": "object", "default": {"$ref": "other.json"}},
    "bracket_in_name": {"type": "object", "properties": {"filter[id]": INTEGER}, "additionalProperties": True},
}
"""Each of these fails the request, or disables the grammar of all its tools."""

FATAL_SCHEMAS = {
    "empty_length_range": create_string_schema(minLength=5, maxLength=1),
    "large_minimum": {"type": "integer", "minimum": 2 * 10**17},
    "nullable_repetition": create_string_schema(pattern="^(a*)*$"),
    "bare_bracket": create_string_schema(pattern="^a]$"),
}
"""By the converter's source, these can hang the server or exhaust its memory, so they are sent only after export."""

MISREAD_SCHEMAS = {
    "all_of": {"allOf": [{"type": "string", "maxLength": 3}, {"minLength": 1}]},
    "optional_escape": create_string_schema(pattern=r"^ab\.?c$"),
    "quote": create_string_schema(pattern='^a"b$'),
    "tuple": {"type": "array", "prefixItems": [INTEGER, INTEGER], "minItems": 2, "maxItems": 2, "items": {}},
    "any_value": {},
}
"""The grammars of these exclude valid arguments."""

PROBLEM_SCHEMAS = REJECTED_SCHEMAS | FATAL_SCHEMAS | MISREAD_SCHEMAS
