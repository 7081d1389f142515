import json
import re
import socket
import subprocess
import sys
from enum import Enum
from typing import get_args

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from jsonschema_rs import Draft202012Validator
from pydantic import BaseModel, TypeAdapter

from depute.errors import DeputeError
from depute.protocol.card_reader import parse_card
from depute.protocol.files import File
from depute.protocol.tools import Tool, extract_tools
from depute.skills.export import Format, arguments_for, export, tool_names
from support.paths import ROOT
from support.sdk_types import TOOL_TYPES, assert_matches_sdk_type

FORMATS = get_args(Format)
TEXT = {"type": "string"}
parametrize_formats = pytest.mark.parametrize("format", FORMATS)


class Colour(Enum):
    RED = "red"


class Node(BaseModel):
    colour: Colour
    children: list[Node] = []


class ById(BaseModel):
    id: int


class ByName(BaseModel):
    name: str


def create_closed_schema(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def create_tool(schema, skill="skill", **options):
    return Tool("agent", skill, "Does it.", schema, **options)


def is_valid(schema, value):
    return Draft202012Validator(schema, offline=True).is_valid(value)


def export_declarations(tools, format):
    """Export `tools`, validate them against provider rules and SDK types, and return (declaration, schema) pairs."""
    entries = json.loads(json.dumps(export(tools, format), allow_nan=False))
    for entry in entries:
        assert_matches_sdk_type(TOOL_TYPES[format], entry)
    if format == "gemini":
        [wrapper] = entries
        entries = wrapper["functionDeclarations"]
    key = {"anthropic": "input_schema", "gemini": "parametersJsonSchema", "mcp": "inputSchema"}.get(format)
    declarations = []
    for entry in entries:
        entry = entry["function"] if format == "openai" else entry
        schema = entry[key or "parameters"]
        assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", entry["name"])
        assert schema["type"] == "object"
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref"}
        Draft202012Validator(schema, offline=True)  # valid, and every reference resolves
        if format == "gemini":
            assert not re.search(r'"\$(ref|defs)"', json.dumps(schema))
        if format == "anthropic":
            assert all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in schema["properties"])
        declarations.append((entry, schema))
    assert len(declarations) == len(tools)
    return declarations


def export_schema(schema, format):
    [(declaration, schema)] = export_declarations([create_tool(schema)], format)
    return schema, declaration.get("strict", False)


def test_each_format_matches_its_provider_structure():
    schema = create_closed_schema(zone=TEXT)
    common_fields = {"name": "agent__skill", "description": "Does it."}
    hints = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False}
    assert {format: export([create_tool(schema)], format) for format in FORMATS} == {
        "openai": [{"type": "function", "function": {**common_fields, "parameters": schema, "strict": True}}],
        "openai-responses": [{"type": "function", **common_fields, "parameters": schema, "strict": True}],
        "anthropic": [{**common_fields, "input_schema": schema, "strict": True}],
        "gemini": [{"functionDeclarations": [{**common_fields, "parametersJsonSchema": schema}]}],
        "mcp": [{**common_fields, "title": "agent.skill", "inputSchema": schema, "annotations": hints}],
    }
    assert [export([], format) for format in FORMATS] == [[]] * 5
    with pytest.raises(DeputeError, match="Did you mean anthropic"):
        export([], "antropic")


@parametrize_formats
def test_nested_models_enums_and_files_are_inlined(format):
    class Input(BaseModel):
        who: ById | None
        colour: Colour = Colour.RED
        receipt: File

    schema, _ = export_schema(Input.model_json_schema(), format)
    assert not re.search(r"\$ref|a2a-file", json.dumps(schema))
    valid_arguments = {"who": {"id": 1}, "colour": "red", "receipt": {"url": "x"}}
    assert is_valid(schema, valid_arguments)
    assert not is_valid(schema, {**valid_arguments, "colour": "blue"})
    assert not is_valid(schema, {**valid_arguments, "who": {"id": "x"}})


@parametrize_formats
def test_a_recursive_schema_is_preserved_or_truncated_for_gemini(format):
    def create_tree(colour):
        return {"colour": "red", "children": [{"colour": "red", "children": [{"colour": colour}]}]}

    schema, _ = export_schema(Node.model_json_schema(), format)
    assert is_valid(schema, create_tree("red"))
    assert not is_valid(schema, {"colour": "blue"})
    assert is_valid(schema, create_tree("blue")) == (format == "gemini")


@parametrize_formats
def test_a_union_at_the_root_becomes_a_plain_object(format):
    schema, strict = export_schema(TypeAdapter(ById | ByName).json_schema(), format)
    assert is_valid(schema, {"id": 1}) and is_valid(schema, {"name": "Ada"}) and not is_valid(schema, {"id": "Ada"})
    assert (schema["description"], strict) == ("Give one of: id; name.", False)


@parametrize_formats
def test_additional_properties_of_a_mapping_are_preserved(format):
    counts = create_closed_schema(counts=TypeAdapter(dict[str, int]).json_schema())
    assert export_schema(counts, format) == (counts, False)


@pytest.mark.parametrize(("format", "max_tools"), [("openai", 128), ("gemini", 512)])
def test_exceeding_the_provider_tool_limit_raises(format, max_tools):
    tools = [create_tool(create_closed_schema(), f"s{n}") for n in range(max_tools + 1)]
    export_declarations(tools[:max_tools], format)
    with pytest.raises(DeputeError, match=f"at most {max_tools} tools.* {max_tools + 1}"):
        export(tools, format)


def create_nested_schema(levels):
    return create_closed_schema(x=create_nested_schema(levels - 1)) if levels else TEXT


@pytest.mark.parametrize(
    ("schema", "openai", "anthropic"),
    [
        (create_closed_schema(x={"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}), True, True),
        (create_closed_schema([], x={"type": "integer", "default": 5}), False, True),
        (create_closed_schema(x={"type": "integer", "minimum": 1}), True, False),
        (create_closed_schema(x={"type": "array", "items": TEXT, "minItems": 2}), True, False),
        (create_closed_schema(x={"type": "array", "items": {"$ref": "#"}}), True, False),
        (create_closed_schema(x={"type": "string", "format": "uri"}), False, True),
        (create_closed_schema(x={"type": "integer", "enum": list(range(1001))}), False, True),
        (create_nested_schema(11), False, True),
        (create_closed_schema(x=ById.model_json_schema()), False, False),
        (create_closed_schema(x={"oneOf": [TEXT, {"type": "null"}]}), False, False),
        (create_closed_schema(x={"type": "array"}), False, False),
        (create_closed_schema(x={"type": "string", "pattern": "^(?!0)"}), False, False),
    ],
)
def test_strict_mode_is_enabled_only_for_compatible_schemas(schema, openai, anthropic):
    assert (export_schema(schema, "openai")[1], export_schema(schema, "anthropic")[1]) == (openai, anthropic)


@pytest.mark.parametrize(
    ("schema", "max_tools"),
    [
        (create_closed_schema(), 20),
        (create_closed_schema([], a=TEXT, b=TEXT), 12),
        (create_closed_schema(a={"type": ["string", "null"]}), 16),
    ],
)
def test_anthropic_strict_limits_apply_across_all_tools(schema, max_tools):
    entries = export([create_tool(schema, f"s{n}") for n in range(30)], "anthropic")
    assert ["strict" in entry for entry in entries] == [True] * max_tools + [False] * (30 - max_tools)


def test_lookahead_moves_into_the_description_for_openai():
    amount = {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$"}
    schema, _ = export_schema(create_closed_schema(amount=amount), "openai-responses")
    assert schema["properties"]["amount"] == {"type": "string", "description": f"Must match {amount['pattern']}"}


def test_unsupported_argument_names_are_still_validated_for_anthropic():
    schema, _ = export_schema(create_closed_schema(**{"filter[año]": TEXT}), "anthropic")
    assert [is_valid(schema, arguments) for arguments in ({"filter[año]": "x"}, {"filter[año]": 1}, {})] == [
        True,
        False,
        False,
    ]


@parametrize_formats
def test_a_remote_reference_is_never_fetched(format):
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"}
        schema, strict = export_schema(
            create_closed_schema(a=remote, b={"oneOf": [remote, TEXT]}, c={"not": remote}), format
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert is_valid(schema, {"a": 1, "b": "x", "c": 1}) and not strict


EXPONENTIAL_DEFINITIONS = {
    f"d{n}": create_closed_schema(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(60)
}
PATHOLOGICAL_SCHEMAS = [
    {},
    {"$ref": "#"},
    {"$ref": 3, "type": "dict", "required": True, "properties": [], "anyOf": []},
    create_closed_schema(
        a={"$ref": "#/$defs/missing"}, b=None, c=False, d={"pattern": "("}, e={"default": float("inf")}
    ),
    create_closed_schema(a={"type": "array", "items": [TEXT], "additionalItems": False}, b={"exclusiveMinimum": True}),
    {"$ref": "#/$defs/d0", "$defs": EXPONENTIAL_DEFINITIONS},
    create_nested_schema(400),
]


@parametrize_formats
def test_pathological_schemas_do_not_fail_the_export(format):
    declarations = export_declarations(
        [
            create_tool(schema, f"s{n}")
            for n, schema in enumerate([*PATHOLOGICAL_SCHEMAS, create_closed_schema(x=TEXT)])
        ],
        format,
    )
    assert declarations[-1][1] == create_closed_schema(x=TEXT)
    assert len(json.dumps(declarations)) < 2_000_000


@parametrize_formats
def test_a_non_object_root_is_wrapped_and_unwrapped(format):
    nodes = TypeAdapter(list[Node]).json_schema()
    assert is_valid(export_schema(nodes, format)[0], {"input": [{"colour": "red"}]})
    assert arguments_for(create_tool(nodes), {"input": []}) == []
    assert arguments_for(create_tool(create_closed_schema(input=TEXT)), {"input": "x"}) == {"input": "x"}


def test_mcp_annotations_and_output_schema_match_the_skill():
    def export_mcp_tool(**options):
        return export([create_tool(create_closed_schema(), **options)], "mcp")[0]

    assert export_mcp_tool(effect="pure")["annotations"]["readOnlyHint"] is True
    assert export_mcp_tool(effect="idempotent")["annotations"] == export_mcp_tool()["annotations"]
    short_string_schema = {"type": "string", "maxLength": 1}
    assert export_mcp_tool(output_schema=short_string_schema)["outputSchema"] == short_string_schema
    assert export_mcp_tool(output_schema=short_string_schema, streams=True)["outputSchema"] == TEXT
    nodes = export_mcp_tool(output_schema=Node.model_json_schema(), streams=True)["outputSchema"]
    assert is_valid(nodes, [{"colour": "red", "children": [{"colour": "red"}]}])
    assert not is_valid(nodes, [{"colour": "red", "children": [{}]}])


def test_a_skill_declared_twice_is_exported_once_with_a_warning(caplog):
    first = create_tool(create_closed_schema())
    assert tool_names([first, create_tool(create_closed_schema(x=TEXT))]) == {"agent__skill": first}
    assert "agent.skill" in caplog.text


NAME_STRATEGY = st.text("a_.1é", max_size=4) | st.text("ab", max_size=2).map(lambda end: "x" * 70 + end)


@seed(1)
@settings(database=None, deadline=None)
@given(st.lists(st.tuples(NAME_STRATEGY, NAME_STRATEGY), unique=True, min_size=1, max_size=30))
def test_tool_names_are_valid_unique_and_stable(pairs):
    tools = [Tool(agent, skill, "", {}) for agent, skill in [*pairs, ("b_", "c"), ("b", "_c")]]
    tools_by_name = tool_names(tools)
    assert [tools_by_name[item["name"]] for item, _ in export_declarations(tools, "mcp")] == tools
    assert all(tool_names([item]) == {name: item} for name, item in tools_by_name.items())


KEY_STRATEGY = st.sampled_from(["a", "b", "$c"])
VALUE_STRATEGY = st.recursive(
    st.sampled_from([None, 0, 7, "", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEY_STRATEGY, inner),
    max_leaves=4,
)
LEAF_STRATEGY = st.sampled_from(
    [
        *(TEXT, {}, {"type": "integer", "minimum": 1}, {"enum": ["a", None]}, {"type": "string", "pattern": "^(?!a)"}),
        *({"minLength": 2000}, {"pattern": r"^\d*$"}, {"type": "array", "prefixItems": [TEXT], "items": False}),
    ]
)


def create_object_strategy(inner):
    return st.fixed_dictionaries(
        {"type": st.just("object"), "properties": st.dictionaries(KEY_STRATEGY, inner)},
        optional={
            "required": st.lists(KEY_STRATEGY, unique=True, max_size=1),
            "additionalProperties": st.just(False) | inner,
        },
    )


def extend_schema_strategy(inner):
    return (
        create_object_strategy(inner)
        | st.builds(lambda schema: {"type": "array", "items": schema}, inner)
        | st.builds(lambda schema: {"not": schema}, inner)
        | st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=2))
    )


SCHEMA_STRATEGY = st.recursive(LEAF_STRATEGY | st.just({"$ref": "#/$defs/node"}), extend_schema_strategy, max_leaves=5)


@seed(2)
@settings(database=None, deadline=None, max_examples=150)
@given(
    create_object_strategy(SCHEMA_STRATEGY),
    create_object_strategy(SCHEMA_STRATEGY),
    st.lists(st.dictionaries(KEY_STRATEGY, VALUE_STRATEGY), min_size=5, max_size=10),
)
def test_an_exported_schema_is_a_superset_and_equivalent_when_strict(root, node, calls):
    original = {**root, "$defs": {"node": node}}
    before = json.dumps(original)
    for format in FORMATS:
        schema, strict = export_schema(original, format)
        for call in calls:
            valid_before, valid_after = is_valid(original, call), is_valid(schema, call)
            assert valid_after == valid_before if strict else valid_after >= valid_before
    assert json.dumps(original) == before


@seed(3)
@settings(database=None, deadline=None)
@given(SCHEMA_STRATEGY, create_object_strategy(SCHEMA_STRATEGY))
def test_any_root_schema_can_be_exported(root, node):
    for format in FORMATS:
        export_schema({**root, "$defs": {"node": node}}, format)


def test_the_routing_datasets_can_be_exported():
    """Reads ../shared/data/routing beside the checkout."""
    paths = sorted(ROOT.parent.glob("shared/data/routing/*/skills.jsonl"))
    if not paths:
        pytest.skip("../shared/data/routing is absent")
    for path in paths:
        rows = map(json.loads, path.read_bytes().splitlines())
        tools = [Tool("set", row["id"], row["description"], row["input_schema"] or {}) for row in rows]
        for format in FORMATS:
            for start in range(0, len(tools), 128):
                export_declarations(tools[start : start + 128], format)


def test_the_published_cards_can_be_exported():
    """Reads ../shared/data/cards beside the checkout."""
    data = ROOT.parent / "shared/data"
    if not (data / "cards").exists():
        pytest.skip("../shared/data/cards is absent")
    for name, expected in json.loads((data / "cards-expected.json").read_bytes()).items():
        if expected.get("skill_ids"):
            tools = extract_tools(parse_card(json.loads((data / "cards" / name).read_bytes())))
            for format in FORMATS:
                assert len(export_declarations(tools, format)) == len(expected["skill_ids"])


def test_the_documented_example_runs_without_importing_heavy_dependencies():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/tools.md").read_text(), re.DOTALL)
    check = "import sys; assert not sys.modules.keys() & {'fastapi', 'griffe', 'numpy'}"
    subprocess.run([sys.executable, "-c", example + check], check=True)
