"""An external agent that is an MCP server. Its tools are the proxy's skills."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from depute.broker_api import CredentialsTransport, McpProxyExecutor, ProxySkill, Skill, SkillOptions
from depute.errors import DeputeError, Unreachable
from depute.integrations.mcp import load_mcp
from depute.protocol.base import Json
from depute.protocol.card_reader import MAX_CARD_BYTES, MAX_CARD_NESTING, MAX_CARD_VALUES
from depute.protocol.json_limits import check_json_limits
from depute.protocol.models import Part
from depute.protocol.tools import Tool
from depute_broker.external.agent import ExternalAgent
from depute_broker.external.proxy_card import ProxyDefinition, define_proxy

if TYPE_CHECKING:
    from depute.integrations.mcp.connection import McpConnection

logger = logging.getLogger("depute_broker.external")

_STARTUP_TIMEOUT_SECONDS = 50.0
"""A command may have to download packages first. The client that registers it times out after 60 s."""


class McpConnector:
    """Connects to an MCP server. All calls share one stdio process, restarted if it exits; HTTP connects per call."""

    def __init__(self, credentials: CredentialsTransport) -> None:
        self._credentials = credentials
        self._process: McpConnection | None = None
        self._process_command = credentials.options.command
        self._process_lock = asyncio.Lock()
        self._is_closed = False

    async def fetch_document(self) -> Json:
        """Return the server's name and tools, redacted. Raises `DeputeError` if they are unavailable or too large."""
        async with self.connect() as (_, document):
            if len(encoded := to_json(document)) > MAX_CARD_BYTES:
                raise DeputeError(f"Its list of tools is over the limit of {MAX_CARD_BYTES} bytes.")
            check_json_limits(encoded, MAX_CARD_VALUES, MAX_CARD_NESTING)
            if not document["tools"]:
                raise DeputeError(" ".join(["The MCP server has no tools.", *document.get("warnings", [])[:5]]))
            return dict(self._credentials.redact(document))

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[tuple[McpConnection, Json]]:
        """Yield a connection and its tool list. A server that is already down thus causes no unknown outcome."""
        await load_mcp()
        from depute.integrations.mcp.connection import McpConnection, open_http_transport

        credentials = self._credentials
        if credentials.options.command:
            async with self._process_lock:
                connection = await self._ensure_process()
            yield connection
            return
        link = McpConnection(
            open_http_transport(credentials.options.url or "", credentials.http, credentials.get_headers)
        )
        try:
            yield link, await _wait_for_tool_list(link)
        finally:
            await link.close()

    async def close(self) -> None:
        """Stop the stdio process permanently, if there is one."""
        self._is_closed = True
        await self._stop_process()

    async def _ensure_process(self) -> tuple[McpConnection, Json]:
        from depute.integrations.mcp.connection import McpConnection, open_stdio_transport

        command = self._credentials.options.command
        if self._process and self._process_command == command:
            try:
                return self._process, await self._process.describe()
            except Unreachable:
                logger.warning("The process of an MCP server has exited. Restarting it.")
        await self._stop_process()
        if self._is_closed or command is None:
            raise Unreachable("The MCP server has been stopped.", sent=False)
        self._process, self._process_command = (process := McpConnection(open_stdio_transport(command))), command
        try:
            return process, await _wait_for_tool_list(process)
        except DeputeError:
            await self._stop_process()
            raise

    async def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            await process.close()


async def _wait_for_tool_list(link: McpConnection) -> Json:
    try:
        return await asyncio.wait_for(link.describe(), _STARTUP_TIMEOUT_SECONDS)
    except (TimeoutError, DeputeError) as error:
        cause = str(error) or f"It did not respond within {_STARTUP_TIMEOUT_SECONDS:g} s."
        raise Unreachable(f"The MCP server did not list its tools: {cause}", sent=False) from None


class McpExternalAgent(ExternalAgent):
    """Its proxy calls one MCP tool for each task."""

    @cached_property
    def _connector(self) -> McpConnector:
        return McpConnector(self._credentials)

    def _define_proxy(self) -> ProxyDefinition:
        record, document = self.record, self.record.document
        tools = [_convert_tool(record.name, tool, record.options.trust_annotations) for tool in document["tools"]]
        description = document["description"] or document["name"] or record.name
        return define_proxy(
            record.name,
            description,
            document["version"],
            tools,
            self._create_skill,
            requires_approval=record.options.gate,
        )

    async def check_health(self) -> Json:
        try:
            document = await self._connector.fetch_document()
        except DeputeError as error:
            self._log_check_failure(error)
            return {"is_up": False}
        self._last_error = ""
        for warning in set(document.get("warnings", ())).difference(self.record.document.get("warnings", ())):
            logger.warning("MCP server %s: %s", self.record.name, warning)
        return {"is_up": True, "document": document}

    async def close(self) -> None:
        await super().close()
        await self._connector.close()

    def _create_skill(self, tool: Tool, options: SkillOptions) -> Skill:
        async def call_tool(
            arguments: Any,
            report_progress: Callable[[str], None],
            ask_user: Callable[[str, Json], Coroutine[Any, Any, Json]],
        ) -> Sequence[Part]:
            async with self._connector.connect() as (link, _):
                return await link.call(tool.skill, arguments, report_progress, ask_user)

        executor = McpProxyExecutor(call_tool, self._credentials.redact)
        return ProxySkill(self.record.name, options, executor, is_resumable=False)


def _convert_tool(agent: str, mcp_tool: Json, trusts_annotations: bool) -> Tool:
    annotations = mcp_tool.get("annotations", {})
    title = mcp_tool.get("title") or annotations.get("title") or mcp_tool["name"]
    return Tool(
        agent=agent,
        skill=mcp_tool["name"],
        description=mcp_tool.get("description", "").strip() or title or "A tool.",
        input_schema=mcp_tool["inputSchema"],
        output_schema=mcp_tool.get("outputSchema"),
        effect="pure" if trusts_annotations and annotations.get("readOnlyHint") else "consequential",
        title=title,
    )
