"""What an agent from `Agent.from_openapi` sends, and what it makes of each response."""

import base64
import gzip
import socket
from decimal import Decimal
from urllib.parse import unquote

import pytest

from depute import Agent, ApprovalPolicy, File, InvalidParams, NeedsPerson, OutcomeUnknown, TaskFailed
from depute.testing import running
from support.ports import reserve_port
from support.rest_services import (
    BANK_KEY,
    STATEMENT,
    ScriptedResponse,
    build_content,
    build_document,
    create_bank,
    serve_fastapi,
    serve_recorder,
)

TOKEN, QUERY_KEY, COOKIE_KEY = "token/0123+456789", "query key&0123", "123456789"
COLORS, RGB = ["blue", "a,b c"], {"R": 100, "G": True}
STYLE_CASES = [
    ("path", "simple", False, COLORS, "/blue,a%2Cb%20c"),
    ("path", "simple", True, RGB, "/R=100,G=true"),
    ("path", "label", True, COLORS, "/.blue.a%2Cb%20c"),
    ("path", "matrix", False, RGB, "/;color=R,100,G,true"),
    ("path", "matrix", True, COLORS, "/;color=blue;color=a%2Cb%20c"),
    ("query", "form", True, COLORS, "?color=blue&color=a%2Cb%20c"),
    ("query", "form", False, COLORS, "?color=blue,a%2Cb%20c"),
    ("query", "form", True, RGB, "?R=100&G=true"),
    ("query", "form", True, 0, "?color=0"),
    ("query", "form", True, 1e-7, "?color=0.0000001"),
    ("query", "form", True, "a&b=c#d", "?color=a%26b%3Dc%23d"),
    ("query", "form", True, [], ""),
    ("query", "spaceDelimited", False, ["a", "b,c"], "?color=a%20b%2Cc"),
    ("query", "pipeDelimited", False, ["a", "b"], "?color=a%7Cb"),
    ("query", "deepObject", True, {"R": 1, "of": ["x"]}, "?color%5BR%5D=1&color%5Bof%5D%5B0%5D=x"),
    ("header", "simple", True, RGB, "R=100,G=true"),
    ("cookie", "form", True, "a=b; admin=1", "color=a=b%3B%20admin=1"),
]
AMOUNT = {"type": "number", "minimum": 0}
LINE = {
    "oneOf": [
        {"properties": {"kind": {"enum": ["fee"]}, "value": AMOUNT}},
        {"properties": {"kind": {"enum": ["code"]}, "value": {"type": "string"}}},
    ]
}
PAYMENT = {"type": "object", "properties": {"amount": AMOUNT, "id": {"type": "integer"}, "lines": {"items": LINE}}}


def build_shop_document(other_url):
    paths = {
        f"/s{index}{'/{color}' * (location == 'path')}": {
            "get": {
                "operationId": f"style{index}",
                "parameters": [{"name": "color", "in": location, "style": style, "explode": explode}],
            }
        }
        for index, (location, style, explode, _, _) in enumerate(STYLE_CASES)
    }
    payment = {"requestBody": build_content(PAYMENT), "responses": {"201": build_content(PAYMENT)}}
    form = build_content(PAYMENT, "application/x-www-form-urlencoded", encoding={"lines": {"style": "deepObject"}})
    paths["/payment"] = dict.fromkeys(["get", "head", "post", "put", "delete"], payment)
    paths["/form"] = {"post": {"requestBody": form}}
    paths["/image"] = {"put": {"requestBody": {"content": {"image/*": {}}}}}
    paths["/files/{path}"] = {"get": {"parameters": [{"name": "path", "in": "path", "x-multi-segment": True}]}}
    paths["/archive"] = {"get": {"responses": {"302": {}}}}
    paths["/elsewhere"] = {"get": {"servers": [{"url": other_url}]}}
    paths["/legacy"] = {"get": {"servers": [{"url": "/v0"}]}}
    return build_document(paths)


@pytest.fixture(scope="module")
def recorders():
    with serve_recorder() as service, serve_recorder() as other:
        yield service, other


@pytest.fixture
def service(recorders):
    for recorder in recorders:
        recorder.reset()
    return recorders[0]


@pytest.fixture(scope="module")
def bank():
    with serve_fastapi(app := create_bank()) as app.state.url:
        yield app.state


@pytest.fixture(scope="module")
def unresponsive_url():
    """Its connections are never accepted, so a late request cannot reach the recorder of another test."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture(scope="module")
def network(recorders, bank, unresponsive_url):
    service, other = recorders
    document = build_shop_document(other.url)
    options = {"base_url": service.url, "approval": False}
    keys = {"query:key": QUERY_KEY, "cookie:session": COOKIE_KEY}
    server = {"url": service.url + "/{stage}", "variables": {"stage": {"default": "live", "enum": ["live", "test"]}}}
    schemes = {"oauth": {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "/token"}}}}
    policy = ApprovalPolicy(when=lambda body: body["amount"] > 100)
    agents = [
        Agent.from_openapi(f"{bank.url}/openapi.json", api_key=BANK_KEY),
        Agent.from_openapi(document, **options),
        Agent.from_openapi(document, name="secured", bearer=TOKEN, credentials=keys, **options),
        Agent.from_openapi(document, name="basic", basic="ada:pässword", allow_origins=[other.url], **options),
        Agent.from_openapi(document, name="slow", timeout=0.05, base_url=unresponsive_url, approval=False),
        Agent.from_openapi(document, name="down", base_url=f"http://127.0.0.1:{reserve_port()}", approval=False),
        Agent.from_openapi(document, name="limited", base_url=service.url, approval=policy),
        Agent.from_openapi(
            document | {"servers": [server], "components": {"securitySchemes": schemes}},
            name="oauth",
            server_variables={"stage": "test"},
            client_id="shop",
            client_secret="client-secret",
            approval=False,
        ),
    ]
    with running(*agents, drain=0.01) as network:
        yield network


def test_fastapi_receives_each_kind_of_parameter_as_text(network):
    account = "a?b#c %2e&é"
    arguments = {"account": account, "tag": ["x,y", "&z"], "x-trace": "a b%20", "locale": "de-CH"}
    expected = {"account": account, "tag": ["x,y", "&z"], "trace": "a b%20", "locale": "de-CH"}
    assert network.call("bank.get_account", arguments) == expected


@pytest.mark.parametrize("account", ["../x", "..", ".", "", "a/statement", "a\\b", "a\r\nb", "summary"])
def test_a_path_argument_that_would_change_the_target_is_refused(network, account):
    with pytest.raises(InvalidParams, match="path"):
        network.call("bank.get_account", {"account": account})


def test_a_multi_segment_parameter_allows_slashes_but_no_dot_segments(network, service):
    network.call("shop.get_files_path", {"path": "docs/a b.md"})
    with pytest.raises(InvalidParams, match="path segment"):
        network.call("shop.get_files_path", {"path": "docs/../../payment"})
    assert [request.target for request in service.requests] == ["/files/docs/a%20b.md"]


def test_a_header_cannot_contain_a_line_break(network):
    with pytest.raises(InvalidParams, match="x-trace: A header"):
        network.call("bank.get_account", {"account": "a", "x-trace": "a\r\nHost: b"})
    with pytest.raises(InvalidParams, match="body: A header"):
        network.call("shop.put_image", {"body": File(content=b"1", media_type="image/png\r\nHost: b")})


def test_a_transfer_waits_for_approval_and_keeps_its_digits(network, bank):
    body = {"account": "a", "amount": Decimal("12345678901234567890.10"), "reference": 2**70 + 1}
    handle = network.start("bank.create_transfer", {"body": body})
    with pytest.raises(NeedsPerson):
        handle.wait()
    assert bank.transfers == []
    handle.approve()
    assert handle.wait() == body | {"amount": "12345678901234567890.10"}
    assert [transfer.model_dump() for transfer in bank.transfers] == [body]


def test_an_approval_policy_compares_a_decimal_string_as_a_number(network, service):
    network.call("limited.post_payment", {"body": {"amount": "99.99"}})
    network.call("limited.post_payment", {"body": {"amount": "100.01"}}, approve="limited.post_payment")


@pytest.mark.parametrize("arguments", [{}, {"body": {"id": 7}}])
def test_a_call_that_the_approval_policy_cannot_evaluate_requires_approval(network, service, arguments):
    handle = network.start("limited.delete_payment", arguments)
    with pytest.raises(NeedsPerson):
        handle.wait()
    assert service.requests == []
    handle.approve()
    assert handle.wait() == {}


def test_fastapi_receives_forms_and_files_and_returns_a_file(network):
    note = {"text": "a&b=é", "labels": ["x", "y z"]}
    assert network.call("bank.create_note", {"body": note}, approve="bank.create_note") == ["a&b=é", "x", "y z"]
    scans = [File(name="a.png", media_type="image/png", content=b"\x89\r\n"), File(name="é.bin", content=b"\0")]
    result = network.call(
        "bank.upload_receipts", {"body": {"scans": scans, "note": "é"}}, approve="bank.upload_receipts"
    )
    assert result == ["é", ["a.png", "image/png", "890d0a"], ["é.bin", "application/octet-stream", "00"]]
    expected = File(name="a.pdf", media_type="application/pdf", content=STATEMENT)
    assert network.call("bank.get_statement", {"account": "a"}) == expected


def test_a_file_that_travels_by_reference_is_the_whole_body(network, service):
    content = bytes(range(256)) * 95_000
    network.call("shop.put_image", {"body": File(media_type="image/png", content=content)})
    [request] = service.requests
    assert (request.headers["content-type"], request.body == content) == ("image/png", True)


@pytest.mark.parametrize(("index", "case"), list(enumerate(STYLE_CASES)))
def test_parameter_styles(network, service, index, case):
    location, _, _, value, expected = case
    network.call(f"shop.style{index}", {"color": value})
    [request] = service.requests
    actual = {"header": request.headers["color"], "cookie": request.headers["cookie"]}
    assert actual.get(location, request.target.removeprefix(f"/s{index}")) == expected


def test_numbers_are_sent_and_returned_without_rounding(network, service):
    service.reset(ScriptedResponse(201, b'{"amount": 12345678901234567.89, "fee": 0.10, "id": 18446744073709551617}'))
    lines = [{"kind": "fee", "value": "0.10"}, {"kind": "code", "value": "0.10"}]
    body = {"amount": Decimal("12345678901234567.89"), "id": 3.0, "lines": lines}
    assert network.call("shop.post_payment", {"body": body}) == {
        "amount": str(body["amount"]),
        "fee": 0.1,
        "id": 2**64 + 1,
    }
    network.call("shop.post_form", {"body": {"amount": Decimal("1E+2"), "lines": lines[:1]}})
    assert [unquote(request.body) for request in service.requests] == [
        '{"amount":12345678901234567.89,"id":3,"lines":[{"kind":"fee","value":0.10},{"kind":"code","value":"0.10"}]}',
        "amount=100&lines[0][kind]=fee&lines[0][value]=0.10",
    ]


@pytest.mark.parametrize(
    ("amount", "message"),
    [("1,5", "Write a number"), ("NaN", "Write a number"), ("-1", "minimum"), (12345678901234567.89, "rounded")],
)
def test_an_invalid_or_rounded_amount_is_refused(network, amount, message):
    with pytest.raises(InvalidParams, match=rf"body\.amount: .*{message}"):
        network.call("shop.post_payment", {"body": {"amount": amount}})


@pytest.mark.parametrize("method", ["post", "put", "delete"])
def test_a_lost_response_is_an_unknown_outcome_and_is_not_resent(network, service, method):
    service.reset(ScriptedResponse(), ScriptedResponse(status=None))
    network.call("shop.get_payment")  # leaves a keep-alive connection
    with pytest.raises(OutcomeUnknown, match="got no response"):
        network.call(f"shop.{method}_payment")
    assert [request.method for request in service.requests] == ["GET", method.upper()]


@pytest.mark.parametrize(
    ("status", "error_type"),
    [
        *((status, TaskFailed) for status in (307, 400, 409, 429)),
        *((status, OutcomeUnknown) for status in (303, 500, 502, 503, 504)),
    ],
)
def test_the_status_decides_whether_the_outcome_is_known(network, service, recorders, status, error_type):
    service.reset(*[ScriptedResponse(status, {"detail": "No."}, {"location": recorders[1].url})] * 2)
    with pytest.raises(error_type, match=rf'POST /payment answered HTTP {status}\..*"detail": "No\."'):
        network.call("secured.post_payment")
    with pytest.raises(TaskFailed, match=f"HTTP {status}"):
        network.call("secured.get_payment")
    assert (len(service.requests), recorders[1].requests) == (2, [])


def test_a_timeout_is_unknown_only_for_an_effect(network):
    with pytest.raises(OutcomeUnknown, match=r"timeout of 0\.05 s"):
        network.call("slow.post_payment")
    with pytest.raises(TaskFailed, match=r"timeout of 0\.05 s"):
        network.call("slow.get_payment")


def test_a_request_that_was_not_sent_is_a_plain_failure(network):
    with pytest.raises(TaskFailed, match="was not sent") as raised:
        network.call("down.put_payment")
    assert raised.value.effects == []


def test_a_response_that_would_not_fit_in_a_message_fails_with_the_limit(network, service):
    service.reset(
        ScriptedResponse(body=gzip.compress(bytes(48 * 1024 * 1024), 1), headers={"content-encoding": "gzip"})
    )
    with pytest.raises(TaskFailed, match="is over 49283072 bytes"):
        network.call("shop.get_payment")


def test_a_truncated_2xx_is_not_a_plain_failure(network, service):
    service.reset(ScriptedResponse(201, b"{", {"content-length": "100", "connection": "close"}))
    with pytest.raises(OutcomeUnknown, match="HTTP 201, but its body was lost"):
        network.call("shop.post_payment")


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b'{"id": "seven"}', {"id": "seven"}), (b"<p>OK", "<p>OK"), (b"", None), (b'["\\ud800"]', '["\\ud800"]')],
)
def test_a_2xx_that_contradicts_its_schema_completes_with_its_body(network, service, content, expected):
    service.reset(ScriptedResponse(201, content, {"location": "/payment/7"}))
    handle = network.start("shop.post_payment")
    assert handle.wait() == expected
    mismatch, location = handle.get_accompanying_text().splitlines()
    assert mismatch.startswith("POST /payment succeeded, but its response does not match its schema")
    assert location == "Location: /payment/7"


def test_head_and_a_documented_redirect_return_the_headers(network, service):
    service.reset(
        ScriptedResponse(headers={"etag": "7", "set-cookie": "a=b"}), ScriptedResponse(302, headers={"location": "/x"})
    )
    headers = network.call("shop.head_payment")["headers"]
    assert (headers["etag"], "set-cookie" in headers) == ("7", False)
    result = network.call("shop.get_archive")
    assert (result["status"], result["headers"]["location"]) == (302, "/x")


def test_credentials_are_added_without_changing_the_parameters(network, service):
    network.call("secured.style6", {"color": COLORS})
    network.call("secured.style7", {"color": {"key": "forged"}})
    network.call("secured.style16", {"color": "red"})
    first, second, third = service.requests
    assert first.target == "/s6?color=blue,a%2Cb%20c&key=query+key%260123"
    assert first.headers["authorization"] == f"Bearer {TOKEN}"
    assert second.target == "/s7?key=query+key%260123"
    assert third.headers["cookie"] == f"color=red; session={COOKIE_KEY}"


def test_echoed_credentials_reach_no_result_error_or_log(network, service, caplog):
    echo = b'{"a": "token\\/0123+456789", "b": "query+key%260123", "c": 123456789, "amount": 1234567890}'
    binary = ScriptedResponse(body=b"\xff" + TOKEN.encode(), headers={"content-type": "image/png"})
    service.reset(ScriptedResponse(body=echo), binary, ScriptedResponse(401, echo))
    assert network.call("secured.get_payment") == dict.fromkeys("abc", "[redacted]") | {"amount": 1234567890}
    assert network.call("secured.get_payment").content == b"\xff[redacted]"
    with pytest.raises(TaskFailed) as raised:
        network.call("secured.get_payment")
    assert '{"a": "[redacted]", "b": "[redacted]", "c": "[redacted]"' in raised.value.reason
    assert not [secret for secret in (TOKEN, QUERY_KEY, COOKIE_KEY) if secret in caplog.text + raised.value.reason]


def test_an_operation_has_its_own_server_only_at_an_allowed_origin(network, service, recorders):
    assert [tool.agent for tool in network.tools() if tool.skill == "get_elsewhere"] == ["basic"]
    network.call("basic.get_elsewhere")
    network.call("basic.get_legacy")
    [request] = recorders[1].requests
    assert request.headers["authorization"] == f"Basic {base64.b64encode('ada:pässword'.encode()).decode()}"
    assert [request.target for request in service.requests] == ["/v0/legacy"]


def test_a_rejected_oauth_token_is_renewed(network, service):
    old_token, new_token = (ScriptedResponse(body={"access_token": token}) for token in ("old-token", "new-token"))
    service.reset(old_token, ScriptedResponse(401), new_token)
    network.call("oauth.post_payment")
    assert [request.target for request in service.requests] == ["/token", "/test/payment"] * 2
    assert service.requests[-1].headers["authorization"] == "Bearer new-token"
