"""A click or a key press resolves only the approval or question that was on screen."""

import asyncio

import pytest
from playwright.sync_api import expect

from depute import Agent, Runtime
from support.browser import click_button, get_button, open_page, refresh_page, serve_console
from support.messages import build_send_params

pytestmark = pytest.mark.system

bank = Agent("bank", "Makes payments.")
payroll = Agent("payroll", "Delegates three calls in parallel.")


@bank.skill
def pay(amount: int) -> int:
    """Use to pay an amount."""
    return amount


@bank.skill(effect="pure")
async def ask(amount: int, runtime: Runtime) -> str:
    """Use to ask about an amount."""
    return await runtime.ask_caller(f"Which account gets {amount}?")


@payroll.skill(effect="idempotent", approval=False)
async def fan_out(skill: str, runtime: Runtime) -> int:
    """Use to call a skill three times."""
    calls = [runtime.delegate(f"bank.{skill}", {"amount": amount}) for amount in (1, 2, 3)]
    return len(await asyncio.gather(*calls, return_exceptions=True))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_console([bank, payroll], tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest.fixture
def page(site):
    with open_page(site, viewport={"width": 1280, "height": 1400}) as page:
        yield page


def fill_answers(cards, skill):
    """An empty answer is never sent, so a stray click on another card would go unnoticed."""
    for card in cards.all() if skill == "ask" else ():
        card.get_by_role("textbox").fill("Savings")


@pytest.fixture(params=["task", "inbox"])
def open_cards(request, site, page):
    """Starts three parallel calls of a skill, and returns their cards on the task page or in the inbox."""
    task_ids = []

    def start_and_open(skill):
        response = site.server.call_rpc(
            "SendMessage", build_send_params("fan_out", {"skill": skill}), path="/agents/payroll"
        )
        task_ids.append(response["result"]["task"]["id"])
        page.goto(f"/#/tasks/{task_ids[0]}" if request.param == "task" else "/#/inbox")
        cards = page.get_by_role("article")
        expect(cards).to_have_count(3)
        expect(cards.locator("[data-pointer=enabled]")).to_have_count(3)
        fill_answers(cards, skill)
        return cards

    yield start_and_open
    for task_id in task_ids:
        site.server.call_rpc("CancelTask", {"id": task_id}, path="/agents/payroll")


@pytest.fixture
def posted_urls(page):
    urls = []
    page.on("request", lambda request: request.method == "POST" and urls.append(request.url))
    return urls


def get_center(button):
    button.hover()  # waits until the button accepts the pointer
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def wait_for_two_open_cards(page):
    """The count in the title is from the server, so the page has had a response without the resolved wait."""
    refresh_page(page)
    page.wait_for_function("() => document.title.startsWith('(2)')")
    expect(page.locator("article fieldset:enabled")).to_have_count(2)
    expect(page.locator("article [data-pointer=disabled]")).to_have_count(0)


ACTIONS = [("pay", "Approve", "Approved"), ("pay", "Deny", "Denied"), ("ask", "Answer", "Answered")]


@pytest.mark.parametrize(("skill", "action", "outcome"), ACTIONS)
def test_double_click_resolves_one_wait(page, open_cards, posted_urls, skill, action, outcome):
    cards = open_cards(skill)
    center = get_center(get_button(cards.first, action))
    page.mouse.click(*center)
    wait_for_two_open_cards(page)  # the worst timing: the page updates between the clicks
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.mouse.click(*center)
    page.keyboard.press("Enter")
    wait_for_two_open_cards(page)
    assert len(posted_urls) == 1
    expect(cards.first.get_by_role("status")).to_have_text(outcome)


@pytest.mark.parametrize(("skill", "action", "outcome"), ACTIONS)
def test_wait_resolved_elsewhere_passes_no_input_to_another(
    site, page, open_cards, posted_urls, skill, action, outcome
):
    cards = open_cards(skill)
    button = get_button(cards.first, action)
    center = get_center(button)
    button.focus()
    content = cards.first.locator("pre" if skill == "pay" else ".prose").inner_text()
    with open_page(site) as other_page:
        other_page.goto(page.url)
        other_card = other_page.get_by_role("article").filter(has_text=content)
        expect(other_card).to_be_visible()
        fill_answers(other_card, skill)
        click_button(other_card, action)
        expect(other_card.get_by_role("status")).to_have_text(outcome)
    wait_for_two_open_cards(page)
    page.keyboard.press("Enter")
    page.keyboard.press("Space")
    page.mouse.click(*center)
    wait_for_two_open_cards(page)
    assert posted_urls == []
    expect(cards.first.get_by_role("status")).to_have_text("No longer pending")


def test_button_shifted_under_the_pointer_ignores_clicks_until_stable(page, open_cards, posted_urls):
    page.clock.install()
    cards = open_cards("pay")
    _, first_y = get_center(get_button(cards.nth(0), "Approve"))
    center = get_center(get_button(cards.nth(1), "Approve"))
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    # Content above the cards, such as a notice, that puts the first button at the position of the second.
    page.locator("main").evaluate(
        "(main, height) => main.before(Object.assign(document.createElement('div'), {style: `height: ${height}px`}))",
        center[1] - first_y,
    )
    page.mouse.click(*center)
    page.clock.resume()
    expect(cards.locator("[data-pointer=enabled]")).to_have_count(3)
    assert posted_urls == []
    page.mouse.click(*center)
    expect(cards.first.get_by_role("status")).to_have_text("Approved")
