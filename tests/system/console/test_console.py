"""The console in Chromium, against the bundled agents and one that exercises edge cases."""

import json

import pytest
from playwright.sync_api import expect
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from depute import Agent, File, Runtime
from depute.server.serving import Listener
from depute_broker.network import create_network_app
from depute_cli.loading import load_directory
from support.browser import click_button, open_page, run_snippet, serve_console
from support.messages import build_send_params
from support.paths import ROOT
from support.servers import HTTP, serve_agent, serve_on_thread

pytestmark = pytest.mark.system

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LARGE_INTEGER = "123456789012345678901234567891"

edge_agent = Agent("edge", MARKUP)


@edge_agent.skill(description=MARKUP)
async def store_scan(note: str, count: int, scan: File, runtime: Runtime) -> str:
    return f"{count + 1} {scan.content.decode()} {await runtime.ask_caller('Which index?', int)}"


@edge_agent.skill(effect="pure")
def double(n: int) -> int:
    """Use to double a number."""
    return 2 * n


@edge_agent.skill(effect="pure")
async def call_temporary(runtime: Runtime) -> str:
    """Use to call the temporary agent."""
    return await runtime.delegate("temporary.hello", {})


def misstate_result(messages, info):
    is_first_turn = len(messages) == 1
    return ModelResponse([ToolCallPart("edge__double", {"n": 617}) if is_first_turn else TextPart("It is 1243.")])


planner_agent = Agent("planner", "Plans with a model.", model=FunctionModel(misstate_result))


@planner_agent.skill(effect="pure")
async def plan(runtime: Runtime) -> str:
    """Use to run a plan."""
    return (await runtime.ask("double a number")).value


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    agents = [*load_directory(ROOT / "agents"), edge_agent, planner_agent]
    with serve_console(agents, tmp_path_factory.mktemp("console")) as site:
        yield site


@pytest.fixture
def page(site):
    with open_page(site) as page:
        yield page


def test_claim_is_submitted_approved_and_completed(page):
    page.get_by_label("Find a skill").fill("reimburse an expense claim")
    page.get_by_role("link", name="expenses.reimburse").click()
    expect(page.get_by_text("The price on the receipt.")).to_be_visible()
    page.get_by_role("link", name="Formats").click()
    page.get_by_role("link", name="Anthropic").click()
    expect(page.locator("pre")).to_contain_text('"input_schema"')

    page.get_by_role("link", name="Try it").click()
    claim = json.loads((ROOT / "agents" / "claim.json").read_bytes())
    item = claim.pop("items")[1]
    for name, value in (claim | item | {"amount": "lots"}).items():
        page.get_by_label(name).fill(value)
    click_button(page, "Run")
    expect(page.get_by_label("amount")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("amount").fill(item["amount"])
    click_button(page, "Run")

    task_tree = page.get_by_label("Task tree")
    expect(task_tree.get_by_role("link", name="ledger.").last).to_contain_text("Needs approval")
    expect(task_tree).not_to_contain_text("mailer.")
    click_button(page, "Approve")
    expect(task_tree).to_contain_text("mailer.")
    expect(page.get_by_label("Selected task")).to_contain_text('"already_paid": false')
    task_tree.get_by_role("link", name="currency.convert").click()
    expect(page.get_by_label("Selected task")).to_contain_text("expenses searched for")
    page.get_by_role("link", name="Network").click()
    expect(page.get_by_label("Delegation graph")).to_contain_text("expenses to ledger")


def test_markup_is_escaped_and_large_integers_are_exact(page):
    page.goto("/#/agents/edge/store_scan")
    expect(page.get_by_text(MARKUP)).to_have_count(2)
    expect(page.locator(".divided-list .badge").first).to_be_visible()  # such a description has lint findings
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("note").fill(MARKUP + "\u202e")
    page.get_by_label("count").fill(LARGE_INTEGER)
    page.get_by_label("scan").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"paper"})
    click_button(page, "Run")
    expect(page.get_by_label("Task tree")).to_be_visible()

    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    approval_card = page.get_by_role("article").filter(has_text="edge.store_scan").first
    expect(approval_card.locator("pre")).to_contain_text(MARKUP + "\\u202e")
    expect(approval_card.locator("pre")).to_contain_text(LARGE_INTEGER)
    expect(page.locator("main img")).to_have_count(0)
    click_button(approval_card, "Approve")
    question_card = page.get_by_role("article").filter(has_text="Which index?")
    question_card.get_by_role("textbox").fill("7")
    click_button(question_card, "Answer")
    question_card.get_by_role("link", name="Open the task").click()
    expect(page.get_by_label("Selected task")).to_contain_text(f"{int(LARGE_INTEGER) + 1} paper 7")


def test_sign_in_link_is_single_use_and_token_sign_in_works(site, page):
    link = site.create_sign_in_link()
    assert HTTP.post(f"{site.server.url}/console/sign-in", json={"code": link.rpartition("/")[2]}).is_success
    click_button(page, "Sign out")
    expect(page).to_have_title("Sign in · Depute")
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("This link has been used")
    page.get_by_label("Token").fill(f" {site.server.issue_token('grace')} ")
    click_button(page, "Sign in")
    page.get_by_role("link", name="Tasks").click()
    expect(page.get_by_text("No root tasks")).to_be_visible()
    assert page.context.cookies() == []
    assert "frame-ancestors 'none'" in HTTP.get(site.server.url).headers["content-security-policy"]
    assert HTTP.get(f"{site.server.url}/console/inbox").status_code == 401


def submit_claim(server, headers):
    claim = json.loads((ROOT / "agents" / "claim.json").read_bytes())
    url, headers = f"{server.url}/agents/expenses/message:send", {"a2a-version": "1.0", **headers}
    return HTTP.post(url, json=build_send_params("reimburse", claim), headers=headers).json()["task"]["id"]


@pytest.mark.parametrize(("button", "state"), [("Deny", "Rejected"), ("Cancel the task", "Canceled")])
def test_task_is_hidden_from_other_users_and_terminated_by_keyboard(site, page, button, state):
    owner_headers, other_headers = (
        {"authorization": f"Bearer {site.server.issue_token(name)}"} for name in (state.lower(), "other-user")
    )
    task_id = submit_claim(site.server, owner_headers)
    for route, field in {"inbox": "waits", "tasks": "tasks", "edges": "edges", f"tasks/{task_id}": "hops"}.items():
        url = f"{site.server.url}/console/{route}"
        assert HTTP.get(url, headers=owner_headers).json()[field]
        assert not HTTP.get(url, headers=other_headers).json().get(field)

    page.goto(f"/#/tasks/{task_id}")
    page.get_by_role("button", name=button).press("Enter")
    if state == "Canceled":
        page.get_by_role("button", name="Yes, cancel").press("Enter")
    expect(page.get_by_label("Task tree").get_by_role("link").first).to_contain_text(state)


def test_anonymous_user_sees_pending_approval(site, tmp_path):
    listener = Listener("127.0.0.1", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEPUTE_DATA", str(tmp_path))
        app = create_network_app(load_directory(ROOT / "agents"), listener, data=tmp_path, anonymous=True)
        with serve_on_thread(app, listener), site.browser.new_context() as context:
            submit_claim(listener, {})
            page = context.new_page()
            page.goto(f"{listener.url}/#/inbox")
            expect(page.get_by_role("article")).to_contain_text("Only an approver can decide this.")


def test_pagination_returns_each_task_once(site):
    token = site.server.issue_token("pager")
    calls = [("edge", build_send_params("double", {"n": n})) for n in range(30)] + [
        ("clock", build_send_params("now", {})) for _ in range(9)
    ]
    task_ids = [
        site.server.call_rpc("SendMessage", params, path=f"/agents/{agent}", token=token)["result"]["task"]["id"]
        for agent, params in calls
    ]
    url, headers = f"{site.server.url}/console/tasks", {"authorization": f"Bearer {token}"}
    first = HTTP.get(url, headers=headers).json()
    second = HTTP.get(url, headers=headers, params={"pageToken": first["next"]}).json()
    assert [task["id"] for task in first["tasks"] + second["tasks"]] == task_ids[::-1]
    assert (first["total"], second["next"]) == (39, None)


def test_webmcp_registers_only_pure_skills(page):
    get_tools_script = "document.modelContext.getTools()"
    names = []
    while "edge.double" not in names:  # the test's timeout is the deadline
        names = page.evaluate(f"async () => (await {get_tools_script}).map((tool) => tool.name)")
    assert "edge.store_scan" not in names
    find_tool_script = f"(await {get_tools_script}).find((tool) => tool.name == 'edge.double')"
    execute_script = f"async () => document.modelContext.executeTool({find_tool_script}, {{n: 21}})"
    assert page.evaluate(execute_script) == "42"


def test_tasks_of_stopped_agent_are_shown_as_unavailable(site, page):
    temporary_agent = Agent("temporary", "Stops after one call.")

    @temporary_agent.skill(effect="pure")
    def hello() -> str:
        """Use to be greeted."""
        return "hello"

    with serve_agent(temporary_agent, site.server.data, broker=site.server.url):
        task = site.server.call_rpc("SendMessage", build_send_params("call_temporary", {}), path="/agents/edge")[
            "result"
        ]["task"]
    page.goto(f"/#/tasks/{task['id']}")
    expect(page.get_by_label("Task tree").get_by_role("link")).to_contain_text(["Completed", "Unavailable"])
    page.get_by_role("link", name="Tasks").click()
    expect(page.get_by_text("The tasks of temporary may be missing or out of date.")).to_be_visible()


def test_ask_form_calls_the_assistant(page):
    page.get_by_label("Ask the network").fill("What time is it now?")
    click_button(page, "Ask")
    expect(page.get_by_role("heading", level=1)).to_have_text("assistant.ask")
    expect(page.get_by_label("Selected task")).to_contain_text("What time is it now?")


def test_a_models_answer_is_shown_beside_the_skills_results(page):
    page.goto("/#/agents/planner/plan")
    page.get_by_role("link", name="Try it").click()
    click_button(page, "Run")
    expect(page.get_by_label("Selected task").locator("pre").filter(has_text="It is 1243.")).to_be_visible()
    expect(page.get_by_label("Skill results").locator("pre")).to_have_text("1234")
    expect(page.get_by_label("Skill results").get_by_role("link")).to_have_text("edge.double")


def test_snippets_of_the_example_skills_run_as_pasted(site, page):
    skills_by_agent = {
        agent["name"]: [skill["skill"] for skill in agent["skills"]]
        for agent in page.request.get(
            "/console/agents", headers={"authorization": f"Bearer {site.server.local_token}"}
        ).json()["agents"]
    }
    states = {}
    for agent in ("clock", "currency", "expenses", "ledger", "library", "mailer"):
        for skill in skills_by_agent[agent]:
            page.goto(f"/#/agents/{agent}/{skill}?tab=code&as=curl")
            expect(page.locator("pre")).to_contain_text(f'"skillId":"{skill}"')
            response = json.loads(run_snippet(site, page, "curl"))
            assert "task" in response, (skill, response)
            states[skill] = response["task"]["status"]["state"].removeprefix("TASK_STATE_")
    assert states.pop("send") in ("COMPLETED", "AUTH_REQUIRED")
    assert (states.pop("pay"), states.pop("reimburse")) == ("AUTH_REQUIRED", "AUTH_REQUIRED")
    assert set(states.values()) == {"COMPLETED"}, states
