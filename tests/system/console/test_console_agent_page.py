"""An agent's page: form state, snippets, results and schedules."""

import json
import re
from datetime import time, timedelta
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from depute import Agent, File, Runtime
from support.browser import click_button, get_button, open_page, run_snippet, serve_console
from support.large_files import CONTENT, lower_inline_limits, render_file
from support.servers import serve_agent

pytestmark = pytest.mark.system

# Shell and Python metacharacters, a joined emoji, a flag of astral format characters, and Persian with a ZWNJ.
SPECIAL_TEXT = (
    'it\'s "$HOME" `id` \\n %s !x \U0001f469\u200d\U0001f4bb '
    "\U0001f3f4\U000e0067\U000e0062\U000e007f \u0645\u06cc\u200c\u0631\u0648\u0645\nend"
)
FILE_CONTENT = b"\xfb\xff\xfe\x00binary"
LARGE_FILE_BYTES = 200_000

shop = Agent("shop", "Records its arguments.")
received = []


class Item(BaseModel):
    quantity: int = Field(gt=0)


class Gift(BaseModel):
    recipients: list[str] = Field(min_length=1)


class Box(BaseModel):
    width: int = 1
    depth: int = 1


class Report(BaseModel):
    scans: list[File]
    author: dict[str, str]


LARGE_BOX = Box(width=50, depth=60)


@shop.skill(effect="idempotent", approval=False)
def order(
    note: str,
    items: list[Item],
    ratio: float | None = None,
    scan: File | None = None,
    gift: Gift | None = None,
    box: Box = LARGE_BOX,
) -> str:
    """Use to record an order."""
    received.append(dict(locals()))
    return "recorded"


@shop.skill(effect="pure")
def check_bounds(
    count: Annotated[int, Field(gt=10, multiple_of=4)],
    share: Annotated[float, Field(gt=0, lt=1)],
    debit: Annotated[Decimal, Field(lt=-5)],
    code: Annotated[str, Field(pattern="^[A-Z]{3}$", examples=["EUR"])],
    secret: Annotated[str, Field(min_length=12)],
    initials: Annotated[str, Field(max_length=2)],
    pair: tuple[int, str],
    sizes: Annotated[list[int], Field(min_length=2)],
    either: int | list[int],
    mode: Literal["fast", "slow"],
    identifier: UUID,
    start: time,
    duration: timedelta,
    scan: File,
) -> str:
    """Use to validate arguments."""
    return "valid"


@shop.skill(effect="pure")
def build_report() -> Report:
    """Use to get files inside a model."""
    scans = [File(name="scan.bin", content=FILE_CONTENT), File(name="script", url="javascript:alert(1)")]
    return Report(scans=scans, author={"name": "Ada", "url": "https://example.com/"})


@shop.skill(effect="pure")
def export_archive(is_nested: bool) -> Report | File:
    """Use to get a file by reference."""
    archive = render_file(LARGE_FILE_BYTES)
    return Report(scans=[archive], author={}) if is_nested else archive


@shop.skill(effect="pure")
async def ask_name(runtime: Runtime) -> str:
    """Use to ask for a name."""
    return f"{await runtime.ask_caller('Which name?')}\r\n{SPECIAL_TEXT}"


shop.add_schedule(build_report, cron="0 6 1 1 *", timezone="Europe/Berlin", name="yearly")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_console([shop], tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest.fixture
def page(site):
    received.clear()
    options = {"viewport": {"width": 390, "height": 600}, "permissions": ["clipboard-read", "clipboard-write"]}
    with open_page(site, **options) as page:
        page.goto("/#/agents/shop/order?tab=try")
        yield page


def click_link(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def select_scan(page):
    page.get_by_label("scan").set_input_files({"name": "a.bin", "mimeType": "image/png", "buffer": FILE_CONTENT})


def run_order(page):
    """Click Run, and return the arguments that the skill received."""
    previous_url = page.url
    click_button(page, "Run")
    expect(page).not_to_have_url(previous_url)
    expect(page.get_by_text(page.url.rpartition("task=")[2])).to_be_visible()
    expect(page.get_by_text("recorded", exact=True).first).to_be_in_viewport()
    return received.pop()


def test_input_survives_navigation_and_is_sent_as_shown(page):
    page.get_by_label("note").fill("first")
    page.get_by_label("ratio").fill(".5")
    select_scan(page)
    click_link(page, "Formats")
    page.get_by_role("link", name="build_report pure").click()
    click_link(page, "Tasks")
    for _ in range(3):
        page.go_back()
    expect(page.get_by_label("note")).to_have_value("first")
    expect(page.get_by_label("scan")).to_have_value("C:\\fakepath\\a.bin")
    expect(page.get_by_label("depth")).to_have_attribute("placeholder", "60")
    scan = File(name="a.bin", media_type="image/png", content=FILE_CONTENT)
    expected = {"note": "first", "items": [], "ratio": 0.5, "scan": scan, "gift": None, "box": LARGE_BOX}
    assert run_order(page) == expected

    click_button(page, "Edit as JSON")
    editor = page.get_by_label("JSON", exact=True)
    edited = json.loads(editor.input_value()) | {"note": "second", "box": {"width": 7}}
    editor.fill(json.dumps(edited | {"color": "red"}))
    click_button(page, "Back to the form")
    expect(page.get_by_role("alert")).to_contain_text("The form has no field color")
    editor.fill(json.dumps(edited))
    click_link(page, "Tool")
    page.go_back()
    click_button(page, "Back to the form")
    expect(page.get_by_label("note")).to_have_value("second")
    assert run_order(page) == expected | {"note": "second", "box": Box(width=7, depth=1)}

    click_button(page, "Remove file")
    page.get_by_label("depth").fill("")
    page.get_by_label("width").fill("+08")
    assert run_order(page) == expected | {"note": "second", "scan": None, "box": Box(width=8, depth=60)}


def test_first_error_is_revealed_and_follows_its_list_item(page):
    click_button(page, "Run")
    expect(page.get_by_label("note")).to_be_focused()
    expect(page.get_by_text("Enter a value.")).to_be_in_viewport()
    page.get_by_label("note").fill("errors")
    quantities = page.get_by_label("quantity")
    for index, text in enumerate(["1", "-2", "3"]):
        get_button(page, "Add an item").first.click()
        quantities.nth(index).fill(text)
    click_button(page, "Run")
    expect(quantities.nth(1)).to_be_focused()
    invalid_fields = page.locator("[aria-invalid=true]")
    click_button(page, "Remove item 1")
    expect(quantities).to_have_count(2)
    expect(invalid_fields).to_have_value("-2")
    click_button(page, "Remove item 1")
    expect(quantities).to_have_value("3")
    expect(invalid_fields).to_have_count(0)
    assert run_order(page)["items"] == [Item(quantity=3)]


def test_snippets_send_the_form_values_and_start_a_task_on_each_run(site, page):
    page.get_by_label("note").fill(SPECIAL_TEXT)
    select_scan(page)
    click_link(page, "Code")
    expect(page.get_by_text("depute token NAME")).to_be_visible()
    for language, label, marker in [("cli", "Command line", "depute call"), ("python", "Python", "SyncNetwork")]:
        click_link(page, label)
        expect(page.locator("pre")).to_contain_text(marker)
        assert "recorded" in run_snippet(site, page, language)
    click_link(page, "curl")
    expect(page.locator("pre")).to_contain_text("curl -sS")
    assert len({json.loads(run_snippet(site, page, "curl"))["task"]["id"] for _ in range(2)}) == 2
    assert [(call["note"], call["scan"].content) for call in received] == [(SPECIAL_TEXT, FILE_CONTENT)] * 4

    page.goto("/#/agents/shop/check_bounds?tab=code&as=curl")
    expect(page.get_by_role("note")).to_contain_text("no example for count, share, debit, secret")
    response = run_snippet(site, page, "curl")
    assert "TASK_STATE_COMPLETED" in response, response


def test_empty_answer_is_rejected_and_copy_is_exact(page):
    page.goto("/#/agents/shop/ask_name?tab=try")
    expect(page.get_by_role("heading", name="shop.ask_name")).to_be_visible()
    click_button(page, "Run")
    answer = page.get_by_role("article").get_by_role("textbox")
    for text in ("", " \n"):
        answer.fill(text)
        expect(answer).to_have_attribute("aria-invalid", "false")
        get_button(page, "Answer").press("Enter")
        expect(answer).to_have_attribute("aria-invalid", "true")
    answer.fill("Ada")
    click_link(page, "Open as a page")
    expect(page.get_by_role("heading", level=1)).to_have_text("shop.ask_name")
    expect(answer).to_have_value("Ada")
    get_button(page, "Answer").press("Enter")
    result = page.locator(".code").filter(has_text="Ada\\u000d").first
    click_button(result, "Copy")
    expect(get_button(result, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == f"Ada\r\n{SPECIAL_TEXT}"


def test_schedule_is_paused_resumed_and_triggered_and_its_file_is_saved(site, page):
    schedules = page.get_by_role("region", name="Schedules")
    expect(schedules).to_contain_text("0 6 1 1 * (Europe/Berlin)")
    click_button(schedules, "Pause")
    expect(schedules).to_contain_text("Paused by")
    expect(schedules).not_to_contain_text("Next tick")
    click_button(schedules, "Resume")
    expect(schedules).to_contain_text("Next tick")
    click_button(schedules, "Trigger")
    with page.expect_download() as download:
        click_link(page, "Save scan.bin")
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("scan.bin", FILE_CONTENT)
    expect(page.get_by_role("link", name="Save")).to_have_count(1)

    page.goto("/#/agents/shop/order?tab=try")
    page.get_by_label("note").fill("private")
    click_button(page, "Sign out")
    page.get_by_label("Token").fill(site.server.issue_token("grace"))
    click_button(page, "Sign in")
    expect(page.get_by_label("note")).to_have_value("")
    expect(schedules).to_have_count(0)


def test_file_by_reference_is_saved(page):
    page.goto("/#/agents/shop/export_archive?tab=try")
    for is_nested in ("false", "true"):
        page.get_by_label("is_nested").select_option(is_nested)
        with lower_inline_limits():
            click_button(page, "Run")
            expect(page.get_by_label("Selected task")).to_contain_text(f'"is_nested": {is_nested}')
            expect(page.get_by_role("link", name="Save data.bin")).to_have_attribute("href", re.compile("/blobs/"))
        with page.expect_download() as download:
            click_link(page, "Save data.bin")
        assert download.value.suggested_filename == "data.bin"
        assert download.value.path().read_bytes() == CONTENT[:LARGE_FILE_BYTES]


def test_form_follows_a_restart_and_search_reports_a_down_agent(site, page):
    old_agent, new_agent = Agent("weather", "Forecasts."), Agent("weather", "Forecasts.")

    @old_agent.skill(name="forecast", effect="pure")
    def forecast_old(city: str, days: str) -> str:
        """Use to forecast the rainfall in a city."""
        return city

    @new_agent.skill(name="forecast", effect="pure")
    def forecast_new(city: str, days: list[int], unit: str) -> str:
        """Use to forecast the rainfall in a city."""
        return f"{city} {days} {unit}"

    with serve_agent(old_agent, site.server.data, broker=site.server.url):
        page.goto("/#/agents/weather/forecast?tab=try")
        page.get_by_label("city").fill("Oslo")
        page.get_by_label("days").fill("three")
    with serve_agent(new_agent, site.server.data, broker=site.server.url):
        page.get_by_label("unit").fill("mm")
        click_button(page, "Run")
        expect(page.get_by_text("Oslo [] mm").first).to_be_visible()
    click_link(page, "Network")
    page.get_by_label("Find a skill").fill("forecast the rainfall")
    search = page.get_by_role("search")
    expect(search.get_by_role("status")).to_have_text("Only skills of agents that are down match.")
    expect(search.get_by_role("listitem").filter(has_text="weather.forecast")).to_contain_text("Down")
