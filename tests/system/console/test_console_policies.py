"""The finance team's approval policy in the console, with a requester, two approvers and an administrator."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

from support import large_files
from support.agents.policy_agents import create_ledger, create_office
from support.browser import click_button, get_button, open_page, serve_console
from support.messages import build_send_params

pytestmark = pytest.mark.system

CLAIMS = {
    "requester": {"scopes": ["finance"]},
    "first": {"scopes": ["finance"]},
    "second": {"scopes": ["finance"]},
    "admin": {"approver": True},
}


def test_finance_policy_with_four_identities(tmp_path):
    ledger = create_ledger()
    with serve_console([ledger, create_office()], tmp_path) as site, open_page(site) as page:
        tokens = {name: site.server.issue_token(name, **claims) for name, claims in CLAIMS.items()}
        cards = page.get_by_role("article")

        def call_skill(agent, skill, arguments):
            params = build_send_params(skill, arguments)
            response = site.server.call_rpc("SendMessage", params, path=f"/agents/{agent}", token=tokens["requester"])
            return response["result"]["task"]["id"]

        def open_as(name, route="inbox"):
            page.evaluate(
                "([token, route]) => (localStorage['depute.token'] = token, location.hash = route)",
                [tokens[name], f"#/{route}"],
            )
            page.reload()

        call_skill("office", "order", {"payee": "Stationer", "amount": "500"})
        task_id = call_skill("office", "order", {"payee": "Acme", "amount": "12000"})
        assert ledger.config == [("Stationer", 500)]

        open_as("requester")
        expect(cards.get_by_role("note", name="Policy")).to_have_text(
            "Needs 2 approvers with the scope finance, not the requester. 0 of 2 so far."
        )
        expect(get_button(cards, "Approve")).to_be_disabled()
        expect(cards).to_contain_text("You requested this, so another person must approve it.")

        open_as("admin")
        expect(cards).to_contain_text("Only a person with the scope finance can decide this.")
        expect(get_button(cards, "Approve")).to_have_count(0)

        open_as("first")
        cards.get_by_label("Comment").fill("Matches <b>the</b> order")
        get_button(cards, "Approve").press("Enter")
        expect(cards).to_contain_text("1 of 2 so far: first.")
        expect(cards.get_by_role("status")).to_have_text("Needs approval")
        expect(get_button(cards, "Approve")).to_be_disabled()
        expect(get_button(cards, "Cancel the task")).to_have_count(0)

        open_as("second")
        expect(cards.get_by_role("list", name="Decisions")).to_contain_text("Matches <b>the</b> order")
        cards.get_by_label("amount").fill("13000")
        get_button(cards, "Approve with edits").press("Enter")
        expect(cards.get_by_role("alert")).to_contain_text("may only be decreased")
        expect(cards.get_by_label("amount")).to_have_attribute("aria-invalid", "true")
        cards.get_by_label("amount").fill("11000.50")
        get_button(cards, "Approve with edits").press("Enter")
        expect(cards).to_have_count(2)  # other arguments never appear in a card that the user has already read
        expect(get_button(cards.first, "Deny")).to_be_disabled()
        expect(cards.last.locator("pre")).to_contain_text("11000.50")
        expect(cards.last).to_contain_text("1 of 2 so far: second.")
        expect(cards.last.get_by_role("listitem").first).to_contain_text("Approved by firstNo longer counts")
        assert len(ledger.config) == 1

        open_as("first")
        click_button(cards, "Approve")
        expect(cards.get_by_role("status")).to_have_text("Approved")

        open_as("requester", f"tasks/{task_id}")
        expect(page.get_by_role("list", name="Effects")).to_contain_text("ledger.payCompletedwith an approver's edits")
        page.get_by_role("list", name="Effects").get_by_role("link").click()
        details = page.get_by_label("Selected task")
        expect(details).to_contain_text("It ran with these edited arguments")
        expect(details.locator("pre").first).to_contain_text("11000.50")
        expect(details.get_by_role("list", name="Decisions").get_by_role("listitem")).to_contain_text(
            ["Matches <b>the</b> order", "amount: 12000 → 11000.50", "Approved by first"]
        )
        assert ledger.config[1:] == [("Acme", Decimal("11000.50"))]

        open_as("admin", f"tasks/{call_skill('office', 'classify', {})}")
        cards.get_by_role("textbox").fill("Travel")
        get_button(cards, "Answer").press("Enter")
        expect(cards).to_contain_text("Answered by admin")
        page.get_by_label("Task tree").get_by_role("link", name="ledger.get_cost_center").click()
        answers = details.get_by_role("list", name="Answers")
        expect(answers).to_contain_text("Answered by admin, according to office")
        expect(answers.locator("pre")).to_have_text("Travel")


def test_an_approver_downloads_a_large_argument_and_sees_a_bounded_total(tmp_path, connect, monkeypatch):
    monkeypatch.setattr("depute_broker.task_index.store.MAX_COUNTED_ROWS", 1)
    with (
        large_files.lower_inline_limits(),
        serve_console([large_files.back], tmp_path, max_request_bytes=large_files.MAX_REQUEST_BYTES) as site,
        open_page(site) as page,
    ):
        network = connect(site.server, site.server.issue_token("requester"))
        handle = network.start("back.publish", {"file": large_files.create_file(large_files.CONTENT)})
        for route, label in [("inbox", None), (f"tasks/{handle.id}", "Selected task")]:
            page.goto(f"/#/{route}")
            scope = page.get_by_label(label) if label else page.get_by_role("article")
            with page.expect_download() as download:
                get_button(scope, "Save data.bin").press("Enter")
            assert download.value.suggested_filename == "data.bin"
            assert download.value.path().read_bytes() == large_files.CONTENT

        network.call("back.build_report", {"size": 1})
        page.goto("/#/tasks?search=back")
        expect(page.get_by_role("status").first).to_have_text("more than 1 root task")
