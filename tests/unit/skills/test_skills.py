"""Conversion of a function to a skill on the agent card, and validation of skill definitions."""

import json
import socket
import sys
import types
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated

import jsonschema_rs
import pytest
from a2a.types import AgentCard as ProtoCard
from google.protobuf.json_format import ParseDict
from pydantic import BaseModel, Field, SecretStr

import depute
from depute import Agent, DefinitionError, File, Runtime
from depute.protocol.tools import extract_tools


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Line(BaseModel):
    price: Decimal
    colour: Colour


def create_tool(function, **options):
    agent = Agent("shop", "Sells things.")
    agent.skill(function, **options)
    [tool] = extract_tools(agent.card())
    return tool


def order(lines: list[Line], due: date, runtime: Runtime, photo: File | None = None, count: int = 1) -> Line:
    """Use to order.

    Args:
        lines: What to buy,
            one line each.
        count: How often.
    """


def test_the_tool_is_derived_from_the_signature_and_docstring():
    tool = create_tool(order)
    assert (tool.name, tool.description, tool.effect, tool.approval) == (
        "shop.order",
        "Use to order.",
        "consequential",
        "always",
    )
    fields = tool.input_schema["properties"]
    assert list(fields) == ["lines", "due", "photo", "count"]
    assert tool.input_schema["required"] == ["lines", "due"]
    assert fields["lines"]["description"] == "What to buy, one line each."
    assert fields["count"] == {"type": "integer", "default": 1, "description": "How often."}
    assert tool.output_schema["properties"]["price"]["type"] == "string"
    assert jsonschema_rs.meta.is_valid(tool.input_schema)


@pytest.mark.parametrize(
    "docstring",
    [
        "Adds.\n\nArgs:\n    a: The first.",
        "Adds.\n\nParameters\n----------\na : int\n    The first.",
        "Adds.\n\n:param a: The first.",
    ],
)
def test_google_numpy_and_sphinx_docstrings_are_parsed(docstring):
    def add(a: int) -> int: ...

    add.__doc__ = docstring
    tool = create_tool(add)
    assert (tool.description, tool.input_schema["properties"]["a"]["description"]) == ("Adds.", "The first.")


def test_skill_options_override_the_function_metadata():
    class Query(BaseModel):
        words: str = Field(description="What to find.")

    def find(words) -> str: ...

    tool = create_tool(find, name="search", description="Finds.", args_schema=Query, effect="pure")
    assert (tool.skill, tool.description, tool.approval) == ("search", "Finds.", "never")
    assert tool.input_schema["properties"] == {"words": {"type": "string", "description": "What to find."}}


def test_annotations_are_resolved_in_the_defining_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := types.ModuleType("library"))
    exec("import pydantic\nclass Line(pydantic.BaseModel): cents: int\ndef total(line: 'Line'): 'Doc.'", vars(library))
    schema = json.dumps(create_tool(library.total).input_schema)
    assert "cents" in schema and "colour" not in schema


def test_no_parameter_name_is_reserved():
    def takes_special_names(
        runtime: int, model_config: str, _x: Annotated[int, Field(gt=0)], config: bool, rt: Runtime
    ) -> None:
        """Odd."""

    assert list(create_tool(takes_special_names).input_schema["properties"]) == [
        "runtime",
        "model_config",
        "_x",
        "config",
    ]


def test_the_card_is_valid_a2a():
    agent = Agent("shop", "Sells things.")
    agent.skill(order, scopes=["buy"])
    card = ParseDict(json.loads(agent.card().to_json()), ProtoCard())  # strict: unknown fields raise
    assert card.skills[0].tags and card.supported_interfaces[0].protocol_version == "1.0"


def untyped(a):
    """Doc."""


def undocumented(a: int): ...


def takes_varargs(*a: int):
    """Doc."""


def takes_socket(a: socket.socket):
    """Doc."""


def unresolved(a: Missing):  # noqa: F821
    """Doc."""


class Scan(BaseModel):
    body: bytes


def takes_bytes(scan: Scan):
    """Doc."""


def returns_bytes() -> bytes:
    """Doc."""


def takes_secret(password: SecretStr):
    """Doc."""


def valid_skill(a: int):
    """Doc."""


@pytest.mark.parametrize(
    ("function", "options", "expected_hint"),
    [
        (untyped, {}, "Give the parameter `a` a type"),
        (undocumented, {}, "Write a docstring"),
        (takes_varargs, {}, "ordinary parameter"),
        (takes_socket, {}, "no JSON form"),
        (unresolved, {}, "Missing"),
        (takes_bytes, {}, "use `File`"),
        (returns_bytes, {}, "use `File`"),
        (takes_secret, {}, "as `config`"),
        (valid_skill, {"effect": "puer"}, "Did you mean pure"),
        (valid_skill, {"efect": "pure"}, "Did you mean effect"),
        (valid_skill, {"effect": "pure", "approval": True}, "never requires approval"),
        (valid_skill, {"approval": lambda b: True}, "`b` is not an argument"),
        (valid_skill, {"name": "two words"}, "name="),
        (valid_skill, {"deduplicate": False}, "only a pure skill"),
        (valid_skill, {"timeout": 0}, "above 0"),
        (valid_skill, {"examples": "one"}, "list of strings"),
        (valid_skill, {"args_schema": {"properties": {"b": {}}}}, "has the field `b`"),
        (valid_skill, {"args_schema": {"properties": {"a": {"type": "whole"}}}}, "schema is invalid"),
        (valid_skill, {"args_schema": {"properties": {"a": {"$ref": "http://127.0.0.1:9/a"}}}}, "schema is invalid"),
    ],
)
def test_an_invalid_definition_raises_definition_error_with_a_hint(function, options, expected_hint):
    with pytest.raises(DefinitionError, match=expected_hint):
        create_tool(function, **options)


def test_agent_names_must_be_valid_and_skill_names_unique():
    with pytest.raises(DefinitionError, match="lowercase letters"):
        Agent("../up", "Escapes.")
    agent = Agent("shop", "Sells things.")
    agent.skill(valid_skill)
    with pytest.raises(DefinitionError, match="already"):
        agent.skill(valid_skill)


def test_every_public_name_can_be_imported():
    assert all(getattr(depute, name).__name__ == name for name in depute.__all__)
