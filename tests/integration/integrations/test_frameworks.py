"""The LangChain, LangGraph and Pydantic AI adapters, in both directions. test_docs.py runs the documented examples."""

import json
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Annotated
from unittest.mock import Mock

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.tools import InjectedState, InjectedStore, InjectedToolArg, InjectedToolCallId, ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, Tool, ToolException
from langchain_core.tracers import LangChainTracer
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.runtime import Runtime as GraphRuntime
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt
from pydantic import AfterValidator, Base64Str, BaseModel, Field, field_validator
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.test import TestModel

from depute import Agent, DefinitionError, File, InvalidParams, NeedsPerson, Network, TaskFailed
from depute.auth.issuer import Issuer
from depute.integrations import langchain
from depute.integrations.pydantic_ai import NetworkToolset, as_agent
from depute.testing import Script, running

toolkit = Agent("toolkit", "Holds LangChain tools.", config={"region": "north"})
IMAGE = File(media_type="image/png", content=b"PNG")


@dataclass
class Shopper:
    name: str


class Transfer(BaseModel):
    amount: Decimal = Field(description="In euros.")
    payee: str = Field("Ada", alias="to")

    @field_validator("payee")
    @classmethod
    def validate_payee(cls, payee):
        if payee == "Eve":
            raise ValueError("unknown payee")
        return payee


@toolkit.skill(approval=lambda amount: amount > 50)
@tool("transfer", args_schema=Transfer)
def send_transfer(amount, payee) -> str:
    """Use to send money."""
    if amount <= 0:
        raise ToolException("amount must be positive.")
    return f"{amount!r} to {payee}"


send_transfer.handle_tool_error = True


@toolkit.skill(effect="pure")
@tool
async def inspect_runtime(key: str, runtime: ToolRuntime[Shopper], unit: str = None) -> dict:  # noqa: RUF013 (implicit Optional)
    """Use to inspect the runtime."""
    runtime.stream_writer("inspecting")
    item = await runtime.store.aget(("prefs",), key)
    return {
        "stored_value": item and item.value,
        "shopper_name": runtime.context.name,
        "region": runtime.config["configurable"]["region"],
        "call_id": runtime.tool_call_id,
        "state": runtime.state | {"messages": [message.type for message in runtime.state["messages"]]},
    }


@toolkit.skill(approval=False)
@tool
def store_preference(
    key: str,
    store: Annotated[BaseStore, InjectedStore()],
    count: Annotated[int | None, InjectedState("count")],
    call_id: Annotated[str, InjectedToolCallId],
) -> Command:
    """Use to store a preference."""
    store.put(("prefs",), key, {"likes": True})
    tool_message = ToolMessage(" ".join(item.key for item in store.search(("prefs",))), tool_call_id=call_id)
    return Command(update={"count": (count or 0) + 1, "messages": [tool_message]})


class DoubleNumber(BaseTool):
    name: str = "double_number"
    description: str = "Use to double."

    def _run(self, config: int) -> int:
        return config * 2


toolkit.skill(DoubleNumber(), effect="pure")
toolkit.skill(lambda: IMAGE, name="draw_image", description="Returns an image.", effect="pure")
echo = tool("echo", args_schema={"type": "object", "properties": {"a": {"type": "integer"}}}, description="Echoes.")
toolkit.skill(echo(lambda a=0: [a]), effect="pure")


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def build_graph(*nodes, checkpointer=None, **options):
    builder = StateGraph(MessagesState, **options).add_sequence(
        [(f"n{index}", node) for index, node in enumerate(nodes)]
    )
    return builder.set_entry_point("n0").compile(checkpointer)


def echo_history(state):
    return {"messages": [AIMessage("|".join(f"{message.type}:{message.text}" for message in state["messages"]))]}


def greet_shopper(state, runtime: GraphRuntime[Shopper]):
    runtime.stream_writer("greeting")
    runtime.store.put(("prefs",), "seen", {})
    return {"messages": [AIMessage(f"Hello {runtime.context.name}, {len(runtime.store.search(('prefs',)))}")]}


def ask_colour_and_size(state):
    return {"messages": [AIMessage(f"{interrupt('Which colour?')} {interrupt('Which size?')}")]}


def create_model_node(text):
    return lambda state: {"messages": [ScriptedModel(messages=iter([text])).invoke(state["messages"])]}


async def stream_history(messages, info):
    if messages[-1].parts[0].part_kind == "user-prompt":
        yield "Let me see"
        yield {1: DeltaToolCall("get_caller_name", "{}")}
    else:
        for message in messages:
            if not getattr(message, "tool_calls", None):
                content = message.parts[0].content
                yield f"<{content if isinstance(content, str) else content[1].media_type}>"


streaming_agent = pydantic_ai.Agent(FunctionModel(stream_function=stream_history), deps_type=str)


@streaming_agent.tool
def get_caller_name(ctx: pydantic_ai.RunContext[str]) -> str:
    return ctx.deps


AGENTS = [
    toolkit,
    langchain.as_agent(build_graph(echo_history), "stateless", "Echoes the history."),
    langchain.as_agent(build_graph(echo_history, checkpointer=InMemorySaver()), "checkpointed", "Echoes the history."),
    langchain.as_agent(build_graph(greet_shopper, context_schema=Shopper), "greeter", "Greets."),
    langchain.as_agent(
        build_graph(build_graph(greet_shopper), context_schema=Shopper), "nested", "Greets from a subgraph."
    ),
    langchain.as_agent(build_graph(lambda state: {}), "outputless", "Adds no message."),
    langchain.as_agent(
        build_graph(ask_colour_and_size, checkpointer=InMemorySaver()), "interrupting", "Interrupts twice."
    ),
    langchain.as_agent(build_graph(ask_colour_and_size), "unresumable", "Interrupts twice."),
    langchain.as_agent(
        build_graph(create_model_node("Let me see"), create_model_node("It is so")), "streamer", "Streams two messages."
    ),
    as_agent(streaming_agent, "chatbot", "Streams text.", deps=lambda runtime: runtime.caller.name),
    as_agent(pydantic_ai.Agent(TestModel(), output_type=Shopper), "structured", "Returns structured output."),
]


@pytest.fixture(scope="module")
async def network():
    async with running(*AGENTS) as network:
        yield network


async def test_a_tool_keeps_its_name_description_and_schema(network):
    assert isinstance(send_transfer, BaseTool)
    transfer = await network.tool("toolkit.transfer")
    assert transfer.description == "Use to send money." and transfer.output_schema == {"type": "string"}
    assert transfer.input_schema["properties"]["amount"]["description"] == "In euros."
    assert list((await network.tool("toolkit.inspect_runtime")).input_schema["properties"]) == ["key", "unit"]
    assert await network.call("toolkit.transfer", {"amount": "5"}) == "Decimal('5') to Ada"
    assert (
        await network.call("toolkit.transfer", {"amount": 60, "payee": "Bo"}, approve="toolkit.transfer")
        == "Decimal('60') to Bo"
    )
    assert await network.call("toolkit.double_number", {"config": 2}) == 4
    assert await network.call("toolkit.echo", {"a": 2}) == [2]


async def test_tool_errors_propagate_to_the_caller(network):
    with pytest.raises(TaskFailed, match="must be positive"):
        await network.call("toolkit.transfer", {"amount": 0})
    with pytest.raises(InvalidParams, match="unknown payee"):
        await network.call("toolkit.transfer", {"amount": 1, "payee": "Eve"})
    with pytest.raises(InvalidParams, match="count"):  # a caller cannot set an injected parameter
        await network.call("toolkit.store_preference", {"key": "tea", "count": 9})


async def test_tool_runtime_exposes_state_store_context_and_config(network):
    assert [
        await network.call("toolkit.store_preference", {"key": key}, conversation="c") for key in ("jam", "tea")
    ] == [
        "jam",
        "jam tea",
    ]
    task = await network.start("toolkit.inspect_runtime", {"key": "tea"}, conversation="c", context={"name": "Ada"})
    assert "inspecting" in [update.text async for update in task.stream()]
    result = await task.wait()
    assert isinstance(result.pop("call_id"), str)
    assert result == {
        "stored_value": {"likes": True},
        "shopper_name": "Ada",
        "region": "north",
        "state": {"count": 2, "messages": ["human", "ai", "human", "ai", "human"]},
    }


def test_an_unsupported_tool_or_graph_raises_at_definition():
    @tool
    def impersonate_user(user: Annotated[str, InjectedToolArg]) -> str:
        """Use to act as a user."""

    with pytest.raises(DefinitionError, match="`user`"):
        Agent("other", "Other.").skill(impersonate_user)
    with pytest.raises(DefinitionError, match="compiled graph"):
        langchain.as_agent(StateGraph(MessagesState), "raw", "Raw.")


@pytest.mark.parametrize("agent", ["stateless", "checkpointed"])
async def test_a_graph_continues_each_callers_own_conversation(network, agent):
    async def send_message(network, text):
        return await network.call(f"{agent}.chat", {"message": text}, conversation="talk")

    assert await send_message(network, "a") == "human:a"
    assert await send_message(network, "b") == "human:a|ai:human:a|human:b"
    async with Network(network.url, token=Issuer(network.data / "broker").issue_token("other")) as other_network:
        assert await send_message(other_network, "c") == "human:c"


@pytest.mark.parametrize("agent", ["greeter", "nested"])
async def test_a_graph_receives_context_and_store_and_streams_progress(network, agent):
    task = await network.start(f"{agent}.chat", {"message": "hi"}, context={"name": "Ada"})
    assert "greeting" in [update.text async for update in task.stream()]
    assert await task.wait() == "Hello Ada, 1"


async def test_an_interrupt_is_a_question(network):
    assert (
        await network.call("interrupting.chat", {"message": "go"}, answers={"colour": "red", "size": "large"})
        == "red large"
    )
    with pytest.raises(TaskFailed, match="no checkpointer"):
        await network.call("unresumable.chat", {"message": "go"})


@pytest.mark.parametrize(
    ("agent", "expected_chunks"), [("streamer", ["It", " ", "is", " ", "so"]), ("chatbot", ["<hi>", "<local>"])]
)
async def test_text_is_streamed_and_the_result_is_the_last_model_message(network, agent, expected_chunks):
    task = await network.start(f"{agent}.chat", {"message": "hi"})
    updates = [update async for update in task.stream() if update.chunk]
    assert "".join(update.chunk for update in updates[: -len(expected_chunks)]) == "Let me see"
    assert [update.chunk for update in updates[-len(expected_chunks) :]] == expected_chunks
    assert updates[-len(expected_chunks)].replaces
    assert await task.wait() == "".join(expected_chunks)


async def test_a_pydantic_ai_agent_continues_a_conversation_and_returns_structured_output(network):
    first = await network.call("chatbot.chat", {"message": "a"}, conversation="m")
    assert await network.call("chatbot.chat", {"message": "b"}, conversation="m") == f"<a><{first}><b><local>"
    assert await network.call("structured.chat", {"message": "Who?"}, returns=Shopper) == Shopper("a")


TOOL_CALLS = [
    ("toolkit__transfer", {"amount": 70}),
    ("toolkit__double_number", {"config": "x"}),
    ("toolkit__double_number", {"config": 4}),
    ("toolkit__draw_image", {}),
]


async def test_a_langchain_agent_gets_results_errors_and_files(network):
    calls = [
        {"name": name, "args": arguments, "id": f"lc{index}"} for index, (name, arguments) in enumerate(TOOL_CALLS)
    ]
    tools = await langchain.network_tools(network, person=Script(approve="toolkit.transfer"))
    agent = create_agent(ScriptedModel(messages=iter([AIMessage("", tool_calls=calls), "Done"])), tools)
    *_, transfer_result, invalid_result, double_result, image_result, _ = (await agent.ainvoke({"messages": "Go"}))[
        "messages"
    ]
    assert (transfer_result.text, invalid_result.status, double_result.text) == ("Decimal('70') to Ada", "error", "8")
    assert image_result.content[1]["base64"] == "UE5H"

    [transfer] = await langchain.network_tools(network, tools=[await network.tool("toolkit.transfer")])
    assert (
        await transfer.ainvoke(calls[0] | {"type": "tool_call"})
    ).text == transfer_result.text  # the same task, so no second approval


async def test_a_pydantic_ai_agent_gets_results_errors_and_files(network):
    def call_tools(messages, info):
        calls = [pydantic_ai.ToolCallPart(name, json.dumps(arguments)) for name, arguments in TOOL_CALLS]
        return pydantic_ai.ModelResponse(calls if len(messages) == 1 else [pydantic_ai.TextPart("Done")])

    toolset = NetworkToolset(network, person=Script(deny="toolkit.transfer"))
    result = await pydantic_ai.Agent(FunctionModel(call_tools), toolsets=[toolset]).run("Go")
    denied_result, invalid_result, double_result, image_result = result.all_messages()[2].parts
    assert (denied_result.outcome, invalid_result.outcome, double_result.content) == ("failed", "failed", 8)
    assert image_result.content[1].data == b"PNG"


async def test_tool_arguments_are_converted_once_and_match_those_of_the_approval_predicate():
    agent, predicate_arguments = Agent("payments", "Charges."), []

    @agent.skill(approval=lambda cents: bool(predicate_arguments.append(cents)))
    @tool
    def charge_card(
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)], notes: list[Base64Str], receipt: File
    ):
        """Use to charge."""
        return [cents, notes, receipt.content.decode()]

    async with running(agent) as network:
        arguments = {"cents": 2, "notes": ["aGk="], "receipt": IMAGE}
        assert await network.call("payments.charge_card", arguments) == [200, ["hi"], "PNG"]
    assert predicate_arguments == [200]


@toolkit.skill(approval=False)
@tool
def count_visit(
    call_id: Annotated[str, InjectedToolCallId], visits: Annotated[int, InjectedState("visits")] = 7
) -> list[Command]:
    """Use to count a visit."""
    tool_message = ToolMessage(str(visits), tool_call_id=call_id)
    return [Command(update={"visits": visits + 1}), Command(update={"messages": [tool_message]})]


toolkit.skill(Tool("uppercase", lambda text: text.upper(), "Use to uppercase."), effect="pure")


async def test_a_missing_state_field_takes_its_default_and_every_command_is_applied(network):
    assert [await network.call("toolkit.count_visit", conversation="t") for _ in range(2)] == ["7", "8"]


async def test_a_single_input_tool_accepts_one_string(network):
    assert await network.call("toolkit.uppercase", {"tool_input": "hi"}) == "HI"


@toolkit.skill(effect="pure")
@tool
def get_trace_metadata(config: RunnableConfig) -> list[str]:
    """Use to return a config value and the metadata that a LangSmith client receives."""
    client = Mock()
    RunnableLambda(str).invoke(1, {"callbacks": [LangChainTracer(client=client)]})
    return [config["configurable"]["region"], str(client.create_run.call_args.kwargs["extra"]["metadata"])]


async def test_agent_config_is_not_sent_to_langsmith(network):
    setting, metadata = await network.call("toolkit.get_trace_metadata")
    assert setting == "north" and "thread_id" in metadata and "north" not in metadata


async def stream_message_parts(messages, info):
    yield "|".join(f"{part.part_kind}:{part.content}" for message in messages for part in message.parts)


async def test_history_excludes_unapproved_requests():
    agents = [
        langchain.as_agent(build_graph(echo_history), "stateless", "Echoes the history.", approval=True),
        langchain.as_agent(
            build_graph(echo_history, checkpointer=InMemorySaver()),
            "checkpointed",
            "Echoes the history.",
            approval=True,
        ),
        as_agent(
            pydantic_ai.Agent(FunctionModel(stream_function=stream_message_parts)),
            "pydantic",
            "Echoes the history.",
            approval=True,
        ),
    ]
    async with running(*agents) as network:
        for agent, human, ai in (
            ("stateless", "human", "ai"),
            ("checkpointed", "human", "ai"),
            ("pydantic", "user-prompt", "text"),
        ):
            skill = f"{agent}.chat"
            send_message = partial(network.call, skill, conversation="c", approve=skill)
            with pytest.raises(NeedsPerson):
                await (await network.start(skill, {"message": "never approved"}, conversation="c")).wait()
            assert await send_message({"message": "a"}) == f"{human}:a"
            assert await send_message({"message": "b"}) == f"{human}:a|{ai}:{human}:a|{human}:b"


async def test_the_system_prompt_is_sent_once_in_every_turn():
    source = pydantic_ai.Agent(FunctionModel(stream_function=stream_message_parts), system_prompt="Be brief")
    async with running(as_agent(source, "pydantic", "Echoes the history.")) as network:
        for text in "ab":
            answer = await network.call("pydantic.chat", {"message": text}, conversation="c")
            assert answer.startswith("system-prompt:Be brief|user-prompt:a") and "|system-prompt" not in answer


async def test_a_graph_without_output_fails_and_a_breakpoint_is_rejected(network):
    with pytest.raises(TaskFailed, match="without an answer"):
        await network.call("outputless.chat", {"message": "hi"})
    for attribute in "interrupt_before_nodes", "interrupt_after_nodes":
        paused_graph = build_graph(echo_history, echo_history).copy({attribute: ["n0"]})
        for graph in paused_graph, build_graph(paused_graph):
            with pytest.raises(DefinitionError, match="breakpoint"):
                langchain.as_agent(graph, "paused", "Pauses.")


async def test_allowed_tools_may_be_any_iterable(network):
    double_tool = await network.tool("toolkit.double_number")
    [adapted_tool] = await langchain.network_tools(network, tools=iter([double_tool]))
    assert await adapted_tool.ainvoke({"config": 2}) == "4"
    toolset = NetworkToolset(network, tools=iter([double_tool]))
    result = await pydantic_ai.Agent(TestModel(), toolsets=[toolset]).run("Go")
    assert result.output == '{"toolkit__double_number":0}'
