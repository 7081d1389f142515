"""Turns of an adapted agent: interrupts, overlapping tasks, unfinished turns, and the output of earlier turns."""

import asyncio
import operator
import threading
from typing import Annotated, Any, TypedDict

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from depute import InvalidParams, NeedsPerson, Runtime, TaskFailed
from depute.integrations import langchain
from depute.integrations.pydantic_ai import as_agent
from depute.testing import running

tool_started = threading.Event()


class Address(BaseModel):
    city: str


class Delivery(BaseModel):
    address: Address


class StructuredState(MessagesState):
    structured_response: Any


class AppendedState(TypedDict):
    messages: Annotated[list, operator.add]


class SyncSaver(BaseCheckpointSaver):
    """Has only sync methods, like `SqliteSaver` and `PostgresSaver`."""

    def __init__(self):
        super().__init__()
        saver = InMemorySaver()
        for name in "get_tuple", "list", "put", "put_writes", "get_next_version":
            setattr(self, name, getattr(saver, name))


class StrictModel(BaseChatModel):
    """Calls `fetch_report` once per word of a `fetch` request. Like a provider, it rejects a call with no result."""

    _llm_type = property(lambda self: "strict")

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        for index, message in enumerate(messages):
            call_ids = {call["id"] for call in getattr(message, "tool_calls", ())}
            results = messages[index + 1 : index + 1 + len(call_ids)]
            assert call_ids == {getattr(result, "tool_call_id", None) for result in results}
        command, *modes = messages[-1].text.split()
        calls = [{"id": mode, "name": "fetch_report", "args": {"mode": mode}} for mode in modes if command == "fetch"]
        statuses = [f"{result.tool_call_id}:{result.status}" for result in messages if isinstance(result, ToolMessage)]
        return ChatResult(generations=[ChatGeneration(message=AIMessage(" ".join(statuses), tool_calls=calls))])


async def fetch_report(mode: str) -> str:
    """Fetch the report."""
    if mode == "block":
        tool_started.set()
        await asyncio.Event().wait()
    if mode == "raise":
        raise RuntimeError("The report service is unavailable.")
    return "report"


def build_graph(node, state_type=MessagesState, checkpointer=None):
    return StateGraph(state_type).add_node("node", node).set_entry_point("node").compile(checkpointer)


def ask_question(state):
    request = state["messages"][-1].text
    if request == "count":
        return {"messages": [AIMessage(str(len(state["messages"])))]}
    schema = {"boolean": bool, "text": str, "delivery": Delivery}.get(request)
    return {"messages": [AIMessage(repr(interrupt("Continue?", response_schema=schema)))]}


def respond(state):
    request = state["messages"][-1]
    return {
        "data": {"structured_response": {"total": 1}},
        "flag": {"structured_response": True},
        "text": {"messages": [AIMessage("text")]},
        "copy": {**state, "messages": [AIMessage("copy")]},
        "nothing": {},
        "remove": {"messages": [RemoveMessage(request.id)]},
    }[request.text]


async def stream_response(messages, info):
    match messages[-1].parts[-1].content:
        case "call":
            yield {0: DeltaToolCall("raise_error", "{}")}
        case "hello":
            assert not any(getattr(message, "tool_calls", None) for message in messages)
            yield "hello back"
        case _:
            yield ""


def raise_error() -> str:
    raise RuntimeError("The report service is unavailable.")


def get_state_id(runtime: Runtime) -> str:
    """Use to get the id of the conversation's state."""
    return runtime.state.id


SHARED_SAVER = InMemorySaver()
GRAPHS = {
    "sales": build_graph(ask_question, checkpointer=SHARED_SAVER),
    "support": build_graph(ask_question, checkpointer=SHARED_SAVER),
    "questions": build_graph(ask_question, checkpointer=InMemorySaver()),
    "sync": build_graph(ask_question, checkpointer=SyncSaver()),
    "subgraph": build_graph(build_graph(ask_question), checkpointer=InMemorySaver()),
    "flat": build_graph(respond, StructuredState, InMemorySaver()),
    "nested": build_graph(build_graph(respond, StructuredState), StructuredState, InMemorySaver()),
    "stateless": build_graph(respond, StructuredState),
    "appended": build_graph(lambda state: {"messages": [("ai", "ok")]}, AppendedState, InMemorySaver()),
    "reports": create_agent(StrictModel(), [fetch_report], checkpointer=InMemorySaver()),
}


@pytest.fixture(scope="module")
async def network():
    agents = [langchain.as_agent(graph, name, "Test graph.") for name, graph in GRAPHS.items()]
    source = pydantic_ai.Agent(FunctionModel(stream_function=stream_response), tools=[raise_error])
    agents[0].skill(get_state_id, effect="pure")
    async with running(*agents, as_agent(source, "pydantic", "Test agent.")) as network:
        yield network


@pytest.fixture
def start_turn(network, request):
    """Starts a task in the test's own conversation."""
    return lambda agent, text: network.start(f"{agent}.chat", {"message": text}, conversation=request.node.name)


@pytest.fixture
def run_turn(start_turn):
    async def run_turn(agent, text):
        return await (await start_turn(agent, text)).wait()

    return run_turn


@pytest.fixture
def start_question(start_turn):
    async def start_question(text, agent="questions"):
        handle = await start_turn(agent, text)
        with pytest.raises(NeedsPerson):
            await handle.wait()
        return handle

    return start_question


@pytest.mark.parametrize(
    ("kind", "answer", "expected"),
    [
        ("untyped", False, False),
        ("untyped", "false", False),
        ("untyped", " False", False),
        ("untyped", "true", True),
        ("untyped", "null", None),
        ("untyped", '{"approved": false}', {"approved": False}),
        ("untyped", '"no"', "no"),
        ("untyped", "yes", "yes"),
        ("untyped", "1.10", "1.10"),
        ("boolean", "no", False),
        ("text", "no", "no"),
        ("text", "false", "false"),
        ("delivery", {"address": {"city": "Oslo"}}, Delivery(address=Address(city="Oslo"))),
    ],
)
async def test_an_interrupt_receives_the_answer_with_its_type(start_question, kind, answer, expected):
    handle = await start_question(kind)
    await handle.answer(answer)
    assert await handle.wait() == repr(expected)


@pytest.mark.parametrize(
    ("kind", "answer", "error"),
    [("untyped", "No", "ambiguous"), ("untyped", "0", "ambiguous"), ("boolean", "perhaps", "boolean")],
)
async def test_an_invalid_answer_is_rejected_and_the_question_stays_open(start_question, kind, answer, error):
    handle = await start_question(kind)
    with pytest.raises(InvalidParams, match=error):
        await handle.answer(answer)
    await handle.answer(False)
    assert await handle.wait() == "False"


@pytest.mark.parametrize("agent", ["questions", "subgraph", "sync"])
async def test_an_overlapping_task_is_rejected_and_leaves_the_thread_unchanged(start_question, run_turn, agent):
    handle = await start_question("text", agent)
    for _ in range(2):
        with pytest.raises(TaskFailed, match=f"{handle.id} is still open"):
            await run_turn(agent, "count")
    await handle.answer("confirmed")
    assert await handle.wait() == "'confirmed'"
    assert await run_turn(agent, "count") == "3"


async def test_agents_that_share_a_checkpointer_have_separate_threads(run_turn):
    assert [await run_turn(agent, "count") for agent in ("sales", "support", "sales")] == ["1", "1", "3"]


async def test_a_thread_of_the_first_release_continues(network, run_turn, request):
    thread_id = await network.call("sales.get_state_id", conversation=request.node.name)
    GRAPHS["sales"].invoke({"messages": "count"}, {"configurable": {"thread_id": thread_id}})
    assert await run_turn("sales", "count") == "3"


async def test_a_canceled_task_releases_the_thread(start_question, run_turn):
    handle = await start_question("text")
    for _ in range(21):  # more than the tasks that `state.messages` returns
        with pytest.raises(TaskFailed, match="still open"):
            await run_turn("questions", "count")
    await handle.cancel()
    assert await run_turn("questions", "count") == "2"


async def test_a_failed_tool_call_gets_an_error_result(run_turn):
    for expected in "raise:error", "raise:error raise:error":
        with pytest.raises(TaskFailed):
            await run_turn("reports", "fetch raise")
        assert await run_turn("reports", "hello") == expected


async def test_a_canceled_tool_call_gets_an_error_result_and_its_sibling_keeps_its_own(start_turn, run_turn):
    graph, tool_node = GRAPHS["reports"], "tools"
    handle = await start_turn("reports", "fetch ok block")
    assert await asyncio.to_thread(tool_started.wait, 60)
    thread = {"configurable": {"thread_id": list(graph.checkpointer.storage)[-1]}}
    while not any(task.name == tool_node and task.result for task in graph.get_state(thread).tasks):
        await asyncio.sleep(0.01)
    await handle.cancel()
    assert await run_turn("reports", "hello") == "ok:success block:error"


async def test_a_tool_call_without_a_result_is_repaired_in_the_middle_of_a_stored_thread(run_turn):
    graph = GRAPHS["reports"]
    await run_turn("reports", "hello")
    thread = {"configurable": {"thread_id": list(graph.checkpointer.storage)[-1]}}
    call = AIMessage("", tool_calls=[{"id": "old", "name": "fetch_report", "args": {}}])
    graph.update_state(thread, {"messages": [call, HumanMessage("hello")]}, as_node="tools")
    assert await run_turn("reports", "hello") == "old:error"


@pytest.mark.parametrize("agent", ["flat", "nested", "stateless"])
async def test_the_output_of_an_earlier_turn_is_never_the_result(run_turn, agent):
    results = [await run_turn(agent, text) for text in ("flag", "flag", "data", "data", "text", "text", "copy")]
    assert results == [True, True, {"total": 1}, {"total": 1}, "text", "text", "copy"]
    for text in "remove", "nothing":
        with pytest.raises(TaskFailed, match="without an answer"):
            await run_turn(agent, text)


async def test_equal_messages_without_ids_are_separate_results(run_turn):
    assert [await run_turn("appended", "hello") for _ in range(2)] == ["ok", "ok"]


@pytest.mark.parametrize("text", ["call", "empty"])
async def test_a_pydantic_ai_turn_without_output_fails_and_the_conversation_continues(run_turn, text):
    assert await run_turn("pydantic", "hello") == "hello back"
    with pytest.raises(TaskFailed):
        await run_turn("pydantic", text)
    assert await run_turn("pydantic", "hello") == "hello back"
