"""The table of A2A operations, with the validation and rate limiting that all bindings share."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from depute.auth.caller import Caller
from depute.auth.verifier import Verifier
from depute.engine.service import TaskService
from depute.engine.streams import TaskStream
from depute.protocol.base import Model
from depute.protocol.card import AgentCard
from depute.protocol.delegation import AFTER_HEADER
from depute.protocol.errors import (
    InvalidParams,
    MethodNotFound,
    TooLarge,
    UnsupportedOperation,
    VersionNotSupported,
    parse_params,
)
from depute.protocol.requests import (
    EXTENSIONS_HEADER,
    LEGACY_VERSION,
    VERSION,
    CancelTaskRequest,
    GetTaskRequest,
    ListPushConfigsRequest,
    ListTasksRequest,
    PushConfig,
    PushConfigRequest,
    Request,
    SendMessageRequest,
    TaskRequest,
    strip_patch_version,
)
from depute.protocol.task_search import AgentSearchRequest, TaskPage
from depute.server.rate_limiter import RateLimiter
from depute.settings import Settings
from depute.telemetry import spans, tracing

Headers = Mapping[str, str]

_EXTENSIONS_HEADERS = (EXTENSIONS_HEADER, f"x-{EXTENSIONS_HEADER}")  # the second is the name in A2A 0.3
_RATE_LIMIT_EXEMPT = frozenset({"GetTask", "CancelTask"})
"""Answers, approvals and subscriptions are exempt too, since open tasks need all of these in order to finish."""


def parse_version(requested: str | None) -> str:
    """Return the MAJOR.MINOR of the `requested` A2A version. A missing version means 0.3."""
    return strip_patch_version(requested or "") or LEGACY_VERSION


def check_version(requested: str | None) -> None:
    """Raise `VersionNotSupported` unless `requested` is the current A2A version."""
    if parse_version(requested) != VERSION:
        raise VersionNotSupported(
            f"This request is for A2A {parse_version(requested)[:20]}. The agent supports {VERSION}, and "
            f"{LEGACY_VERSION} with that version's JSON-RPC methods. Send `A2A-Version: {VERSION}`."
        )


class OperationDispatcher:
    """Validates a request, and calls the method of `engine` that implements its operation."""

    def __init__(self, engine: TaskService, verifier: Verifier, card: AgentCard, settings: Settings) -> None:
        self.engine = engine
        self._verifier = verifier
        self._card = card
        self._max_parts = settings.max_parts
        self._rate_limiter = RateLimiter(settings.max_rate)
        self._operations: dict[str, tuple[type[Model], Callable[[Caller, Any], Awaitable[Model | TaskStream]]]] = {
            "SendMessage": (SendMessageRequest, engine.send_message),
            "SendStreamingMessage": (SendMessageRequest, engine.send_streaming_message),
            "GetTask": (GetTaskRequest, engine.get_task),
            "ListTasks": (ListTasksRequest, engine.list_tasks),
            "CancelTask": (CancelTaskRequest, engine.cancel_task),
            "CreateTaskPushNotificationConfig": (PushConfig, engine.push.create_config),
            "GetTaskPushNotificationConfig": (PushConfigRequest, engine.push.get_config),
            "ListTaskPushNotificationConfigs": (ListPushConfigsRequest, engine.push.list_configs),
            "DeleteTaskPushNotificationConfig": (PushConfigRequest, engine.push.delete_config),
            "GetExtendedAgentCard": (Request, self._get_extended_card),
        }

    def authenticate(self, headers: Headers) -> Caller:
        """Return the caller of a request with these `headers`. Raises `ProtocolError` if it is rejected."""
        return self._verifier.authenticate_request(headers)

    def has_operation(self, name: str) -> bool:
        """Return whether `name` is an operation of the current A2A version."""
        return name in self._operations or name == "SubscribeToTask"

    def get_extension_headers(self, headers: Headers) -> Headers | None:
        """Return the response header that lists the requested extensions that the agent supports, if there are any."""
        for name in _EXTENSIONS_HEADERS:
            if name in headers:
                uris = dict.fromkeys(uri.strip() for uri in headers[name].split(","))
                if supported_uris := [uri for uri in uris if self._card.get_extension_params(uri) is not None]:
                    return {name: ", ".join(supported_uris)}
        return None

    def check_part_count(self, params: Any) -> None:
        """Raise `TooLarge` if the message in the unvalidated `params` has more than `max_parts` parts."""
        message = params.get("message") if isinstance(params, dict) else None
        parts = message.get("parts") if isinstance(message, dict) else None
        if isinstance(parts, list) and len(parts) > self._max_parts:
            raise TooLarge(f"The message is over the limit of {self._max_parts} parts (--max-parts).")

    async def dispatch(self, name: str, caller: Caller, params: Any, headers: Headers) -> Model | TaskStream:
        """Run the operation `name` with the decoded JSON `params`. Raises `ProtocolError` if it is rejected."""
        if operation := self._operations.get(name):
            request_type, handler = operation
            self.check_part_count(params)
            request = parse_params(request_type, params)
            if not (name in _RATE_LIMIT_EXEMPT or (type(request) is SendMessageRequest and request.message.task_id)):
                self._rate_limiter.consume_token(caller.id)
            if tracing.is_enabled and type(request) is SendMessageRequest:
                with spans.trace_incoming_call(self._card.name, headers):
                    return await handler(caller, request)
            return await handler(caller, request)
        if name == "SubscribeToTask":
            after = headers.get(AFTER_HEADER)
            if after is not None and not (after.isdecimal() and len(after) < 18):
                raise InvalidParams.from_violations(
                    "Invalid header", {AFTER_HEADER: "It must be a non-negative integer"}
                )
            return await self.engine.subscribe(caller, parse_params(TaskRequest, params), int(after) if after else None)
        raise MethodNotFound(f"There is no operation {name[:100]!r}.")

    async def search_tasks(self, caller: Caller, request: AgentSearchRequest) -> TaskPage:
        """Search the tasks that `caller` may list. It is rate limited as ListTasks is."""
        self._rate_limiter.consume_token(caller.id)
        return await self.engine.catalog.search_tasks(caller, request)

    async def _get_extended_card(self, _: Caller, __: Request) -> AgentCard:
        """Return the public card, since no skill is private. The binding sets its URLs."""
        if not self._card.capabilities.extended_agent_card:
            raise UnsupportedOperation("This agent has no extended card.")
        return self._card
