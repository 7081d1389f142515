"""Recorded choices through a broker, the candidates that `ask` offers, and the model's turn for a close call."""

import asyncio
import json

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from depute import Agent, NeedsPerson, NoChoice, Person, Runtime, TooClose
from depute.errors import UnknownSkill
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden
from depute.testing import running
from support.cli import run_cli
from support.servers import serve_agent, serve_network

pytestmark = [pytest.mark.anyio, pytest.mark.both_stores]

NEED = "look up a customer"


def create_desk():
    desk = Agent("desk", "A test agent.")
    for name in "retail", "trade":
        desk.skill(lambda: "found", name=name, description="Look up a customer.", effect="pure")
    desk.skill(lambda: "faxed", name="fax", description="Send a fax reminder.", effect="idempotent", approval=False)
    desk.skill(lambda: "sent", name="post", description="Send a reminder.", effect="idempotent", approval=False)
    return desk


def create_clerk(model=None):
    clerk = Agent("clerk", "A test agent.", model=model)

    @clerk.skill(effect="idempotent", approval=False)
    async def select(runtime: Runtime, teach: str = "", pause: bool = False) -> str:
        """A test skill."""
        if teach:
            await runtime.record_choice(NEED, teach)
        try:
            outcome = (await runtime.choose(NEED)).name
        except NoChoice as error:
            outcome = type(error).__name__
        if pause:
            await runtime.ask_caller("Continue?")
        return outcome

    @clerk.skill(effect="idempotent", approval=False)
    async def relay(runtime: Runtime) -> str:
        """A test skill."""
        return (await runtime.ask(NEED)).value

    return clerk


class ScriptedPerson(Person):
    def __init__(self, *answers):
        super().__init__()
        self.answers, self.schemas = list(answers), []

    async def answer(self, question, schema):
        self.schemas.append(schema)
        return self.answers.pop(0)


class SelectingModel:
    def __init__(self, selection):
        self.selection, self.offers = selection, []
        self.model = FunctionModel(self.generate_response)

    async def generate_response(self, messages, info):
        [tool] = info.function_tools
        self.offers.append(tool.parameters_json_schema["properties"]["skill"]["enum"])
        if isinstance(self.selection, Exception):
            raise self.selection
        return ModelResponse([ToolCallPart(tool.name, {"skill": self.selection})])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_network([create_desk(), create_clerk()], tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
async def ada(server, request):
    async with server.create_network(server.issue_token(f"ada-{request.node.originalname[:40]}")) as network:
        yield network


@pytest.fixture
async def bob(server):
    async with server.create_network(server.issue_token("bob")) as network:
        yield network
        await network.delete_choices()


async def test_a_choice_affects_and_is_visible_to_only_its_caller(ada, bob):
    before = await bob.rank(NEED)
    choice = await ada.record_choice(NEED, "desk.trade")
    assert (await ada.choose(NEED)).name == "desk.trade"
    assert (await bob.rank(NEED), await bob.list_choices(), await bob.delete_choices(choice.id)) == (before, [], 0)
    assert await ada.list_choices() == [choice]
    assert await ada.delete_choices(choice.id) == 1
    with pytest.raises(TooClose):
        await ada.choose(NEED)
    with pytest.raises(UnknownSkill, match=r"desk\.trade"):
        await ada.record_choice(NEED, "desk.trad")


async def test_an_agent_learns_separately_for_each_person(ada, bob):
    assert await ada.call("clerk.select", {"teach": "desk.trade"}) == "desk.trade"
    assert (await ada.call("clerk.select"), await bob.call("clerk.select")) == ("desk.trade", "TooClose")
    with pytest.raises(TooClose):  # an agent cannot steer the person's own choices
        await ada.choose(NEED)
    assert [(choice.need, choice.agent) for choice in await ada.list_choices()] == [(NEED, "clerk")]
    assert await ada.delete_choices() == 1
    assert await ada.call("clerk.select") == "TooClose"


async def test_only_an_approver_deletes_the_choices_of_another_caller(server, ada, bob):
    await bob.record_choice(NEED, "desk.trade")
    with pytest.raises(Forbidden, match="approver"):
        await ada.delete_choices(caller="person:bob")
    request = {"need": NEED, "text": NEED, "skill": "desk.retail", "requester": {"caller": "person:bob"}}
    for path in "/choices", "/choose":
        assert server.post(request, path=path).status_code == 403
    async with server.create_network() as approver:
        assert await approver.list_choices() == []
        assert await approver.delete_choices(caller="person:bob") == 1
    assert await bob.list_choices() == []


async def test_concurrent_choices_are_all_stored(ada):
    await asyncio.gather(*(ada.record_choice(f"need {number}", "desk.trade") for number in range(8)))
    assert sorted(choice.need for choice in await ada.list_choices()) == [f"need {number}" for number in range(8)]


async def test_ask_offers_the_candidates_and_remembers_the_answer(ada):
    assert (await ada.ask(NEED, person=ScriptedPerson("none"))).outcome == "refused"
    assert await ada.list_choices() == []
    assert (await ada.ask(NEED, person=(person := ScriptedPerson("desk.trade")))).value == "found"
    assert person.schemas == [{"type": "string", "enum": ["desk.retail", "desk.trade", "none"]}]
    await ada.ask(NEED, person=(person := ScriptedPerson()))
    assert [step.name for step in person.steps if step.kind == "delegate"] == ["desk.trade"]


async def test_ask_records_a_confirmation_and_a_correction(ada):
    need = "send a reminder"
    await ada.record_choice(need, "desk.fax")
    assert (await ada.ask("send a fax reminder", person=ScriptedPerson(True))).value == "faxed"
    assert (await ada.ask(need, person=ScriptedPerson(False, True))).value == "sent"
    assert [(choice.need, choice.skill) for choice in await ada.list_choices()] == [
        ("send a fax reminder", "desk.fax"),
        (need, "desk.post"),
    ]


async def test_in_an_agent_ask_offers_the_candidates_once(ada):
    handle = await ada.start("clerk.relay")
    await handle.answer("desk.trade")
    assert (await handle.wait(), await ada.call("clerk.relay")) == ("found", "found")


def test_the_command_records_lists_and_deletes(server):
    def run_command(*arguments, status=0):
        return run_cli(*arguments, status=status, data=server.data)

    assert "too close" in run_command("choose", NEED, status=1).stderr
    choice_id = run_command("choices", "record", "desk.trade", *NEED.split()).stdout.strip()
    first_line = run_command("choose", NEED).stdout.splitlines()[0]
    assert (first_line.split()[0], first_line.split()[-1]) == ("desk.trade", "99%")
    assert run_command("choices").stdout.splitlines()[1].split(maxsplit=2)[:2] == [choice_id, "desk.trade"]
    assert [choice["need"] for choice in json.loads(run_command("choices", "--json").stdout)] == [NEED]
    assert "delete ID" in run_command("choices", "delete", status=2).stderr
    assert "Deleted 1 choice" in run_command("choices", "delete", choice_id).stderr
    assert choice_id in run_command("choices", "delete", choice_id, status=1).stderr
    assert "Deleted 0 choices" in run_command("choices", "clear").stderr


@pytest.mark.sqlite_only
async def test_without_a_broker_choices_are_kept_by_the_client(tmp_path):
    with serve_agent(create_desk(), tmp_path) as server:
        async with server.create_network() as network, server.create_network() as other_network:
            await network.record_choice(NEED, "trade")
            assert ((await network.choose(NEED)).name, await other_network.list_choices()) == ("desk.trade", [])
            assert await network.delete_choices() == 1


@pytest.mark.sqlite_only
async def test_choices_survive_a_crash_and_a_replay_neither_records_nor_ranks_again():
    async with running(create_desk(), create_clerk(), embeddings="off") as network:
        handle = await network.start("clerk.select", {"teach": "desk.trade", "pause": True})
        with pytest.raises(NeedsPerson):
            await handle.wait()
        await network.delete_choices()
        choice = await network.record_choice("find a shopper", "desk.retail")
        await network.restart()
        await handle.answer("yes")
        assert (await handle.wait(), await network.list_choices()) == ("desk.trade", [choice])


@pytest.mark.sqlite_only
async def test_the_model_resolves_a_close_call_in_one_journaled_turn():
    selector = SelectingModel("desk.trade")
    async with running(create_desk(), create_clerk(selector.model), embeddings="off") as network:
        handle = await network.start("clerk.select", {"pause": True})
        with pytest.raises(NeedsPerson):
            await handle.wait()
        selector.selection = "desk.retail"
        await network.restart()
        await handle.answer("yes")
        assert (await handle.wait(), selector.offers) == ("desk.trade", [["desk.retail", "desk.trade", "none"]])
        steps = get_task_info(await handle.refresh()).steps
        assert [step.said for step in steps if step.kind == "model"] == ["selects desk.trade"]
        for selector.selection in "none", "desk.fax", ModelHTTPError(400, "test"):
            assert await network.call("clerk.select") == "TooClose"
        selector.offers.clear()
        assert (await network.call("clerk.select", {"teach": "desk.retail"}), selector.offers) == ("desk.retail", [])


@pytest.mark.sqlite_only
async def test_a_skill_that_the_model_rejected_is_no_fallback():
    agents = [Agent(name, "A test agent.") for name in ("retail", "trade")]
    for agent in agents:
        agent.skill(lambda: "found", name="find", description=f"Look up a {agent.name} customer.", effect="pure")
    selector = SelectingModel("trade.find")
    clerk = Agent("clerk", "A test agent.", model=selector.model)

    @clerk.skill(effect="pure")
    async def select(runtime: Runtime) -> list[str]:
        """A test skill."""
        choice = await runtime.choose(NEED)
        return [choice.name, *(match.name for match in choice.runners_up)]

    async with running(*agents, clerk, embeddings="off") as network:
        assert await network.call("clerk.select") == ["trade.find"]
    assert selector.offers == [["retail.find", "trade.find", "none"]]
