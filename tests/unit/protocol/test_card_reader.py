"""Lenient parsing of third-party agent cards."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from depute import Chooser
from depute.protocol.card_reader import UnusableCard, parse_card
from depute.protocol.tools import MESSAGE_SCHEMA, extract_tools
from support.cli import run_cli
from support.paths import SHARED_DIRECTORY

EXPECTATIONS_PATH = SHARED_DIRECTORY / "data/cards-expected.json"
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
LEGACY_CARD = {
    "name": "Sky",
    "url": "http://sky.invalid/a2a",
    "skills": [{"id": "rain", "description": "Rain tomorrow?"}],
}


def run_cards_command(path, *options):
    return run_cli("cards", path, *options, status=None)


def parse_tool(**fields):
    [tool] = extract_tools(parse_card(LEGACY_CARD | {"skills": [{"id": "rain", **fields}]}))
    return tool


@pytest.mark.skipif(not EXPECTATIONS_PATH.exists(), reason="needs the published cards in ../shared")
def test_published_cards_are_parsed_or_rejected_with_the_cause():
    for name, expected in json.loads(EXPECTATIONS_PATH.read_text()).items():
        path = SHARED_DIRECTORY / "data/cards" / name
        completed = run_cards_command(path)
        if "unusable" in expected:
            assert "no `skills` list" in completed.stderr, name
            continue
        assert completed.returncode == run_cards_command(path, "--format", "openai").returncode == 0, name
        card = parse_card(json.loads(run_cards_command(path, "--format", "a2a").stdout))
        assert card.name == expected["name"]
        assert next((interface.url for interface in card.supported_interfaces), None) == (
            expected["endpoint"] or None
        ), name
        tools = list(zip(expected["skill_ids"], extract_tools(card), strict=True))
        assert all(expected_id in (None, tool.skill) for expected_id, tool in tools), name
        typed_skill_ids = [expected_id for expected_id, tool in tools if tool.input_mode]
        # The expectations count only JSON Schemas, and one card lists its parameters instead.
        assert typed_skill_ids == expected["skills_with_input_schema"] or name == "my-agent.json"


def test_a_legacy_card_is_converted_to_the_current_version():
    scheme = {"type": "apiKey", "in": "header", "name": "X-Key"}
    additional_interfaces = [
        {"url": "sky.invalid:50", "transport": "grpc"},
        {"url": LEGACY_CARD["url"], "transport": "JSONRPC"},
    ]
    card = parse_card(
        LEGACY_CARD
        | {"additionalInterfaces": additional_interfaces, "securitySchemes": {"k": scheme}, "security": [{"k": []}]}
    )
    assert [(interface.protocol_binding, interface.protocol_version) for interface in card.supported_interfaces] == [
        ("JSONRPC", "0.3"),
        ("GRPC", "0.3"),
    ]
    assert card.security_schemes == {"k": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}}
    assert card.security_requirements == [{"schemes": {"k": {"list": []}}}]
    [tool] = extract_tools(card)
    assert (tool.input_schema, tool.effect) == (MESSAGE_SCHEMA, "consequential")
    assert Chooser([LEGACY_CARD]).rank("rain")[0].name == "Sky.rain"


@pytest.mark.parametrize("url", ["/a2a", "http://0.0.0.0:80/a2a"])
def test_a_relative_or_wildcard_url_resolves_to_the_card_origin(url):
    card = parse_card(LEGACY_CARD | {"url": url}, fetched_from="https://sky.invalid/.well-known/agent.json")
    assert card.supported_interfaces[0].url == "https://sky.invalid/a2a"


@pytest.mark.parametrize(
    "fields",
    [
        {"inputSchema": CITY_SCHEMA},
        {"input_schema": CITY_SCHEMA},
        {"parameters": CITY_SCHEMA},
        {"parameters": [{"name": "city", "type": "string", "required": True}]},
    ],
)
def test_an_input_schema_is_read_from_nonstandard_skill_fields(fields):
    assert (parse_tool(**fields).input_schema, parse_tool(**fields).input_mode) == (CITY_SCHEMA, "text/plain")
    assert parse_tool(**fields, inputModes=["application/json"]).input_mode == "application/json"


def test_a_remote_reference_is_replaced_by_an_unconstrained_schema():
    properties = {"default": {"$ref": "http://sky.invalid/city.json"}, "near": {"$ref": "#/properties/default"}}
    parsed_properties = parse_tool(inputSchema={"properties": properties}).input_schema["properties"]
    assert (list(parsed_properties["default"]), parsed_properties["near"]) == (["description"], properties["near"])


@pytest.mark.parametrize(
    ("document", "expected_error"),
    [([], "not a JSON object"), ({"skills": []}, "no `name`"), (LEGACY_CARD | {"skills": [{}]}, "skill 1 has neither")],
)
def test_an_invalid_card_raises_with_the_cause(document, expected_error):
    with pytest.raises(UnusableCard, match=expected_error):
        parse_card(document)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_file_with_a_byte_order_mark_is_decoded(tmp_path, encoding):
    (tmp_path / "card.json").write_text(json.dumps(LEGACY_CARD | {"name": "Himmel Süd"}, ensure_ascii=False), encoding)
    assert "Himmel Süd.rain" in run_cards_command(tmp_path / "card.json").stdout


KEYS = (
    "name id url type in skills inputSchema parameters $ref properties extensions uri params transport protocolBinding"
)
FIELDS = "skills capabilities supportedInterfaces securitySchemes security url provider signatures defaultInputModes"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "object", "apiKey", "http://[", "#", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)


@given(st.dictionaries(st.sampled_from(FIELDS.split()), VALUES, max_size=3))
def test_any_document_is_rejected_or_parses_idempotently(fields):
    card = None
    with suppress(UnusableCard):
        card = parse_card(LEGACY_CARD | fields)
    assert card is None or extract_tools(parse_card(card.to_dict())) == extract_tools(card)
