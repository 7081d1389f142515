"""Adapts a LangGraph graph, such as an agent from `create_agent`, to a Depute agent."""

from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any, Unpack
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt

from depute.agent import Agent
from depute.engine.runtime import Runtime
from depute.errors import DefinitionError, SkillError
from depute.integrations.conversation import ResponseStream
from depute.integrations.langchain.checkpoints import (
    build_messages_update,
    ensure_async_checkpointer,
    lock_thread,
    resolve_thread_id,
)
from depute.integrations.langchain.interrupts import request_answer
from depute.integrations.langchain.messages import load_messages
from depute.integrations.langchain.result import TurnResult
from depute.integrations.langchain.store import MemoryStore
from depute.protocol.models import Chunk, Message
from depute.skills.skill import SkillOptions


def as_agent(
    graph: Pregel[Any, Any, Any, Any], name: str, description: str, /, **options: Unpack[SkillOptions]
) -> Agent:
    """Return an agent whose one skill, `chat`, runs `graph` on each message.

    Args:
        graph: A compiled graph with `messages` in its state.
        name: The agent's name.
        description: The description in the agent's card.
        **options: The options of `Agent.skill`, applied to `chat`.

    Raises:
        DefinitionError: `graph` is not compiled, has no `messages`, or has a static breakpoint.
    """
    _validate_graph(graph, name)
    graph = ensure_async_checkpointer(graph)

    async def chat(message: Message, runtime: Runtime) -> AsyncIterator[Chunk]:
        async with lock_thread(runtime) if graph.checkpointer else nullcontext():
            async for chunk in _run_turn(graph, name, runtime):
                yield chunk

    if context_type := graph.context_schema:
        chat.__annotations__["runtime"] = Runtime[context_type]  # type: ignore[valid-type]
    agent = Agent(name, description)
    agent.on_message(chat, **options)
    return agent


def _validate_graph(graph: Pregel[Any, Any, Any, Any], name: str) -> None:
    if not isinstance(graph, Pregel) or "messages" not in graph.channels:
        raise DefinitionError(
            f"Agent {name} requires a compiled graph with `messages` in its state. Invoke any other graph in a skill."
        )
    for subgraph in (graph, *dict(graph.get_subgraphs(recurse=True)).values()):
        # At a static breakpoint the stream ends as it does on completion, with no interrupt to answer.
        if isinstance(subgraph, Pregel) and (subgraph.interrupt_before_nodes or subgraph.interrupt_after_nodes):
            raise DefinitionError(
                f"The graph of agent {name} has a breakpoint (interrupt_before or interrupt_after), which no caller "
                "can resume. Call `interrupt` in the node instead."
            )


async def _run_turn(graph: Pregel[Any, Any, Any, Any], name: str, runtime: Runtime) -> AsyncIterator[Chunk]:
    """Run `graph` on the task's request, resuming it after each interrupt, and stream the response."""
    # Reading the history also adds its taint labels to this task, which a checkpointed history needs too.
    *history, last_message = await load_messages(runtime)
    request = HumanMessage(last_message.content, id=str(uuid4()))
    config = RunnableConfig(configurable={"thread_id": await resolve_thread_id(graph, name, runtime)})
    graph_input: Any = {
        "messages": await build_messages_update(graph, config, request) if graph.checkpointer else [*history, request]
    }
    if not graph.store:
        graph = graph.copy({"store": MemoryStore(runtime)})
    response, result = ResponseStream(), TurnResult(request)
    while graph_input:
        interrupts: dict[str, Interrupt] = {}
        async for event in graph.astream(
            graph_input,
            config,
            context=runtime.context if graph.context_schema else None,
            stream_mode=["messages", "custom", "values", "updates"],
            subgraphs=True,
            version="v2",
        ):
            if event["type"] == "values":
                result.record_state(event["ns"], event["data"])
                if not event["ns"]:  # The root graph repeats the interrupts of its subgraphs.
                    interrupts |= {interrupt.id: interrupt for interrupt in event["interrupts"]}
            elif event["type"] == "updates":
                result.record_updates(event["ns"], event["data"])
            elif event["type"] == "custom":
                runtime.write(event["data"])
            elif event["type"] == "messages" and isinstance(delta := event["data"][0], AIMessage) and delta.text:
                yield response.add_text(str(delta.text), delta.id)
        if interrupts and not graph.checkpointer:
            raise SkillError(
                f"The graph of agent {name} called `interrupt`, but has no checkpointer to resume from. "
                "Pass `checkpointer` to `compile`."
            )
        answers = {interrupt.id: await request_answer(runtime, interrupt) for interrupt in interrupts.values()}
        graph_input = Command(resume=answers) if answers else None
    yield response.create_final_chunk(result.get_value())
