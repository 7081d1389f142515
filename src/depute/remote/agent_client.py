"""The client for one agent: the A2A operations and those of the delegation extension."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, urlencode

from depute.protocol.audit import AUDIT_PATH, AuditPage, AuditQuery
from depute.protocol.base import Model
from depute.protocol.card import GRPC, AgentCard
from depute.protocol.compat.normalization import parse_lenient_response
from depute.protocol.delegation import (
    AFTER_HEADER,
    DELAYED_START_PARAMETER,
    DELEGATION_URI,
    BudgetGrant,
    BudgetGrantRequest,
)
from depute.protocol.directory import DirectoryEntry
from depute.protocol.errors import (
    InvalidAgentResponse,
    InvalidParams,
    TaskNotFound,
    UnsupportedOperation,
    parse_response,
)
from depute.protocol.models import Event, Task
from depute.protocol.requests import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    ListTasksResponse,
    Request,
    SendMessageRequest,
    TaskRequest,
)
from depute.protocol.schedules import ScheduleAction, ScheduleInfo, ScheduleList
from depute.protocol.task_search import TASK_SEARCH_PATH, AgentSearchRequest, TaskPage
from depute.protocol.tools import Tool, extract_tools
from depute.telemetry.tracing import get_trace_headers
from depute.transport.bindings import Binding
from depute.transport.connections import Headers
from depute.transport.http import HttpClient, NotFound
from depute.transport.negotiation import select_binding

CredentialsProvider = Callable[[str], Awaitable[Headers]]
"""Returns the authentication headers that may be sent to a URL."""


class AgentEndpoint:
    """An agent's current `listing`, and the `http` client that reaches it.

    Calls in flight share the endpoint, so they follow an agent whose address changes.
    """

    def __init__(self, http: HttpClient, listing: DirectoryEntry) -> None:
        self.http = http
        self.listing = listing
        self._binding: Binding | None = None
        self._tools: dict[str, Tool] | None = None

    def update(self, listing: DirectoryEntry, http: HttpClient | None = None) -> None:
        """Replace the listing and, if given, the HTTP client."""
        self.listing, self.http = listing, http or self.http
        self._binding = self._tools = None

    @property
    def binding(self) -> Binding:
        """The binding for the listing's card. The exceptions are those of `select_binding`."""
        if self._binding is None:
            card, address = self.listing.card, self.listing.address
            self._binding = select_binding(self.http, card.with_base_url(address) if address else card)
        return self._binding

    @property
    def tools(self) -> dict[str, Tool]:
        """The agent's skills by skill id."""
        if self._tools is None:
            self._tools = {tool.skill: tool for tool in extract_tools(self.listing.card, self.listing.name)}
        return self._tools


class AgentClient:
    """Sends operations to one agent, without retries.

    Every operation raises `Unreachable` if the connection fails, and `ProtocolError` if the agent returns an
    error or an invalid response.

    Args:
        endpoint: The agent's listing and HTTP client.
        credentials: Provides the authentication headers for each request.
        headers: Additional headers for each request.
    """

    def __init__(
        self, endpoint: AgentEndpoint, credentials: CredentialsProvider, headers: Headers | None = None
    ) -> None:
        self.endpoint = endpoint
        self.name = endpoint.listing.name
        self._credentials = credentials
        self._headers = headers or {}

    def with_headers(self, headers: Headers) -> AgentClient:
        """Return a client for the same endpoint that sends the additional `headers`."""
        return AgentClient(self.endpoint, self._credentials, headers)

    @property
    def card(self) -> AgentCard:
        """The agent's current card."""
        return self.endpoint.listing.card

    @property
    def is_depute_agent(self) -> bool:
        """Whether the agent supports the delegation extension, which makes sending a message idempotent."""
        return self.card.get_extension_params(DELEGATION_URI) is not None

    @property
    def supports_delayed_start(self) -> bool:
        """Whether the agent honors a call's `start_at`. Any other agent would start the call immediately."""
        return (self.card.get_extension_params(DELEGATION_URI) or {}).get(DELAYED_START_PARAMETER) is True

    async def send_message(self, request: SendMessageRequest) -> Event:
        """Send `request`, and return the resulting task or message."""
        # An external agent may be silent for long, and its task cannot be found again on a new connection.
        return parse_lenient_response(
            Event, await self._call_operation("SendMessage", request, may_idle=not self.is_depute_agent)
        )

    def send_streaming_message(self, request: SendMessageRequest) -> AsyncGenerator[Event]:
        """Send `request`, and yield the resulting events.

        There is no read timeout: before the first event the task cannot be found again, and some agents run a
        task only while its stream is open.
        """
        return self._stream_operation("SendStreamingMessage", request, {}, may_idle=True)

    async def subscribe_to_task(self, task_id: str, after: int | None = None) -> AsyncGenerator[Event]:
        """Yield a snapshot of the task `task_id`, then its updates. A Depute agent replays those after the first
        `after`.

        Raises:
            UnsupportedOperation: The task has ended, or the agent has no subscriptions.
        """
        headers = {} if after is None else {AFTER_HEADER: str(after)}
        try:
            async with aclosing(self._stream_operation("SubscribeToTask", TaskRequest(id=task_id), headers)) as events:
                async for event in events:
                    yield event
        except (InvalidParams, TaskNotFound, NotFound, InvalidAgentResponse) as error:
            if self.is_depute_agent:
                raise
            # Servers use all these errors for a task that has ended or has no stream. GetTask distinguishes the two.
            raise UnsupportedOperation(str(error)) from error

    async def get_task(self, task_id: str, history_length: int | None = None) -> Task:
        """Return the task `task_id` with at most `history_length` messages, or raise `TaskNotFound`."""
        return parse_lenient_response(
            Task, await self._call_operation("GetTask", GetTaskRequest(id=task_id, history_length=history_length))
        )

    async def list_tasks(self, request: ListTasksRequest) -> ListTasksResponse:
        """Return one page of the caller's tasks that match `request`."""
        return parse_lenient_response(ListTasksResponse, await self._call_operation("ListTasks", request))

    async def cancel_task(self, task_id: str, key: str | None = None) -> Task:
        """Request cancellation of `task_id` and return the task, or raise `TaskNotCancelable`.

        With the call's idempotency `key`, this also cancels a call that has not arrived yet.
        """
        request = CancelTaskRequest(id=task_id, metadata={DELEGATION_URI: {"key": key}} if key else None)
        return parse_lenient_response(Task, await self._call_operation("CancelTask", request))

    async def post_task_action(self, task_id: str, action: str, request: Model | None = None) -> Task:
        """Apply an `action` that A2A lacks, such as approve or signal, to `task_id` and return the task."""
        body = request.to_json() if request else b"{}"
        return parse_lenient_response(
            Task, await self._request_json("POST", f"/tasks/{quote(task_id, safe='')}:{action}", body)
        )

    async def request_budget_grant(self, task_id: str, request: BudgetGrantRequest) -> BudgetGrant:
        """Request more delegation budget from the parent task `task_id`, and return the grant."""
        return parse_lenient_response(
            BudgetGrant, await self._request_json("POST", f"/tasks/{quote(task_id, safe='')}:borrow", request.to_json())
        )

    async def search_tasks(self, request: AgentSearchRequest) -> TaskPage:
        """Return one page of the caller's tasks that match `request`. Raises NotFound if the agent has no search."""
        return parse_response(TaskPage, await self._request_json("POST", TASK_SEARCH_PATH, request.to_json()))

    async def list_unknown_outcomes(self) -> ListTasksResponse:
        """Return the tasks whose unknown outcome has not been cleared."""
        return parse_lenient_response(ListTasksResponse, await self._request_json("GET", "/unknown-outcomes"))

    async def list_audit_records(self, query: AuditQuery) -> AuditPage:
        """Return one page of the agent's audit log."""
        return parse_response(AuditPage, await self._request_json("GET", f"{AUDIT_PATH}?{urlencode(query.to_dict())}"))

    async def list_schedules(self) -> ScheduleList:
        """Return the agent's schedules."""
        return parse_response(ScheduleList, await self._request_json("GET", "/schedules"))

    async def post_schedule_action(self, name: str, action: ScheduleAction) -> ScheduleInfo:
        """Apply `action` to the agent's schedule `name`, and return the schedule."""
        path = f"/schedules/{quote(name, safe='')}:{action}"
        return parse_response(ScheduleInfo, await self._request_json("POST", path, b"{}"))

    async def request_bytes(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        headers: Headers | None = None,
        may_idle: bool = False,
    ) -> bytes:
        """Send a request to `path` under the agent's URL, and return the body. `may_idle` disables the read timeout."""
        url, base_headers = await self._prepare_request(method, path)
        return await self.endpoint.http.request_bytes(
            method, url, {**base_headers, **(headers or {})}, body, may_idle=may_idle
        )

    async def _request_json(self, method: str, path: str, body: bytes | None = None) -> Any:
        url, headers = await self._prepare_request(method, path)
        return await self.endpoint.http.request_json(method, url, {**headers, "content-type": "application/json"}, body)

    async def _prepare_request(self, method: str, path: str) -> tuple[str, Headers]:
        http_urls = (
            interface.url for interface in self.card.supported_interfaces if interface.protocol_binding != GRPC
        )
        if (base_url := self.endpoint.listing.address or next(http_urls, None)) is None:
            raise UnsupportedOperation(f"{self.name} has no HTTP interface, which {method} {path} requires.")
        return base_url.rstrip("/") + path, {
            **await self._credentials(base_url),
            **self._headers,
            **get_trace_headers(),
        }

    async def _call_operation(self, operation: str, request: Request, *, may_idle: bool = False) -> Any:
        binding = self.endpoint.binding
        return await binding.call_request(operation, request, await self._build_headers(binding), may_idle=may_idle)

    async def _stream_operation(
        self, operation: str, request: Request, headers: Headers, *, may_idle: bool = False
    ) -> AsyncGenerator[Event]:
        binding = self.endpoint.binding
        headers = {**await self._build_headers(binding), **headers}
        async with aclosing(
            binding.stream(operation, binding.build_params(request), headers, may_idle=may_idle)
        ) as events:
            async for event in events:
                yield parse_lenient_response(Event, event)

    async def _build_headers(self, binding: Binding) -> Headers:
        return {**await self._credentials(binding.interface.url), **self._headers, **get_trace_headers()}
