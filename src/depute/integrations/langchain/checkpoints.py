"""A checkpointed graph's thread: exclusive access, repair after an unfinished turn, and sync-only checkpointers."""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

from depute.engine.runtime import Runtime
from depute.errors import SkillError
from depute.protocol.base import compute_digest

_OWNER_FIELD = "depute.langgraph.thread_owner"
"""The stored field of `runtime.state` that holds the id of the task that is using the thread."""

_MISSING_RESULT = "This tool call failed or was canceled before it returned. Its effect may or may not have happened."


@asynccontextmanager
async def lock_thread(runtime: Runtime) -> AsyncIterator[None]:
    """Give this task exclusive use of its conversation's thread, across replicas and restarts.

    LangGraph discards a thread's pending interrupts when another run starts on it.

    Args:
        runtime: The runtime of the task that runs the graph.

    Raises:
        SkillError: Another task that has not ended holds the lock.
    """
    task_id = runtime.task_id
    # A task that is canceled or killed cannot release the lock, so the lock of an ended task is free.
    free_values = {None, *(message.task_id for message in await runtime.state.messages())}
    owner_id = await runtime.state.change(_OWNER_FIELD, lambda owner: task_id if owner in free_values else owner)
    if owner_id != task_id:
        raise SkillError(
            f"Task {owner_id} is still open in this conversation, and a graph with a checkpointer runs one task at a "
            "time. This message was not processed. Answer, await or cancel that task, or use another conversation."
        )

    async def release_lock() -> None:
        await runtime.state.change(_OWNER_FIELD, lambda owner: None if owner == task_id else owner)

    try:
        yield
    except Exception:
        await release_lock()
        raise
    await release_lock()


async def resolve_thread_id(graph: Pregel[Any, Any, Any, Any], agent_name: str, runtime: Runtime) -> str:
    """Return the id of the conversation's thread. It includes `agent_name`, since agents may share a checkpointer.

    Args:
        graph: The agent's graph.
        agent_name: The agent's name.
        runtime: The runtime of the task that runs the graph.
    """
    saver, legacy_id = graph.checkpointer, runtime.state.id  # the id of a thread that 0.1.0 created
    if isinstance(saver, BaseCheckpointSaver) and await saver.aget_tuple({"configurable": {"thread_id": legacy_id}}):
        return legacy_id
    return compute_digest([agent_name, legacy_id])


async def build_messages_update(
    graph: Pregel[Any, Any, Any, Any], config: RunnableConfig, request: HumanMessage
) -> list[HumanMessage] | Overwrite:
    """Return the `messages` input that appends `request` to the thread, with a result for each earlier tool call.

    Model providers reject a history in which a tool call has no result.

    Args:
        graph: A graph with a checkpointer.
        config: The config that identifies the thread.
        request: This turn's message.
    """
    if not isinstance(graph.channels["messages"], BinaryOperatorAggregate | DeltaChannel):
        return [request]  # Without a reducer, the input replaces the history.
    snapshot = await graph.aget_state(config)
    history = snapshot.values.get("messages") or []
    repaired = _add_missing_tool_results([*history, request])
    # The snapshot includes the finished tool calls of an unfinished step, whose writes a new run would discard.
    return Overwrite(repaired) if snapshot.tasks or len(repaired) > len(history) + 1 else [request]


def _add_missing_tool_results(messages: list[Any]) -> list[Any]:
    repaired: list[Any] = []
    pending_calls: dict[str, str | None] = {}  # tool name by call id
    for original, message in zip(messages, convert_to_messages(messages), strict=True):
        if isinstance(message, ToolMessage):
            pending_calls.pop(message.tool_call_id, None)
        else:
            repaired += [
                ToolMessage(_MISSING_RESULT, id=str(uuid4()), tool_call_id=call_id, name=name, status="error")
                for call_id, name in pending_calls.items()
            ]
            calls: list[Any] = (
                [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []
            )
            pending_calls = {call["id"]: call["name"] for call in calls if call["id"]}
        repaired.append(original)
    return repaired


def ensure_async_checkpointer(graph: Pregel[Any, Any, Any, Any]) -> Pregel[Any, Any, Any, Any]:
    """Return `graph`, or a copy that calls its checkpointer in worker threads if that has only sync methods.

    Args:
        graph: A compiled graph, which is not modified.
    """
    saver = graph.checkpointer
    # `SqliteSaver` overrides the other async methods only to raise NotImplementedError, so they prove nothing.
    if not isinstance(saver, BaseCheckpointSaver) or type(saver).aput_writes is not BaseCheckpointSaver.aput_writes:
        return graph
    # A subclass and not a wrapper, because LangGraph configures a saver by replacing `serde` on a shallow copy.
    threaded_saver = copy.copy(saver)
    threaded_saver.__class__ = type(type(saver).__name__, (_ThreadedSaver, type(saver)), {})
    return graph.copy({"checkpointer": threaded_saver})


class _ThreadedSaver(BaseCheckpointSaver[Any]):
    """Implements the async methods that a graph run calls by running their sync counterparts in worker threads."""

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, *args: Any, **kwargs: Any) -> AsyncIterator[CheckpointTuple]:
        for checkpoint in await asyncio.to_thread(lambda: list(self.list(*args, **kwargs))):
            yield checkpoint

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return await asyncio.to_thread(self.put, *args, **kwargs)

    async def aput_writes(self, *args: Any, **kwargs: Any) -> None:
        await asyncio.to_thread(self.put_writes, *args, **kwargs)

    async def aget_transcript(self, **kwargs: Any) -> Any:
        return await asyncio.to_thread(self.get_transcript, **kwargs)
