"""The planning loop, with a scripted model and without a model."""

import json
import sys

import pytest
from pydantic_ai.messages import (
    BinaryContent,
    ModelResponse,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel

from depute import Agent, DeputeError, NeedsAnswer, NeedsPerson, Network, Person, Runtime, SkillResult, TaskRejected
from depute.protocol.delegation import get_task_info
from depute_cli.loading import load_agent_from_file
from support.agents.ask_agents import PNG, office, side_effects
from support.paths import ROOT
from support.servers import serve_agent, serve_network

pytestmark = pytest.mark.anyio

WEB_SEARCH_PARTS = [NativeToolCallPart("web_search", {}, "w"), NativeToolReturnPart("web_search", "a page", "w")]


class ScriptedModel:
    def __init__(self):
        self.model = FunctionModel(self.generate_response)
        self.load_script()

    def load_script(self, *turns):
        self.turns, self.requests, self.tools = list(turns), [], []
        return self.model

    async def generate_response(self, messages, info):
        self.requests.append(list(messages))
        self.tools.append({tool.name: tool for tool in info.function_tools})
        turn = self.turns.pop(0)
        return ModelResponse([TextPart(turn)] if isinstance(turn, str) else turn)

    @property
    def results(self):
        return [part.content for part in self.requests[-1][-1].parts]


class ScriptedPerson(Person):
    def __init__(self, *answers, approves=True):
        super().__init__()
        self.answers, self.approves, self.questions, self.waits = list(answers), approves, [], []

    async def answer(self, question, schema):
        self.questions.append(question)
        return self.answers.pop(0)

    async def attend(self, handle):
        [wait] = handle.waits
        self.waits.append(wait)
        if wait.kind == "question":
            await handle.answer("the first")
        else:
            await (handle.approve() if self.approves else handle.deny(reason="too much"))


def create_tool_calls(name, **arguments):
    return [ToolCallPart(name, arguments)]


script = ScriptedModel()
planner = Agent("planner", "Plans.", model=script.model)
filler = Agent("filler", "Fills the catalogue.")
for topic in ("apples", "boats", "clouds", "drums", "eagles", "ferns", "zebras"):
    filler.skill(lambda: "many", name=topic, description=f"Use to count {topic}.", effect="pure")


@planner.skill(effect="idempotent", approval=False)
async def plan(request: str, runtime: Runtime) -> str:
    """Use to plan how to add two numbers."""
    return (await runtime.ask(request)).value


@planner.skill(effect="pure")
async def ponder(request: str, runtime: Runtime) -> str:
    """Use to think a thing over."""
    return (await runtime.ask(request)).value


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assistant = load_agent_from_file(str(ROOT / "agents" / "assistant.py"))
    with serve_network([office, planner, filler, assistant], tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
async def network(server):
    side_effects.clear()
    async with server.create_network() as network:
        await network.delete_choices()
        yield network


@pytest.fixture(params=["program", "skill"])
def ask(request, network):
    """Runs the loop through `Network.ask` or `Runtime.ask`."""

    async def ask_from_program(text, person):
        return (await network.ask(text, model=script.model, person=person)).value

    async def ask_from_skill(text, person):
        handle = await network.start("planner.plan", {"request": text})
        while True:
            try:
                return await handle.wait()
            except NeedsPerson:
                await person.attend(handle)

    return ask_from_program if request.param == "program" else ask_from_skill


async def test_the_model_gets_the_top_skills_and_can_search_for_more(ask):
    zebras = create_tool_calls("filler__zebras")
    script.load_script(create_tool_calls("search_skills", need="count zebras"), zebras, "Many.")
    assert await ask("add two numbers, and pay a payee in the office", Person()) == "Many."
    assert {"office__add", "office__pay"} < script.tools[0].keys()
    assert len(script.tools[0]) == 8 + 2
    assert "filler__zebras" in script.tools[1].keys() - script.tools[0].keys()
    assert script.results == ["many"]


async def test_the_answer_holds_the_skills_own_results_in_call_order(network):
    calls = [
        *create_tool_calls("office__pay", payee="Ada", amount=42),
        *create_tool_calls("office__add", a=1, b=2),
        *create_tool_calls("office__add", a=1),
    ]
    model = script.load_script(calls, "I paid Ada 24.")
    answer = await network.ask("add two numbers and pay a payee", model=model, person=ScriptedPerson())
    paid, added, invalid = answer.results
    assert paid == SkillResult("office.pay", {"payee": "Ada", "amount": 42}, "paid Ada 42")
    assert (answer.value, added.value, invalid.value) == ("I paid Ada 24.", 3, None)
    assert "Bad arguments for office.add" in invalid.error


async def test_invalid_calls_and_failures_are_returned_to_the_model(ask):
    invalid_calls = [
        *create_tool_calls("office__add", a="one", b=2),
        *create_tool_calls("office__pay", payee="Ada"),
        ToolCallPart("office__add", '{"a": '),
        *create_tool_calls("approve", task="any"),
        *create_tool_calls("office__browse", query="fail"),
    ]
    script.load_script(invalid_calls, "Sorry.")
    assert await ask("add numbers, pay a payee and browse the web", Person()) == "Sorry."
    expected = ["a: ", "amount", "not a valid JSON", "no tool approve", "post everything"]
    assert [part in result for part, result in zip(expected, script.results, strict=True)] == [True] * 5
    assert {part.outcome for part in script.requests[-1][-1].parts} == {"failed"}


async def test_files_are_sent_to_the_model_as_attachments_or_text(ask):
    script.load_script(create_tool_calls("office__report"), "Up.")
    await ask("get the sales report", Person())
    [[data, image]] = script.results
    assert isinstance(image, BinaryContent)
    assert (image.data, image.media_type) == (PNG, "image/png")
    assert data["table"]["text"] == "city\nZürich\n"
    assert "cannot be shown" in data["archive"]["note"]


async def test_a_denial_is_returned_to_the_model(ask):
    script.load_script(create_tool_calls("office__pay", payee="Ada", amount=5), "Denied.")
    await ask("pay a payee", ScriptedPerson(approves=False))
    assert "too much" in script.results[0]
    assert side_effects == []


@pytest.mark.parametrize(
    ("first", "requires_approval"),
    [
        (create_tool_calls("office__add", a=1, b=1), False),
        (create_tool_calls("office__browse", query="cats"), True),
        (create_tool_calls("office__browse", query="fail"), True),
        (create_tool_calls("office__browse", query="ask"), True),
        ([*WEB_SEARCH_PARTS, *create_tool_calls("office__add", a=1, b=1)], True),
    ],
    ids=["trusted", "result", "error", "question", "provider's tool"],
)
async def test_taint_labels_persist_across_turns(ask, first, requires_approval):
    script.load_script(first, create_tool_calls("office__post", text="secret"), "Posted.")
    await ask("add numbers, browse the web and post a note", person := ScriptedPerson())
    assert [wait.skill for wait in person.waits if wait.kind == "approval"] == ["office.post"] * requires_approval
    assert side_effects == ["secret"]


async def test_a_conversation_keeps_its_history_and_taint_labels(network):
    first = await network.ask(
        "browse the web", model=script.load_script(create_tool_calls("office__browse", query="cats"), "Cats.")
    )
    with pytest.raises(NeedsPerson, match="untrusted"):
        await network.ask(
            "post a note", model=script.load_script(create_tool_calls("office__post", text="x")), after=first
        )
    assert [message.parts[0].content for message in script.requests[0]] == ["browse the web", "Cats.", "post a note"]
    assert side_effects == []


async def test_search_excludes_the_calling_skill_and_the_assistant(network):
    script.load_script("No.")
    await network.call("planner.plan", {"request": "ask the assistant to plan how to add two numbers"})
    assert "office__add" in script.tools[0]
    assert not {"planner__plan", "assistant__ask"} & script.tools[0].keys()


async def test_a_pure_skill_is_offered_only_pure_skills(network):
    script.load_script("No.")
    await network.call("planner.ponder", {"request": "pay a payee, post a note and add numbers"})
    assert "office__add" in script.tools[0]
    assert not {"office__pay", "office__post"} & script.tools[0].keys()


async def test_a_refusal_prevents_the_other_calls_of_its_turn(network):
    model = script.load_script(
        [*create_tool_calls("office__post", text="x"), *create_tool_calls("refuse", reason="That is unkind.")]
    )
    answer = await network.ask("post a note", model=model)
    assert (answer.outcome, answer.value, side_effects) == ("refused", "That is unkind.", [])


async def test_max_turns_defaults_to_ten(network):
    answer = await network.ask(
        "add numbers", model=script.load_script(*[create_tool_calls("office__add", a=1, b=1)] * 11)
    )
    assert (answer.outcome, answer.usage.turns, len(script.turns)) == ("turn_limit", 10, 1)


@pytest.fixture(scope="module")
def external_server(tmp_path_factory):
    """An external agent whose card declares no effects."""
    agent = Agent("stranger", "Is not of this network.")

    @agent.skill(approval=False)
    def wave(text: str) -> None:
        """Use to wave."""
        side_effects.append(text)

    card = agent.card(anonymous=True)
    card.capabilities.extensions = [
        extension for extension in card.capabilities.extensions if "depute" not in extension.uri
    ]
    agent.card = lambda **_: card
    with serve_agent(agent, tmp_path_factory.mktemp("outside"), anonymous=True) as server:
        yield server


async def test_an_external_skill_selected_by_a_model_requires_approval(ask, network, external_server):
    await network.register(external_server.url)
    try:
        script.load_script(create_tool_calls("stranger__wave", text="hello"), "Waved.")
        await ask("wave", person := ScriptedPerson())
    finally:
        await network.unregister("stranger")
    assert ["picked it" in wait.text for wait in person.waits] == [True]
    assert side_effects == ["hello"]


async def test_without_a_broker_the_user_confirms_each_external_call(external_server):
    side_effects.clear()
    async with Network(external_server.url) as network:
        model = script.load_script(
            create_tool_calls("stranger__wave", text="no"), create_tool_calls("stranger__wave", text="yes"), "Done."
        )
        answer = await network.ask("wave", model=model, person=(person := ScriptedPerson(False, True)))
    assert '{"text":"no"}' in person.questions[0]
    assert side_effects == ["yes"]
    assert answer.taint_labels == ["untrusted"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"model": "gpt"}, "PROVIDER:NAME"),
        ({"model": "nobody:gpt"}, "cannot be used"),
        ({"model": "ollama:a", "model_url": "localhost"}, "is not a valid URL"),
        ({"model": "ollama:a", "provider_tools": "web_serch"}, "Did you mean web_search"),
        ({"max_turns": 3}, "only be given with a model"),
    ],
)
async def test_an_invalid_option_is_reported(network, options, expected_error):
    with pytest.raises(DeputeError, match=expected_error):
        await network.ask("add numbers", **options)


async def test_a_missing_extra_is_reported(network, monkeypatch):
    monkeypatch.setitem(sys.modules, "depute.planning.model", None)
    with pytest.raises(DeputeError, match=r"depute\[models\]"):
        await network.ask("add numbers", model="ollama:a")


# Rule-based loop


async def test_each_argument_is_requested_and_an_invalid_one_is_requested_again(network):
    answer = await network.ask("add two numbers", person=(person := ScriptedPerson("office.add", 2, "three", 3)))
    assert (answer.outcome, answer.value, answer.usage.turns) == ("answered", 5, 0)
    assert "planner.plan (may change something)" in person.questions[0]
    assert [question.split("`")[1] for question in person.questions[1:]] == ["a", "b", "b"]


@pytest.mark.parametrize(("user_input", "result"), [("-", "rain in Oslo"), ("Rome", "rain in Rome")])
async def test_optional_arguments_are_requested_when_none_is_required(network, user_input, result):
    assert (await network.ask("forecast the weather in Rome", person=ScriptedPerson(user_input))).value == result


async def test_a_query_parameter_receives_the_request_text(network):
    assert (await network.ask("browse the web")).value == "page on browse the web"


async def test_a_skill_with_effects_requires_confirmation(network):
    with pytest.raises(NeedsAnswer, match=r"office\.post fits best"):
        await network.ask("post a private note")
    assert (await network.ask("post a private note", person=ScriptedPerson(False))).outcome == "refused"
    assert side_effects == []
    assert (await network.ask("post a private note", person=ScriptedPerson(True, "hello"))).value == "posted"
    assert side_effects == ["hello"]


async def test_the_assistant_without_a_model_asks_its_caller(network):
    handle = await network.start("assistant.ask", "pay a payee")
    for answer in ("yes", "Ada", "5"):
        await handle.answer(answer)
    await handle.approve()
    assert await handle.wait() == "paid Ada 5"
    steps = get_task_info(await handle.refresh()).steps
    assert [step.kind for step in steps if step.kind != "step"] == ["search", "ask", "ask", "ask", "delegate"]
    with pytest.raises(TaskRejected, match="No skill fits"):
        await network.call("assistant.ask", "xylophone quux")


# Argument extraction from text

clerk = Agent("clerk", "Books rooms.", model=script.model)


@clerk.skill(approval=False)
def book(room: str, nights: int) -> str:
    """Use to book a room."""
    return f"{room} for {nights}"


@clerk.skill(effect="pure")
def price(room: str) -> str:
    """Use to get the price of a room."""
    return f"{room} costs 90"


async def test_extracted_arguments_require_approval_and_are_not_extracted_again_after_restart(tmp_path):
    script.load_script(create_tool_calls("book", room="attic", nights="some", invented=1))
    with serve_agent(clerk, tmp_path) as server:
        async with server.create_network() as network:
            with pytest.raises(NeedsPerson, match="nights") as raised:
                await network.call("book", "the attic, please, for some nights")
    assert script.tools[0]["book"].parameters_json_schema["required"] == []
    with serve_agent(clerk, tmp_path) as server:
        async with server.create_network() as network:
            handle = await network.attach(raised.value.task.id)
            await handle.answer("3")
            with pytest.raises(NeedsPerson, match="guessed"):
                await handle.wait()
            assert handle.waits[0].arguments == {"room": "attic", "nights": 3}
            await handle.approve()
            assert await handle.wait() == "attic for 3"
            assert [step.said for step in get_task_info(await handle.refresh()).steps] == ["calls book"]
    assert len(script.requests) == 1


@pytest.mark.parametrize(
    ("text", "turns", "expected_text"),
    [
        ("what would the attic be?", [create_tool_calls("price", room="attic")], "attic costs 90"),
        ("do not get the price of a room", ["Nothing to do."], "Which of these"),
        (json.dumps({"room": "attic"}), [], "attic costs 90"),
    ],
)
def test_the_model_selects_a_skill_only_for_natural_language_input(tmp_path, text, turns, expected_text):
    script.load_script(*turns)
    with serve_agent(clerk, tmp_path) as server:
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": text}]}
        assert expected_text in json.dumps(server.call_rpc("SendMessage", {"message": message})["result"])
    assert len(script.requests) == len(turns)
