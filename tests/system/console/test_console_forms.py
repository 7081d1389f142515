"""A form sends exactly what was typed, once."""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pytest
from playwright.sync_api import expect

from depute import Agent, File, Message, Runtime, SyncNetwork
from support.browser import click_button, get_button, open_page, serve_console
from support.external_agents import build_task, run_fake_agent
from support.messages import build_send_params

pytestmark = pytest.mark.system

forms = Agent("forms", "Records its arguments.")
received = []


@forms.skill(effect="idempotent", approval=False)
def record(
    day: date | None = None,
    moment: datetime | None = None,
    count: int | None = None,
    ratio: float | None = None,
    price: Decimal | None = None,
    note: str | None = None,
    payload: Any = None,
    tags: list[Any] | None = None,
    scan: File | None = None,
) -> str:
    """Use to record the arguments."""
    received.append({name: value for name, value in locals().items() if value is not None})
    return "recorded"


@forms.skill(effect="pure")
async def ask_limit(runtime: Runtime) -> str:
    """Use to ask for an optional integer."""
    return f"limit={await runtime.ask_caller('Which limit?', int | None)}"


@forms.on_message(effect="pure")
def echo(message: Message) -> Message:
    """Use to echo a message."""
    return message.reply(message.text)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_console([forms], tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest.fixture
def page(site):
    received.clear()
    with open_page(site, timezone_id="Asia/Tokyo") as page:
        page.goto("/#/agents/forms/record?tab=try")
        yield page


def get_field(page, name):
    return page.get_by_label(f"{name} optional")


def wait_for_new_task(page, action):
    previous_url = page.url
    action()
    expect(page).not_to_have_url(previous_url)
    expect(page.get_by_text(page.url.rpartition("task=")[2])).to_be_visible()
    expect(page.get_by_label("Task tree")).to_contain_text("Completed")


def run_skill(page):
    wait_for_new_task(page, lambda: click_button(page, "Run"))


def drop_next_response(page, http_status=None):
    """The agent receives the next message. The browser gets a connection error, or `http_status` as from a proxy."""

    def forward_and_drop(route):
        assert route.fetch().ok
        return route.fulfill(status=http_status) if http_status else route.abort("connectionreset")

    page.route("**/message:send", forward_and_drop, times=1)


@pytest.mark.parametrize(("http_status", "reload"), [(None, False), (504, False), (None, True)])
def test_retry_after_lost_response_runs_once(page, http_status, reload):
    drop_next_response(page, http_status)
    get_field(page, "note").fill("mail")
    click_button(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("The request may have arrived")
    if reload:
        page.reload()
        get_field(page, "note").fill("mail")
    run_skill(page)
    assert received == [{"note": "mail"}]
    run_skill(page)
    assert received == [{"note": "mail"}] * 2


def test_double_click_and_held_key_run_once(page):
    message_requests = []
    page.on("request", lambda request: request.method == "POST" and message_requests.append(request))
    run_skill(page)
    get_button(page, "Run").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    get_field(page, "count").fill("2")
    wait_for_new_task(page, lambda: page.keyboard.down("Enter"))
    get_field(page, "count").focus()
    page.keyboard.down("Enter")  # the key is still down, so this is a repeat
    page.keyboard.up("Enter")
    get_field(page, "count").fill("3")
    run_skill(page)
    assert (len(message_requests), received) == (3, [{}, {"count": 2}, {"count": 3}])


INVALID_INPUTS = {
    "day": ["02/30/2024", "2024-02-30", "2024-02", " "],
    "moment": ["2024", "2024-03-14", "2024-03-14T09", "2024-02-30T09:00", "2024-03-14T25:00"],
    "count": ["null", "1.0000000000000000001", "1,000", "-", " "],
    "ratio": ["null", "1e999", "1,5", "1e"],
    "price": ["1,50", " "],
    "payload": ['{"a": 1', '{"a": 1, "b": {}, "a": 2}', "[0.12345678901234567890123]"],
}


@pytest.mark.parametrize("name", INVALID_INPUTS)
def test_invalid_optional_value_is_an_error_on_its_field(page, name):
    for text in INVALID_INPUTS[name]:
        get_field(page, name).press_sequentially(text)
        click_button(page, "Run")
        expect(get_field(page, name), text).to_have_attribute("aria-invalid", "true")
        expect(page.locator("[aria-invalid=true]")).to_have_count(1)
        page.reload()
    assert received == []


def test_empty_list_item_is_an_error(page):
    click_button(page, "Add an item")
    click_button(page, "Run")
    expect(page.get_by_text("Enter a value, or remove this item.")).to_be_visible()
    assert received == []


@pytest.mark.parametrize("moment", ["2024-03-14T09:00:00", "2024-03-14T09:00:00.123456+05:30"])
def test_values_arrive_as_typed(page, moment):
    inputs = {
        "day": "2024-02-29",
        "moment": moment,
        "count": "9007199254740993",
        "price": "12345678901234567890.10",
        "note": "  two\n\tlines ",
        "payload": '{"a": {"a": 9007199254740993}, "b": [0.10, "{\\"b\\": 1"]}',
    }
    for name, text in inputs.items():
        get_field(page, name).fill(text)
    run_skill(page)
    [arguments] = received
    assert arguments.pop("moment").isoformat() == inputs.pop("moment")
    assert arguments.pop("payload") == {"a": {"a": 9007199254740993}, "b": [0.1, '{"b": 1']}
    assert {name: str(value) for name, value in arguments.items()} | {"payload": inputs["payload"]} == inputs


def test_unreadable_file_is_an_error_on_its_field(page, tmp_path):
    (path := tmp_path / "scan.txt").write_text("paper")
    get_field(page, "scan").set_input_files(path)
    path.unlink()
    click_button(page, "Run")
    expect(page.get_by_text("Cannot read scan.txt")).to_be_visible()
    assert received == []


def test_json_editor_loses_nothing_silently(page):
    get_field(page, "scan").set_input_files({"name": "empty.txt", "mimeType": "text/plain", "buffer": b""})
    click_button(page, "Edit as JSON")
    expect(get_button(page, "Back to the form")).to_be_visible()
    page.get_by_label("JSON", exact=True).fill('{"count": 1, "count": 2}')
    click_button(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text('Duplicate key "count"')
    click_button(page, "Discard JSON edits")
    expect(get_field(page, "scan")).to_have_value("C:\\fakepath\\empty.txt")
    run_skill(page)
    assert [(arguments["scan"].name, arguments["scan"].content) for arguments in received] == [("empty.txt", b"")]


def test_empty_optional_answer_is_null(site, page):
    task_id = site.server.call_rpc("SendMessage", build_send_params("ask_limit", {}), path="/agents/forms")["result"][
        "task"
    ]["id"]
    page.goto(f"/#/tasks/{task_id}")
    click_button(page, "Answer")
    expect(page.get_by_text("limit=None")).to_be_visible()


@pytest.fixture(scope="module")
def external_agent(site):
    skills = [{"id": "book", "name": "Book", "description": "Books flights."}]
    with (
        run_fake_agent(name="travel", skills=skills) as peer,
        SyncNetwork(site.server.url, token=site.server.local_token) as network,
    ):
        network.register(peer.url)
        yield peer


def test_skill_without_schema_rejects_unknown_arguments(page):
    page.goto("/#/agents/forms/echo?tab=try")
    page.reload()
    click_button(page, "Edit as JSON")
    page.get_by_label("JSON", exact=True).fill('{"message": "go", "seats": 2}')
    click_button(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text('Unknown argument "seats"')


def open_external_task(site, page):
    response = site.server.call_rpc("SendMessage", build_send_params("book", {"message": "go"}), path="/agents/travel")
    page.goto(f"/#/tasks/{response['result']['task']['id']}")


def test_text_beside_data_is_shown_unless_it_repeats_the_data(site, page, external_agent):
    parts = [{"text": "Only one seat was left."}, {"data": {"seats": 1}}, {"text": '{"seats":1}'}, {"text": ""}]
    completed_task = build_task("COMPLETED") | {"artifacts": [{"artifactId": "a", "parts": parts}]}
    external_agent.script["SendMessage"] = {"task": completed_task}
    open_external_task(site, page)
    expect(page.locator(".steps > li").last.locator("pre")).to_have_text(["Only one seat was left.", '{ "seats": 1 }'])


def test_authorization_message_names_its_wait(site, page, external_agent):
    """So the broker rejects it if a question has replaced the authorization request."""
    waiting_task = build_task("AUTH_REQUIRED", "sign in first")
    external_agent.script |= {"SendMessage": {"task": waiting_task}, "GetTask": waiting_task}
    open_external_task(site, page)
    page.get_by_role("article").get_by_role("textbox").fill("done")
    with page.expect_response("**/message:send") as exchange:
        click_button(page, "Answer")
    assert exchange.value.ok
    message = exchange.value.request.post_data_json["message"]
    [wait] = exchange.value.json()["task"]["metadata"]["urn:depute:delegation:v1"]["waits"]
    assert message["metadata"]["urn:depute:delegation:v1"] == {"answers": wait["id"]}
