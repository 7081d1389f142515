"""The console's display of a sleeping task."""

from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from depute import Agent, Runtime
from support.browser import open_page, serve_console
from support.messages import build_send_params

pytestmark = pytest.mark.system

agent = Agent("shop", "Sends reminders.")


@agent.skill(effect="pure")
async def remind(runtime: Runtime) -> None:
    """Use to send a reminder."""
    await runtime.sleep_until(datetime(2099, 1, 2, tzinfo=UTC))


def test_a_sleeping_task_shows_its_timer_and_due_time(tmp_path):
    with serve_console([agent], tmp_path) as site, open_page(site) as page:
        params = build_send_params("remind", {}) | {"configuration": {"returnImmediately": True}}
        task_id = site.server.call_rpc("SendMessage", params, path="/agents/shop")["result"]["task"]["id"]
        page.goto(f"/#/tasks/{task_id}")
        expect(page.locator("header").get_by_role("status")).to_have_text("Sleeping")
        timer = page.get_by_role("listitem").filter(has_text="timer").last
        expect(timer.locator("time")).to_have_attribute("datetime", "2099-01-02T00:00:00Z")
