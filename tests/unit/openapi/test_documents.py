"""The skills and the card that `Agent.from_openapi` derives from a document. Nothing is sent."""

import json
import random
from copy import deepcopy
from datetime import date

import pytest

from depute import Agent, DefinitionError, InvalidParams
from depute.openapi.compiler import compile_document
from depute.protocol.card_reader import MAX_CARD_BYTES, parse_card
from depute.protocol.external import ExternalAgentRequest
from depute.protocol.tools import extract_tools
from depute.skills.schema import SchemaChecker
from support.rest_services import build_content, build_document, create_bank

BASE_URL = "http://127.0.0.1:9"
YAML_DOCUMENT = """\
openapi: 3.0.3
info: {title: Café lights, version: 2024-03-01}
x-base: &query {in: query, required: true}
paths:
  /lights:
    get:
      operationId: find
      parameters:
        - {<<: *query, name: on, schema: {type: string, enum: [on, off, no, 010, 12:30, 7]}}
        - {name: since, in: query, schema: {type: string, default: 2024-03-01}}
      responses:
        200:
          content:
            application/json:
              schema: {type: object, properties: {no: {type: integer, maximum: 1e3}, 404: {type: boolean}}}
"""


def load_tools(document, **options):
    """Return the tools as a client reads them from the card, which applies the card's limits."""
    agent = Agent.from_openapi(document, **{"base_url": BASE_URL} | options)
    return {tool.skill: tool for tool in extract_tools(parse_card(agent.card().to_dict()))}


def build_echo_document(schema, schemas, version="3.0.3"):
    operation = {
        "operationId": "save",
        "requestBody": build_content(schema),
        "responses": {"200": build_content(schema)},
    }
    return build_document({"/items": {"post": operation}}, version=version, components={"schemas": schemas})


def build_reference(name):
    return {"$ref": f"#/components/schemas/{name}"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_keeps_dates_and_words_as_text(tmp_path, encoding):
    (path := tmp_path / "api.yaml").write_text(YAML_DOCUMENT, encoding, newline="\r\n")
    tool = load_tools(path)["find"]
    assert tool.name == "cafe-lights.find"
    assert tool.input_schema["required"] == ["on"]
    assert tool.input_schema["properties"] == {
        "on": {"type": "string", "enum": ["on", "off", "no", "010", "12:30", "7"]},
        "since": {"type": "string", "default": "2024-03-01"},
    }
    assert tool.output_schema["properties"] == {"no": {"type": "integer", "maximum": 1000}, "404": {"type": "boolean"}}


def test_json_bytes_and_parsed_data_give_the_same_skills():
    parameter = {"name": "day", "in": "query", "schema": {"default": date(2024, 3, 1)}}
    operation = {"parameters": [parameter], "responses": {200: build_content({"type": "integer"})}}
    document = build_document({"/days/{id}": {"get": operation}})
    tools = load_tools(document)
    assert tools == load_tools(json.dumps(document, default=str).encode("utf-16"))
    assert tools["get_days_id"].output_schema == {"type": "integer"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"swagger": "2.0", "paths": {}}', "Swagger 2.0, and only OpenAPI 3"),
        (b"openapi: 4.0.0", "`openapi: 4.0.0`"),
        (b"", "no `openapi` field"),
        (b"openapi: 3.1.0\ninfo: {title: Caf\xe9}", "Line 2 .* Save it as UTF-8"),
        (b"<!doctype html>", "is HTML"),
        (b'{"openapi": "3.1.0",\n}', "not valid JSON.*line"),
        (b"openapi: 3.1.0\npaths: [\n", "not valid YAML.*line 3"),
        (b"openapi: 3.1.0\npaths: &a {b: *a}", r"\*a contains itself"),
        (b"a0: &a0 [1]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)), "aliases"),
        (b"a: " + b"[" * 300, "200 levels"),
        (b"openapi: 3.1.0\nwebhooks: {}", "no usable operation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_document_is_refused_with_its_cause(content, message):
    with pytest.raises(DefinitionError, match=message):
        load_tools(content)


def test_only_get_and_head_are_pure_and_the_rest_is_gated():
    methods = ["get", "head", "post", "put", "patch", "delete", "options"]
    tools = load_tools(build_document({"/a": {method: {} for method in methods}}), ungated=["PATCH *"])
    assert [(tools[f"{method}_a"].effect, tools[f"{method}_a"].approval) for method in methods] == [
        *[("pure", "never")] * 2,
        *[("consequential", approval) for approval in ("always", "always", "never", "always", "always")],
    ]


def test_openapi_30_keywords_become_json_schema():
    schemas = {
        "Id": {"type": "string", "readOnly": True},
        "Base": {"properties": {"id": build_reference("Id"), "pin": {"type": "string", "writeOnly": True}}},
        "Item": {
            "allOf": [build_reference("Base"), {"required": ["id", "pin"]}],
            "properties": {
                "count": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "required": True},
                "size": {"type": "string", "enum": ["S"], "nullable": True},
                "parent": {"allOf": [build_reference("Item")], "nullable": True},
            },
        },
    }
    tool = load_tools(build_echo_document(build_reference("Item"), schemas))["save"]
    accepts_input, accepts_output = SchemaChecker(tool.input_schema).accepts, SchemaChecker(tool.output_schema).accepts
    assert accepts_input({"body": {"pin": "1", "count": 1, "size": None, "parent": {"pin": "2", "parent": None}}})
    for body in ({"id": "a"}, {"pin": "1", "count": 0}, {"pin": "1", "size": "M"}, {"pin": "1", "parent": {}}):
        assert not accepts_input({"body": body})
    assert accepts_output({"id": "a"})
    assert not accepts_output({"pin": "1"})


def test_shared_references_do_not_multiply_and_deep_numbers_stay_numbers():
    schemas = {
        f"L{level}": {"type": "object", "properties": dict.fromkeys("abcd", build_reference(f"L{level + 1}"))}
        for level in range(20)
    }
    document = build_echo_document(build_reference("L0"), schemas | {"L20": {"type": "number"}})
    assert len(json.dumps(load_tools(document)["save"].input_schema)) < 5000
    body = "not a number"
    for _ in range(20):
        body = {"a": body}
    with pytest.raises(InvalidParams, match="Write a number"):
        Agent.from_openapi(document, base_url=BASE_URL).skills["save"].read_arguments({"body": body})


def test_a_schema_may_include_itself():
    schemas = {"Loop": {"anyOf": [build_reference("Loop"), {"type": "integer"}]}, "Alias": build_reference("Alias")}
    for name in schemas:
        agent = Agent.from_openapi(build_echo_document(build_reference(name), schemas), base_url=BASE_URL)
        assert agent.skills["save"].read_arguments({"body": 1}) == {"body": 1}


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (
            {"parameters": [{"$ref": "#/components/parameters/Gone"}]},
            "#/components/parameters/Gone, which the document",
        ),
        ({"requestBody": build_content({"$ref": "common.yaml#/Pet"})}, "another document (common.yaml#/Pet)"),
        ({"parameters": [{"name": "pet", "in": "body"}]}, "its parameter pet is invalid"),
        ({"parameters": [{"name": "a\r\nb", "in": "header"}]}, "is not a valid name for a header"),
        ({"parameters": [{"name": "a", "in": "query", "style": "label"}]}, "has the style 'label'"),
        ({"requestBody": build_content({}, "multipart/mixed")}, "its body is multipart/mixed"),
        ({"servers": [{"url": "http://127.0.0.1:10"}]}, "its own server http://127.0.0.1:10 is not in `allow_origins`"),
    ],
)
def test_an_odd_operation_is_skipped_with_its_reason(caplog, operation, reason):
    unknown_response = {"responses": {"200": build_content(build_reference("Gone"))}}
    assert list(load_tools(build_document({"/a": {"get": unknown_response, "post": operation}}))) == ["get_a"]
    [message] = caplog.messages
    assert "Skipped post_a (POST /a): " in message
    assert reason in message


def test_no_damaged_field_of_one_operation_removes_another():
    document, generator = create_bank().openapi(), random.Random(7)
    document["paths"] = {path: document["paths"][path] for path in ("/accounts/{account}", "/transfers", "/receipts")}
    document["paths"]["/intact"] = {"get": {}}

    def list_locations(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            if key != "/intact":
                yield node, key
                yield from list_locations(node[key])

    for _ in range(30):
        damaged = deepcopy(document)
        locations = [*list_locations(damaged["paths"]), *list_locations(damaged["components"])]
        for node, key in generator.sample(locations, 12):
            node[key] = generator.choice([None, True, -1, 1.5, "", "(", [], [None], [[]], {}, {"$ref": "#"}, {"a": 1}])
        assert "get_intact" in load_tools(damaged)


def test_names_are_valid_distinct_and_independent_of_the_order():
    paths = {
        "/a": {"get": {"operationId": "repos/get-a"}, "put": {"operationId": "x" * 100}},
        "/b": {"get": {"operationId": "list"}, "post": {"operationId": "2fa"}},
        "/c": {"get": {"operationId": "List"}},
    }
    tools = load_tools(build_document(paths))
    assert len(tools) == 5
    assert {"repos_get_a", "post_2fa"} < tools.keys()
    assert load_tools(build_document(dict(reversed(paths.items())))) == tools


def test_arguments_are_distinct_and_omit_credentials_and_reserved_headers():
    locations = [("id", "query"), ("body", "query"), ("$top", "query"), ("Host", "header"), ("x-key", "header")]
    operation = {"parameters": [{"name": name, "in": location} for name, location in locations]}
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}
    document = build_document({"/a/{id}": {"get": operation}}, components={"securitySchemes": schemes})
    assert list(load_tools(document)["get_a_id"].input_schema["properties"]) == [
        "path_id",
        "query_id",
        "query_body",
        "top",
    ]


def test_patterns_select_operations_and_a_misspelled_one_is_refused():
    document = build_document({"/a": {"get": {"tags": ["public"]}, "put": {}}, "/b": {"get": {}, "delete": {}}})
    assert list(load_tools(document, include=["tag:public", "/b*"], exclude=["DELETE *"])) == ["get_a", "get_b"]
    with pytest.raises(
        DefinitionError, match=r"`exclude` pattern 'delet_b' matches no operation\. Did you mean delete_b"
    ):
        load_tools(document, exclude=["delet_b"])


def test_a_large_document_is_reduced_to_fit_one_card(caplog):
    field = {"type": "string", "description": "A field. " * 20}
    schemas = {
        f"S{index}": {
            "type": "object",
            "properties": dict.fromkeys(map(str, range(30)), field) | {"next": build_reference(f"S{(index + 1) % 50}")},
        }
        for index in range(50)
    }
    responses = {"200": build_content(build_reference("S0"))}
    paths = {f"/r{index}/{{id}}": {"get": {"responses": responses}} for index in range(100)}
    agent = Agent.from_openapi(build_document(paths, components={"schemas": schemas}), base_url=BASE_URL, name="a" * 63)
    assert len(agent.card().to_json()) < MAX_CARD_BYTES
    tools = extract_tools(parse_card(agent.card().to_dict()))
    assert [len(tool.output_schema["properties"]) for tool in tools] == [31] * 100
    assert "shortened to fit 100 operations" in caplog.text
    with pytest.raises(DefinitionError, match=r"2001 operations do not fit.*`include`"):
        load_tools(build_document({f"/r{index}": {"get": {}} for index in range(2001)}))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"base_url": None}, "no absolute URL. Set `base_url`"),
        ({"servers": [{"url": "http://{host}"}]}, {"base_url": None}, "variable host has no default"),
        ({"servers": [{"url": "http://me:hunter2-secret@127.0.0.1"}]}, {"base_url": None}, "user name or password"),
        ({}, {"base_url": f"{BASE_URL}?key=hunter2-secret"}, "must not have a query"),
        ({}, {"api_key": "hunter2-secret"}, "declares no API key"),
        ({}, {"basic": "hunter2-secret"}, "USER:PASSWORD"),
        ({}, {"credentials": {"body:key": "hunter2-secret"}}, "header:NAME"),
        ({}, {"baerer": "hunter2-secret"}, "baerer"),
    ],
)
def test_invalid_options_are_refused_without_showing_a_secret(fields, options, message):
    with pytest.raises(DefinitionError, match=message) as raised:
        load_tools(build_document({"/a": {"get": {}}}, **fields), **options)
    assert "hunter2" not in str(raised.value)


def test_a_secret_is_redacted_from_the_card_but_not_from_a_name():
    parameter = {"name": "password", "in": "query", "schema": {"default": "password"}}
    tool = load_tools(build_document({"/a": {"get": {"parameters": [parameter]}}}), basic="ada:password")["get_a"]
    assert tool.input_schema["properties"] == {"password": {"default": "[redacted]"}}


def test_a_document_cannot_send_the_client_secret_to_another_origin():
    schemes = {"oauth": {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "http://127.0.0.1:10/token"}}}}
    document = build_document({"/a": {"get": {}}}, components={"securitySchemes": schemes})
    with pytest.raises(DefinitionError, match=r"would send the secret to http://127\.0\.0\.1:10/token"):
        load_tools(document, client_id="shop", client_secret="hunter2-secret")


def test_an_unquoted_yaml_string_keeps_its_spelling():
    document = """
openapi: 3.1.0
info: {title: Shop, version: 1.10}
servers: [{url: "http://shop.example/{release}", variables: {release: {default: 2.10}}}]
paths:
  /reactions:
    get:
      parameters:
        - {name: content, in: query, schema: {type: string, enum: [+1, 1.10, 1e3, True], default: +1}}
        - {name: limit, in: query, schema: {type: integer, enum: [+1]}}
"""
    service = compile_document(document.encode(), ExternalAgentRequest(url="http://shop.example/openapi.yaml"))[0]
    assert (service.version, service.base_url) == ("1.10", "http://shop.example/2.10")
    assert service.operations[0].input_schema["properties"] == {
        "content": {"type": "string", "enum": ["+1", "1.10", "1e3", "True"], "default": "+1"},
        "limit": {"type": "integer", "enum": [1]},
    }
