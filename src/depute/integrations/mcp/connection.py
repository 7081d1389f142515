"""A client connection to an external MCP server, on stdio or HTTP."""

import asyncio
import contextvars
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TextIO, cast

import httpx
import httpx2
from mcp import Client, ClientSession, StdioServerParameters, stdio_client, types
from mcp.client import MCPMessage, SendNext, advertise
from mcp.client.session import ClientRequestContext
from mcp.client.streamable_http import streamable_http_client
from pydantic_core import from_json

from depute.errors import DeputeError, SkillError, Unreachable
from depute.integrations.mcp.call_errors import convert_error, describe_error
from depute.integrations.mcp.content import to_parts
from depute.integrations.mcp.tool_repair import repair_tool_page
from depute.integrations.mcp.tool_tasks import CANCEL_TIMEOUT_SECONDS, RELATED_TASK_KEY, TASKS_EXTENSION, McpTaskWatcher
from depute.protocol.base import Json
from depute.protocol.card_reader import MAX_CARD_SKILLS
from depute.protocol.external import StdioCommand
from depute.protocol.models import Part, format_parts
from depute.remote.agent_client import CredentialsProvider
from depute.transport.connections import Headers
from depute.transport.http import HttpClient
from depute.transport.outbound import get_tls_context, get_user_agent
from depute.transport.proxies import select_proxy

Transport = AbstractAsyncContextManager[Any]
QuestionHandler = Callable[[str, Json], Coroutine[Any, Any, Json]]
"""Receives a question and the JSON Schema of its answer, and returns a person's answer."""

_REJECTION_STATUS_CODES = (401, 403, 413, 429)
"""With these HTTP responses, a server or its gateway declines a request before it is processed."""
_CONTINUATION_PARAMS = {"inputResponses", "requestState"}
_WARNINGS_KEY = "depute/warnings"
_MAX_WARNINGS = 100


@dataclass(eq=False)
class _ActiveCall:
    """A tool call in flight."""

    report_progress: Callable[[str], None]
    ask: QuestionHandler
    requires_task: bool
    task_id: str | None = None
    rejection: str | None = None
    """Why the HTTP request that starts the call was certainly not processed."""
    questions: list[asyncio.Task[Json]] = field(default_factory=list)


_current_call: contextvars.ContextVar[_ActiveCall] = contextvars.ContextVar("current_call")


def open_stdio_transport(command: StdioCommand) -> Transport:
    """Return a transport that runs `command`. The process inherits only basic variables, such as HOME and PATH."""
    program, *arguments = command.argv
    env = command.env | command.secrets
    parameters = StdioServerParameters(command=program, args=arguments, env=env, cwd=command.working_directory)
    return stdio_client(parameters, errlog=cast(TextIO, sys.__stderr__))  # `sys.stderr` may have no file descriptor


@asynccontextmanager
async def open_http_transport(url: str, http: HttpClient, credentials: CredentialsProvider) -> AsyncIterator[Any]:
    """Open a Streamable HTTP transport to `url`, with the limits of `http`. Credentials are renewed after a 401."""
    timeout = httpx2.Timeout(None, connect=http.limits.connect)
    headers, proxy = {"user-agent": get_user_agent()}, select_proxy(httpx.URL(url), http.transport.proxy_scope)
    proxy_context = get_tls_context() if proxy and proxy.url.scheme == "https" else None
    async with (
        httpx2.AsyncClient(
            auth=_CredentialsAuth(http, credentials),
            headers=headers,
            timeout=timeout,
            verify=get_tls_context(),
            proxy=httpx2.Proxy(str(proxy.url), ssl_context=proxy_context, headers=headers) if proxy else None,
            trust_env=False,
        ) as client,
        streamable_http_client(url, http_client=client, max_sse_event_size=http.limits.reply_bytes) as streams,
    ):
        yield streams


class _CredentialsAuth(httpx2.Auth):
    def __init__(self, http: HttpClient, credentials: CredentialsProvider) -> None:
        self._http, self._credentials = http, credentials

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        url = str(request.url)
        try:
            headers: Headers = await self._credentials(url)
            request.headers.update(headers)
            response = yield request
            if response.status_code == 401 and (renewed := await self._http.transport.renew_credentials(url, headers)):
                request.headers.update(renewed)
                response = yield request
        except DeputeError as error:  # no access token was obtained
            _record_rejection(request, str(error))
            raise
        if response.status_code in _REJECTION_STATUS_CODES:
            _record_rejection(request, f"The MCP server rejected the call with HTTP {response.status_code}.")
        if response.status_code in (401, 403):
            raise DeputeError(f"The MCP server responded with HTTP {response.status_code}. Check its credentials.")


def _record_rejection(request: httpx2.Request, reason: str) -> None:
    """Record `reason` if `request` starts a tool call, because the SDK reports only a closed connection."""
    message, call = from_json(request.content or b"{}"), _current_call.get(None)
    if call and message.get("method") == "tools/call" and not message["params"].keys() & _CONTINUATION_PARAMS:
        call.rejection = reason


class McpConnection:
    """Starts connecting on construction.

    A dedicated asyncio task owns the connection, so any task may use or close it.
    """

    def __init__(self, transport: Transport) -> None:
        self._client = Client(
            transport,
            elicitation_callback=self._handle_elicitation,
            elicitation_capabilities=types.ElicitationCapability(form=types.FormElicitationCapability()),
            extensions=[advertise(TASKS_EXTENSION)],
            middleware=[self._intercept_request],
            validate_tool_results=False,
            cache=None,
        )
        self._opened, self._closing = asyncio.Event(), asyncio.Event()
        self._calls: list[_ActiveCall] = []
        self._task_tool_names: set[str] = set()
        """The tools that the server runs only if the client requests a task, as of the last `describe`."""
        self._close_reason = "The connection was closed."
        self._connection_task = asyncio.create_task(self._maintain_connection(), context=contextvars.Context())

    async def close(self) -> None:
        """Close the connection, and wait for its transport to shut down."""
        self._closing.set()
        if not self._opened.is_set():
            self._connection_task.cancel()
        await asyncio.wait([self._connection_task])

    async def describe(self) -> Json:
        """Return the server's name, version, description and tools, and any `warnings` about invalid tools.

        Raises DeputeError on failure.
        """

        async def fetch_description() -> Json:
            tools, warnings, cursor, client = [], [], None, self._client
            for _ in range(MAX_CARD_SKILLS):
                page = await client.list_tools(cursor=cursor)
                tools += [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in page.tools]
                warnings += (page.meta or {})[_WARNINGS_KEY]
                if len(tools) > MAX_CARD_SKILLS:
                    break
                if not (cursor := page.next_cursor):
                    info = client.server_info or types.Implementation(name="mcp", version="")
                    description = info.description or client.instructions or info.title
                    self._task_tool_names = self._find_task_tool_names(tools)
                    document = {"name": info.name, "version": info.version, "description": description, "tools": tools}
                    return document | ({"warnings": warnings[:_MAX_WARNINGS]} if warnings else {})
            raise DeputeError(f"The MCP server is over the limit of {MAX_CARD_SKILLS} tools.")

        return await self._run_request(fetch_description)

    async def call(
        self, name: str, arguments: Json, report_progress: Callable[[str], None], ask: QuestionHandler
    ) -> list[Part]:
        """Call the tool `name`, and return its result as parts. `ask` handles the server's questions.

        Raises:
            SkillError: The server reported that the call failed.
            Unreachable: The connection failed, so the outcome is unknown.
        """

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            report_progress(message or f"{progress:g}{f' of {total:g}' if total else ''}")

        async def send() -> list[Part]:
            _current_call.set(call)
            result = await self._client.call_tool(name, arguments, progress_callback=on_progress)
            if result.is_error:
                raise SkillError(format_parts(to_parts(result)) or "The tool gave no reason.")
            return to_parts(result)

        self._calls.append(call := _ActiveCall(report_progress, ask, name in self._task_tool_names))
        try:
            return await self._run_request(send)
        except Unreachable:
            if call.rejection:
                raise SkillError(call.rejection) from None
            raise
        finally:
            self._calls.remove(call)
            for question in call.questions:
                question.cancel()

    def _find_task_tool_names(self, tools: list[Json]) -> set[str]:
        tasks = self._client.server_capabilities.tasks
        if not (tasks and tasks.requests and tasks.requests.tools and tasks.requests.tools.call):
            return set()
        return {tool["name"] for tool in tools if tool.get("execution", {}).get("taskSupport") == "required"}

    async def _intercept_request(self, message: MCPMessage[ClientSession], send: SendNext) -> Json:
        """Middleware, which sees a result before the SDK validates it."""
        if message.method == "tools/list":
            page, warnings = repair_tool_page(await send(message), self._client.protocol_version)
            return page | {"_meta": {_WARNINGS_KEY: warnings}}
        if message.method != "tools/call":
            return await send(message)
        call = _current_call.get()
        response = await (_request_task(message, send) if call.requires_task else send(message))
        if not McpTaskWatcher.is_task_response(response):
            return response
        watcher = McpTaskWatcher(message.context, response, call.report_progress)
        call.task_id = watcher.task_id
        return await watcher.wait_for_result()

    async def _run_request[T](self, request: Callable[[], Awaitable[T]]) -> T:
        async def run_when_open() -> T:
            await self._opened.wait()
            return await request()

        request_task = asyncio.create_task(run_when_open())
        try:
            await asyncio.wait([request_task, self._connection_task], return_when=asyncio.FIRST_COMPLETED)
            if not request_task.done():
                raise Unreachable(self._close_reason)
            return request_task.result()
        except DeputeError:
            raise
        except Exception as error:
            raise convert_error(error) from None
        finally:
            request_task.cancel()  # this sends a cancellation to the server
            await asyncio.wait([request_task])

    async def _maintain_connection(self) -> None:
        try:
            async with self._client:
                self._opened.set()
                await self._closing.wait()
        except Exception as error:
            self._close_reason = describe_error(error)

    async def _handle_elicitation(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        call = self._find_asking_call(context)
        if call and isinstance(params, types.ElicitRequestFormParams):
            question = asyncio.create_task(call.ask(params.message, params.requested_schema))
            call.questions.append(question)
            try:
                await asyncio.wait([question])
            finally:
                question.cancel()  # the server may withdraw its question, for example after a timeout
            with suppress(asyncio.CancelledError):
                return types.ElicitResult(action="accept", content=question.result())
        return types.ElicitResult(action="cancel")

    def _find_asking_call(self, context: ClientRequestContext) -> _ActiveCall | None:
        """A question must not reach another caller. Before 2026-07-28, only a task's question identifies its call."""
        if call := _current_call.get(None):
            return call if call in self._calls else None
        if isinstance(related_task := dict(context.meta or {}).get(RELATED_TASK_KEY), dict):
            task_id = str(related_task.get("taskId"))
            return next((call for call in self._calls if call.task_id == task_id), None)
        return self._calls[0] if len(self._calls) == 1 else None


async def _request_task(message: MCPMessage[ClientSession], send: SendNext) -> Json:
    """Send a tool call as a task. Only `tasks/cancel` stops one, so a cancellation first waits for the task's id."""
    request = asyncio.ensure_future(send(replace(message, params={**message.params, "task": {}})))
    try:
        return await asyncio.shield(request)
    except asyncio.CancelledError:
        with suppress(Exception):
            response = await asyncio.wait_for(request, CANCEL_TIMEOUT_SECONDS)
            await McpTaskWatcher(message.context, response, lambda _: None).cancel()
        raise
