"""What the export changes for llama.cpp and OpenAI. `make test-llama` sends the same schemas to a real server."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from depute.protocol.tools import Tool
from depute.skills.export import export, get_model_schema, get_parameters_schema
from support.grammar_schemas import INTEGER, PROBLEM_SCHEMAS, create_argument_tool, create_string_schema

ANY_VALUE = {"description": "Any JSON value."}


def export_argument(schema):
    """Return the exported `schema`, which is the same in the loop and in each format that llama.cpp serves."""
    tool = create_argument_tool("skill", schema)
    root = get_model_schema(tool)
    assert export([tool], "openai")[0]["function"]["parameters"] == root
    assert export([tool], "openai-responses")[0]["parameters"] == root
    assert export([tool], "anthropic")[0]["input_schema"] == root
    return root["properties"]["value"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_length", create_string_schema(description="maxLength: 2000.")),
        ("min_length", create_string_schema(description="minLength: 2000.")),
        ("empty_length_range", create_string_schema(description="minLength: 5. maxLength: 1.")),
        ("max_items", {"type": "array", "items": INTEGER, "description": "maxItems: 1999."}),
        ("min_items", {"type": "array", "items": INTEGER, "description": "minItems: 5000."}),
        ("int64", {"type": "integer", "description": f"minimum: {-(2**63)}. maximum: {2**63 - 1}."}),
        ("boolean_items", {"type": "array", "prefixItems": [INTEGER], "items": ANY_VALUE, "maxItems": 1}),
        ("reference_default", {"type": "object", "description": 'default: {"$ref": "other.json"}.'}),
        ("all_of", create_string_schema(minLength=1, maxLength=3)),
        ("any_value", ANY_VALUE),
    ],
)
def test_a_keyword_that_breaks_the_grammar_is_replaced(name, expected):
    assert export_argument(PROBLEM_SCHEMAS[name]) == expected


def test_a_property_named_ref_can_still_be_sent():
    schema = export_argument(PROBLEM_SCHEMAS["reference_property"])
    assert (schema["properties"], schema["additionalProperties"]) == ({}, True)
    assert "`$ref`" in schema["description"]


def test_supported_constraints_are_kept():
    schema = {"type": "array", "maxItems": 1000, "items": create_string_schema(maxLength=1000, pattern="^[A-Z]{3}$")}
    assert export_argument(schema) == schema


def test_other_formats_and_questions_keep_the_constraints():
    tool = create_argument_tool("skill", create_string_schema(maxLength=2000, pattern=r"\p{L}"))
    assert export([tool], "mcp")[0]["inputSchema"] == get_parameters_schema(tool) == tool.input_schema
    assert export([tool], "gemini")[0]["functionDeclarations"][0]["parametersJsonSchema"] == tool.input_schema


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^\d{4}-\d+?$", "^[0-9]{4}-[0-9]+$"),
        (r"^a\/b\.c$", r"^a/b\.c$"),
        (r"^[\d\-\.]+$", r"^[0-9\x2D.]+$"),
        (r"^ab\.?é*$", r"^ab(\.)?(é)*$"),
        ("^(?:a|b*)?(c+d?)*$", "^(?:a|b*)?(c+d?)*$"),
    ],
)
def test_a_pattern_is_rewritten_to_an_equivalent_one(pattern, expected):
    assert export_argument(create_string_schema(pattern=pattern)) == create_string_schema(pattern=expected)


@pytest.mark.parametrize(
    "pattern",
    [
        *("a+", "^a", r"^a\$", "^a|b$", r"^\w+$", r"^[^\s]$", r"^\p{L}+$", "^(?<year>a)$", '^a"b$', r"^a\\b$"),
        *("^a{1,4096}$", "^(a{999}b{999})?$", "^(a*)*$", "^(a|)+$", "^(a?b?){2,}$"),
    ],
)
def test_another_pattern_moves_into_the_description(pattern):
    schema = export_argument(create_string_schema(pattern=pattern))
    assert schema == create_string_schema(description=f"Must match {pattern}")


def test_a_unicode_property_in_a_key_pattern_moves_into_the_description():
    schema = export_argument(
        {"type": "object", "patternProperties": {r"^\p{L}$": INTEGER}, "additionalProperties": False}
    )
    assert ("patternProperties" in schema, schema["additionalProperties"]) == (False, True)
    assert json.dumps(r"^\p{L}$") in schema["description"]


TERMS = st.sampled_from(["a", "é", ".", r"\.", r"\-", r"\d", r"[\d\-]", r"[^a\.]", r"[\^a]", "(a|)", r"(?:\.1|a)"])
QUANTIFIERS = st.sampled_from(["", "", "?", "*", "+?", "{2}", "{0,2}"])


@settings(max_examples=60)
@given(st.lists(st.tuples(TERMS, QUANTIFIERS).map("".join), min_size=1, max_size=3), st.data())
def test_a_rewritten_pattern_matches_the_same_strings(terms, data):
    pattern = f"^{''.join(terms)}$"
    schema = export_argument(create_string_schema(pattern=pattern))
    if "pattern" not in schema:
        assert re.search(r"\(a\|\)[*+{]", pattern)
        return
    for text in data.draw(st.lists(st.text("aé.-1^", max_size=3), min_size=10, max_size=10)):
        assert bool(re.search(schema["pattern"], text)) == bool(re.search(pattern, text))


def test_recursive_definitions_of_different_tools_have_different_names():
    class Node(BaseModel):
        children: list[Node]

    first = Node.model_json_schema()
    second = json.loads(json.dumps(first).replace("children", "parents"))
    entries = export([Tool("a", "first", "", first), Tool("a", "second", "", second)], "openai-responses")
    assert len({name for entry in entries for name in entry["parameters"]["$defs"]}) == 2


def test_no_sentence_follows_a_pattern_in_a_description():
    schema = create_string_schema(pattern=r"^\p{L}+$", maxLength=5000)
    assert export_argument(schema) == create_string_schema(description=r"maxLength: 5000. Must match ^\p{L}+$")
