"""Pydantic AI adapters: skills as a toolset, and an agent as a Depute agent. Requires `depute[pydantic-ai]`."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Unpack

from pydantic_ai import AgentRunResultEvent, DeferredToolRequests, RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from depute.agent import Agent
from depute.client.network import Network
from depute.engine.runtime import Runtime
from depute.errors import SkillError
from depute.integrations.conversation import ChatMessage, ResponseStream, load_conversation
from depute.planning.model_loop import build_tool_definition
from depute.planning.results import to_binary_content, to_model_content
from depute.planning.tool_calls import ToolCall
from depute.protocol.base import Json
from depute.protocol.models import Chunk, Message
from depute.protocol.tools import Tool
from depute.skills.export import tool_names
from depute.skills.skill import SkillOptions

_PASSTHROUGH_VALIDATOR = SchemaValidator(core_schema.any_schema())
"""Accepts any arguments, because the called agent validates them."""


class NetworkToolset(AbstractToolset[Any]):
    """A toolset with one tool for each of the network's skills.

    Args:
        network: The client through which skills are listed and called.
        tools: The skills to offer. By default, all skills, listed again at each model step.
        **options: The options of `Network.execute`.
    """

    def __init__(self, network: Network, *, tools: Iterable[Tool] | None = None, **options: Any) -> None:
        self._network = network
        self._allowed_tools = None if tools is None else list(tools)
        self._options = options | {"tools": self._allowed_tools}

    @property
    def id(self) -> str | None:
        """Always None: only Pydantic AI's durable execution requires a toolset id."""
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """Return the tools by name.

        Args:
            ctx: The context of the run; unused.

        Raises:
            DeputeError: The network's skills cannot be listed.
        """
        tools = await self._network.tools() if self._allowed_tools is None else self._allowed_tools
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=build_tool_definition(name, tool),
                max_retries=1,
                args_validator=_PASSTHROUGH_VALIDATOR,
            )
            for name, tool in tool_names(tools).items()
        }

    async def call_tool(self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        """Call a skill, and return its result as content for the model.

        Args:
            name: The tool's name, as returned by `get_tools`.
            tool_args: The arguments that the model generated.
            ctx: The context of the run, whose `tool_call_id` deduplicates the call.
            tool: The tool's definition; unused.

        Raises:
            ToolFailed: The call was invalid, was denied or failed.
        """
        response = next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)
        turn = f"{response.timestamp.timestamp()} {response.provider_response_id}" if response else None
        observation = await self._network.observe(ToolCall(name, tool_args, ctx.tool_call_id, turn), **self._options)
        if observation.is_error:  # `ModelRetry` would prompt the model to repeat a denied call.
            raise ToolFailed(observation.value)
        return to_model_content(observation.value)


def as_agent(
    source: AbstractAgent[Any, Any],
    name: str,
    description: str,
    /,
    *,
    deps: Callable[[Runtime], Any] = lambda _: None,
    **options: Unpack[SkillOptions],
) -> Agent:
    """Return an agent whose one skill, `chat`, runs `source` on each message.

    Args:
        source: A Pydantic AI agent.
        name: The agent's name.
        description: The description in the agent's card.
        deps: Creates the dependencies of each run from the task's runtime.
        **options: The options of `Agent.skill`, applied to `chat`.

    Raises:
        DefinitionError: `name` or an option is invalid.
    """

    async def chat(message: Message, runtime: Runtime) -> AsyncIterator[Chunk]:
        *earlier_messages, request = await load_conversation(runtime)
        history = list(map(_build_model_message, earlier_messages))
        response, part_index = ResponseStream(), 0
        # Pydantic AI adds no system prompt when `message_history` is not empty.
        capabilities: list[ReinjectSystemPrompt[Any]] = [ReinjectSystemPrompt()] if history else []
        async with source.run_stream_events(
            _build_prompt(request), message_history=history, deps=deps(runtime), capabilities=capabilities
        ) as events:
            async for event in events:
                match event:
                    case PartStartEvent(part=TextPart(content=text)):
                        yield response.add_text(text, part_index := part_index + 1)
                    case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                        yield response.add_text(text, part_index)
                    case AgentRunResultEvent(result=result):
                        if isinstance(result.output, DeferredToolRequests):
                            raise SkillError(f"Agent {name} returned a deferred tool call, which Depute cannot resume.")
                        yield response.create_final_chunk(result.output)

    agent = Agent(name, description)
    agent.on_message(chat, **options)
    return agent


def _build_prompt(message: ChatMessage) -> str | list[UserContent]:
    return [message.text, *map(to_binary_content, message.files)] if message.files else message.text


def _build_model_message(message: ChatMessage) -> ModelMessage:
    if message.is_from_caller:
        return ModelRequest([UserPromptPart(_build_prompt(message))])
    return ModelResponse([TextPart(message.text)])
