"""Adapts the network's skills to LangChain tools."""

from collections.abc import Awaitable
from dataclasses import replace
from typing import Any, overload

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, ToolException
from pydantic import PrivateAttr

from depute.client.network import Network
from depute.client.sync import BlockingNetwork
from depute.errors import DeputeError
from depute.integrations.langchain.messages import build_content
from depute.planning.results import escape_references, extract_attachments
from depute.planning.text import to_text
from depute.planning.tool_calls import Observation, ToolCall
from depute.protocol.base import Json
from depute.protocol.tools import Tool
from depute.skills.export import get_model_schema, tool_names


@overload
def network_tools(network: Network, **options: Any) -> Awaitable[list[BaseTool]]: ...


@overload
def network_tools(network: BlockingNetwork, **options: Any) -> list[BaseTool]: ...


def network_tools(network: Network | BlockingNetwork, **options: Any) -> Any:
    """Return a LangChain tool for each skill. With a `Network`, await the result; the tools are then async only.

    Args:
        network: A `Network` or a `SyncNetwork`.
        **options: The options of `Network.execute`. `tools` restricts the result to those skills.

    Raises:
        DeputeError: The network's skills cannot be listed.
    """
    allowed_tools = options["tools"] = None if options.get("tools") is None else list(options["tools"])

    def adapt_tools(tools: list[Tool]) -> list[BaseTool]:
        tool_class: type[_SyncTool] = _AsyncTool if isinstance(network, Network) else _SyncTool
        return [tool_class(network, options, name, tool) for name, tool in tool_names(tools).items()]

    async def fetch_tools(network: Network) -> list[BaseTool]:
        return adapt_tools(await network.tools() if allowed_tools is None else allowed_tools)

    if isinstance(network, Network):
        return fetch_tools(network)
    return adapt_tools(network.tools() if allowed_tools is None else allowed_tools)


class _SyncTool(BaseTool):
    _network: Any = PrivateAttr()
    _options: Json = PrivateAttr()

    def __init__(self, network: Network | BlockingNetwork, options: Json, name: str, tool: Tool) -> None:
        description = tool.description.strip() or tool.name
        super().__init__(name=name, description=description, args_schema=get_model_schema(tool), handle_tool_error=True)
        self._network, self._options = network, options

    def _to_args_and_kwargs(self, tool_input: str | Json, tool_call_id: str | None) -> tuple[Any, Json]:
        """Wrap the input in a `ToolCall`. With a JSON Schema, no other hook receives `tool_call_id`.

        The arguments are passed as one value, so none collides with a LangChain parameter such as `config`.
        """
        return (ToolCall(self.name, tool_input, tool_call_id),), {}

    def _run(self, call: ToolCall) -> Any:
        return _convert_observation(self._network.observe(_add_turn(call), **self._options))


class _AsyncTool(_SyncTool):
    def _run(self, call: ToolCall) -> Any:
        raise DeputeError(
            f"Tool {self.name} is async only. Call `ainvoke`, or pass a `SyncNetwork` to `network_tools`."
        )

    async def _arun(self, call: ToolCall) -> Any:
        return _convert_observation(await self._network.observe(_add_turn(call), **self._options))


def _add_turn(call: ToolCall) -> ToolCall:
    """A node's checkpoint namespace holds its LangGraph task id, which a retry or a resumption keeps."""
    return replace(call, turn=ensure_config().get("metadata", {}).get("langgraph_checkpoint_ns"))


def _convert_observation(observation: Observation) -> Any:
    if observation.is_error:
        raise ToolException(observation.value)
    data, files = extract_attachments(observation.value)
    return build_content(to_text(escape_references(data)), files)
