"""The console's display of a map's progress and of compensations."""

import pytest
from playwright.sync_api import expect

from depute import Agent, Runtime, SkillError
from support.browser import confirm_action, open_page, serve_console
from support.messages import build_send_params

pytestmark = pytest.mark.system

agent = Agent("shop", "Takes orders.")


def release_room() -> None:
    pass


def release_seat() -> None:
    raise SkillError("<b>Sold out</b>")


@agent.skill(effect="pure")
async def pack(index: int, runtime: Runtime) -> str:
    """Use to pack one box."""
    return await runtime.ask_caller("Which size?") if index == 2 else "packed"


@agent.skill(effect="idempotent", approval=False)
async def order(runtime: Runtime) -> None:
    """Use to place an order."""
    runtime.add_compensation(release_room)
    runtime.add_compensation(release_seat)
    await runtime.map("shop.pack", [{"index": index} for index in range(3)], max_concurrency=1)


def test_task_page_shows_progress_and_compensations(tmp_path):
    with serve_console([agent], tmp_path) as site, open_page(site) as page:
        site.server.call_rpc("SendMessage", build_send_params("order", {}), path="/agents/shop")
        page.goto("/#/tasks")
        page.get_by_role("link", name="shop.order").click()
        expect(page.get_by_role("progressbar", name="Items done")).to_have_attribute("value", "2")
        expect(page.get_by_text("2 of 3")).to_be_visible()

        confirm_action(page, "Cancel the task")
        items = page.get_by_role("list", name="Compensations").get_by_role("listitem")
        expect(items).to_contain_text(["release_seatFailed<b>Sold out</b>", "release_roomCompleted"])
        expect(page.locator("header").get_by_role("status")).to_have_text("Outcome unknown")
