"""Finding tasks, the outcome of a task, and the actions on it. The console shows only states that a server reports."""

import re
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from support.agents.console_agents import create_shop
from support.agents.policy_agents import create_ledger
from support.browser import click_button, confirm_action, get_button, open_page, refresh_page, serve_console
from support.messages import build_send_params
from support.servers import serve_agent

pytestmark = pytest.mark.system

shop = create_shop()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_console([shop], tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest.fixture
def page(site):
    with open_page(site, viewport={"width": 1280, "height": 720}) as page:
        yield page


def call_skill(server, name, arguments, token=None):
    """Return the task's id once it has ended or waits for a person."""
    agent, skill = name.split(".")
    response = server.call_rpc("SendMessage", build_send_params(skill, arguments), path=f"/agents/{agent}", token=token)
    return response["result"]["task"]["id"]


def get_status(page):
    return page.locator("main header").get_by_role("status")


def test_one_of_71_claims_is_found_and_the_list_keeps_its_position(site, page):
    token = site.server.issue_token("clerk")
    for amount in range(71):
        employee = "Zoë <b>Müller</b>" if amount == 7 else f"Employee {amount}"
        call_skill(site.server, "shop.claim", {"employee": employee, "amount": amount}, token)
    page.goto("/#/tasks?caller=clerk")
    rows = page.locator("tbody tr")
    expect(get_status(page)).to_have_text("71 root tasks")
    expect(rows.first).to_contain_text("employee: Employee 70, amount: 70")

    page.get_by_role("link", name="Older").click()
    expect(rows.first).to_contain_text("Employee 45")
    link = rows.last.get_by_role("link")
    link.scroll_into_view_if_needed()
    scroll_position = page.evaluate("scrollY")
    assert scroll_position > 300
    link.click()
    expect(page.get_by_label("Selected task")).to_contain_text("Employee 21")
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == scroll_position
    page.get_by_role("link", name="Newer", exact=True).click()
    expect(rows.first).to_contain_text("Employee 70")
    expect(rows.first).to_be_in_viewport()

    page.get_by_label("Search tasks").press_sequentially("muller")
    expect(rows).to_have_text([re.compile("Zoë <b>Müller</b>")])
    assert page.url.endswith("#/tasks?caller=clerk&search=muller")
    page.reload()
    expect(page.get_by_label("Search tasks")).to_have_value("muller")
    today = datetime.now().astimezone().date()
    page.get_by_label("Updated from").fill(str(today + timedelta(days=2)))
    expect(page.get_by_text("No root task matches")).to_be_visible()
    page.get_by_label("Updated from").fill("")
    page.get_by_label("Updated through").fill(str(today))
    page.wait_for_url(f"**/*search=muller&until={today}")
    expect(rows).to_have_count(1)

    page.get_by_role("link", name="Clear the filters").click()
    expect(page.get_by_label("Search tasks")).to_have_value("")
    page.get_by_label("Skill", exact=True).fill("shop.check")
    page.get_by_label("Search tasks").fill("69")
    page.get_by_role("link", name="Include 1 delegated task").click()
    expect(rows).to_contain_text(["amount: 69"])


def test_failure_is_explained_at_the_top_and_retried(site, page):
    page.goto(f"/#/tasks/{call_skill(site.server, 'shop.order', {'amount': 30})}")
    outcome = page.get_by_role("region", name="Outcome")
    expect(outcome).to_contain_text("The carrier is closed.")
    expect(outcome.get_by_role("listitem")).to_have_text(["shop.chargeCompleted"])
    expect(outcome).to_be_in_viewport(ratio=1)

    shop.config.is_carrier_up = True
    click_button(page, "Retry")
    expect(get_status(page)).to_have_text("Completed")
    assert shop.config.effects.count("charge 30") == 1
    page.get_by_role("link", name="Continues a failed task").click()
    expect(outcome).to_contain_text("It was retried.")
    expect(get_button(page, "Retry")).to_have_count(0)


def test_unknown_outcomes_are_listed_cleared_and_retried_after_confirmation(site, page):
    for amount in (41, 42):
        call_skill(site.server, "shop.wire", {"amount": amount})
    page.goto("/#/tasks")
    page.get_by_label("State", exact=True).select_option("Outcome unknown")
    expect(page.locator("tbody tr")).to_contain_text(["amount: 42", "amount: 41"])

    page.get_by_role("link", name="Inbox").click()
    expect(page).to_have_title("(2) Inbox · Depute")
    entries = page.get_by_role("region", name="Unknown outcomes").locator("li.panel")
    confirm_action(entries.filter(has_text="amount: 41"), "Clear")
    expect(entries).to_contain_text(["amount: 42"])
    expect(entries).to_have_count(1)

    get_button(entries, "Retry").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("shop.wireMay have happened")
    page.keyboard.press("Enter")  # the focus is on "Go back"
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert shop.config.effects.count("wire 42") == 1
    confirm_action(entries, "Retry")
    expect(get_status(page)).to_have_text("Completed")
    assert [shop.config.effects.count(f"wire {amount}") for amount in (41, 42)] == [1, 2]
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()


def test_task_is_not_shown_as_canceled_while_its_thread_runs(site, page):
    task_id = call_skill(site.server, "shop.ship", {})
    assert shop.config.has_started.wait(20)
    try:
        page.goto("/#/inbox")
        get_button(page.get_by_role("article"), "Cancel the task").press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("This stops shop.ship and 1 open descendant.")
        get_button(page, "Yes, cancel").press("Enter")
        expect(page.get_by_role("note", name="Cancellation")).to_contain_text("Canceling")
        expect(page.get_by_text("Canceled", exact=True)).to_have_count(0)
        page.goto(f"/#/tasks/{task_id}")
        page.reload()
        expect(get_status(page)).to_have_text("Canceling")
        expect(page.get_by_text("may still have its effect")).to_be_visible()
    finally:
        shop.config.may_end.set()
    expect(get_status(page)).to_have_text("Canceled")
    expect(page.get_by_role("list", name="Effects")).to_have_text("shop.print_labelCompleted")


def test_failed_compensation_is_in_the_inbox(site, page):
    params = build_send_params("fulfill", {}, configuration={"returnImmediately": True})
    task_id = site.server.call_rpc("SendMessage", params, path="/agents/shop")["result"]["task"]["id"]
    page.goto(f"/#/tasks/{task_id}")
    expect(page.locator("main header")).to_contain_text("waiting for the signal paid")
    site.server.call_rpc("CancelTask", {"id": task_id}, path="/agents/shop")
    page.get_by_role("link", name="Inbox").click()
    entries = page.get_by_role("region", name="Unknown outcomes")
    expect(entries.get_by_role("list", name="Compensations")).to_contain_text("FailedThe warehouse refused.")
    expect(get_button(entries, "Retry")).to_have_count(0)
    confirm_action(entries, "Clear")
    expect(entries).to_have_count(0)


def test_unreadable_state_is_shown_as_unknown(site, page):
    with serve_agent(create_ledger(), site.server.data, broker=site.server.url):
        task_id = call_skill(site.server, "ledger.close_books", {})
        page.goto(f"/#/tasks/{task_id}")
        card_status = page.get_by_role("article").get_by_role("status")
        expect(card_status).to_have_text("Needs approval")
        page.route("**/console/tasks/*", lambda route: route.abort())
        refresh_page(page)
        expect(get_status(page)).to_have_text("Status unknown")
        expect(card_status).to_have_text("Status unknown")

        page.get_by_role("link", name="Inbox").click()
        expect(page).to_have_title("(1) Inbox · Depute")
        expect(card_status).to_have_text("Needs approval")
        page.route("**/console/inbox", lambda route: route.abort())
        refresh_page(page)
        expect(card_status).to_have_text("Status unknown")
        expect(page).to_have_title("(?) Inbox · Depute")
        page.unroute_all()
        refresh_page(page)
        expect(card_status).to_have_text("Needs approval")

    refresh_page(page)
    expect(page.get_by_role("region", name="Unreadable tasks")).to_contain_text("ledger.close_booksStatus unknown")
    expect(card_status).to_have_text("Status unknown")
    expect(page.get_by_text("Nothing waits for you")).to_have_count(0)
    page.goto("/#/tasks?agent=ledger&search=absent")
    expect(page.get_by_text("Some tasks could not be read.")).to_be_visible()


def test_inbox_counts_over_100_waits_and_an_omitted_one_stays_pending(site, page):
    """Which waits are the oldest depends on timing, so the test removes one from the response itself."""
    task_ids = [call_skill(site.server, "shop.refund", {"amount": amount}) for amount in range(101)]
    page.goto("/#/inbox")
    cards = page.get_by_role("article")
    expect(cards.or_(page.locator("tbody tr"))).to_have_count(100)  # a row is a waiting task of a stopped agent
    expect(page.get_by_text("The inbox reads only the oldest waiting tasks.")).to_be_visible()
    assert int(re.match(r"\((\d+)", page.title())[1]) >= len(task_ids)

    def omit_first_wait(route):
        body = route.fetch().json()
        route.fulfill(json=body | {"waits": body["waits"][1:]})

    page.route("**/console/inbox", omit_first_wait)
    with page.expect_response(f"**/tasks/{task_ids[0]}?*"):
        refresh_page(page)
    get_button(cards.first, "Approve").press("Enter")
    expect(cards.first.get_by_role("status")).to_have_text("Approved")
    page.unroute_all(behavior="ignoreErrors")
