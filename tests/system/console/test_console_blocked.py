"""The console's display of a task whose journal no longer fits the deployed code, or that a restore holds."""

import pytest
from playwright.sync_api import expect

from depute import Agent, Runtime
from depute.backup.restore import restore_backup
from depute.backup.snapshot import create_backup
from support.agents.console_agents import create_shop
from support.browser import confirm_action, get_button, open_page, serve_console
from support.messages import build_send_params
from support.servers import serve_network

pytestmark = pytest.mark.system


def reserve() -> int:
    return 1


def charge() -> int:
    return 2


def create_agent(step_function):
    agent = Agent("shop", "Takes orders.")

    @agent.skill(effect="idempotent", approval=False)
    async def order(runtime: Runtime) -> str:
        """Use to place an order."""
        await runtime.step(step_function)
        return await runtime.ask_caller("Which address?")

    return agent


def expect_blocked_reason(page):
    reason = page.get_by_role("note", name="Blocked reason")
    expect(reason).to_contain_text("The journal no longer fits the code")
    expect(reason).to_contain_text("Journal entry: step `reserve`")


def test_blocked_task_shows_its_reason_and_journal_entry(tmp_path):
    with serve_network([create_agent(reserve)], tmp_path) as server:
        response = server.call_rpc("SendMessage", build_send_params("order", {}), path="/agents/shop")
        assert response["result"]["task"]["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"

    with serve_console([create_agent(charge)], tmp_path) as site, open_page(site) as page:
        page.goto("/#/tasks?state=blocked")
        expect(page.get_by_role("row").get_by_text("Blocked", exact=True)).to_be_visible()
        expect_blocked_reason(page)

        page.get_by_role("link", name="shop.order").click()
        expect(page.locator("header").get_by_role("status")).to_have_text("Blocked")
        expect_blocked_reason(page)

        get_button(page, "Retry").press("Enter")
        expect(page.get_by_text("The retry was accepted.")).to_be_visible()

        confirm_action(page, "Cancel the task")
        expect(page.locator("header").get_by_role("status")).to_have_text("Canceled")
        expect(page.get_by_role("note", name="Blocked reason")).to_have_count(0)


def test_task_held_by_a_restore_is_retried_from_the_inbox(tmp_path):
    with serve_network([create_shop()], tmp_path / "data", database=None) as server:
        server.call_rpc("SendMessage", build_send_params("refund", {"amount": 5}), path="/agents/shop")
        create_backup(tmp_path / "data", tmp_path / "backup.zip")
    restore_backup(tmp_path / "backup.zip", tmp_path / "restored", "operator", keep_tokens=False)

    with serve_console([create_shop()], tmp_path / "restored") as site, open_page(site) as page:
        page.goto("/#/inbox")
        entries = page.get_by_role("region", name="Blocked tasks")
        expect(entries).to_contain_text("shop.refundHeld by a restore")
        confirm_action(entries, "Retry")
        expect(page.get_by_role("article").get_by_role("status")).to_have_text("Needs approval")
        expect(entries).to_have_count(0)
