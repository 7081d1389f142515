"""Follows a tool call that the server runs as an MCP task. The SDK's client implements neither kind of task.

In MCP 2025-11-25 the client requests the task, and `tasks/result` delivers its questions and its result. With the
tasks extension of 2026-07-28 the server decides, and `tasks/get` delivers both.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from mcp import ClientSession, MCPError, types
from mcp.client.session import ClientRequestContext
from pydantic import RootModel, TypeAdapter

from depute.errors import Unreachable
from depute.integrations.mcp.call_errors import describe_error
from depute.protocol.base import Json, Model

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_TASK_KEY = "io.modelcontextprotocol/related-task"
CANCEL_TIMEOUT_SECONDS = 5.0

_DEFAULT_POLL_INTERVAL_SECONDS = 1.0
_MIN_POLL_INTERVAL_SECONDS, _MAX_POLL_INTERVAL_SECONDS = 0.05, 60.0
_MAX_CONSECUTIVE_POLL_ERRORS = 5
_INPUT_REQUEST_ADAPTER: TypeAdapter[types.InputRequest] = TypeAdapter(types.InputRequest)


class _TaskRequest(types.Request[Json, str]):
    name_param: ClassVar[str | None] = "taskId"  # a load balancer routes by the Mcp-Name header


class _TaskState(Model):
    task_id: str
    status: str
    status_message: str | None = None
    poll_interval: float | None = None
    poll_interval_ms: float | None = None
    input_requests: Json | None = None
    result: Json | None = None
    error: types.ErrorData | None = None

    @property
    def poll_interval_seconds(self) -> float:
        milliseconds = self.poll_interval_ms or self.poll_interval
        seconds = milliseconds / 1000 if milliseconds else _DEFAULT_POLL_INTERVAL_SECONDS
        return min(max(seconds, _MIN_POLL_INTERVAL_SECONDS), _MAX_POLL_INTERVAL_SECONDS)


class McpTaskWatcher:
    """Polls the task that `response` to a `tools/call` request has created, and reports its status messages."""

    def __init__(self, session: ClientSession, response: Json, report_progress: Callable[[str], None]) -> None:
        self._session, self._report_progress = session, report_progress
        self._uses_extension = response.get("resultType") == "task"
        self._state = _TaskState.model_validate(response if self._uses_extension else response["task"])
        if self._uses_extension:  # a result or an input request is only in the response to `tasks/get`
            self._state.status = "working"
        self._requests: dict[str, asyncio.Task[Json]] = {}
        """The requests that run beside the polling: `tasks/result`, or one answer for each input request."""
        self.task_id = self._state.task_id

    @staticmethod
    def is_task_response(response: Json) -> bool:
        """Whether `response` to a `tools/call` request is a task instead of the tool's result."""
        return response.get("resultType") == "task" or ("task" in response and not response.get("content"))

    async def wait_for_result(self) -> Json:
        """Return the tool's result. A cancellation of the caller cancels the task.

        Raises:
            MCPError: The server requires the user to open a URL.
            Unreachable: The task ended without a result or cannot be read. The tool may have had an effect.
        """
        try:
            return await self._poll_until_result()
        except asyncio.CancelledError:
            await self.cancel()
            raise
        except MCPError as error:
            if error.code == types.URL_ELICITATION_REQUIRED:
                raise
            raise self._build_error(describe_error(error)) from None
        finally:
            for request in self._requests.values():
                request.cancel()
            await asyncio.gather(*self._requests.values(), return_exceptions=True)

    async def cancel(self) -> None:
        """Send `tasks/cancel`. An error is ignored, since the task may have ended."""
        with suppress(MCPError, TimeoutError, ValueError):
            await asyncio.wait_for(self._send_request("tasks/cancel"), CANCEL_TIMEOUT_SECONDS)

    async def _poll_until_result(self) -> Json:
        last_message, error_count = None, 0
        while True:
            state = self._state
            if state.status_message and state.status_message != last_message:
                self._report_progress(last_message := state.status_message)
            if state.status == "cancelled":
                raise self._build_error("The server canceled it.")
            result = await (self._advance_extension_task() if self._uses_extension else self._advance_core_task())
            if result is not None:
                return result
            try:
                self._state, error_count = _TaskState.model_validate(await self._send_request("tasks/get")), 0
            except MCPError as error:  # the SDK reports an HTTP 5xx response as INTERNAL_ERROR
                error_count += 1
                if error.code != types.INTERNAL_ERROR or error_count > _MAX_CONSECUTIVE_POLL_ERRORS:
                    raise

    async def _advance_core_task(self) -> Json | None:
        """Wait for up to one poll interval, and return the result if it has arrived."""
        if self._state.status == "working" and not self._requests:
            await asyncio.sleep(self._state.poll_interval_seconds)
            return None
        request = self._start_request("result", lambda: self._send_request("tasks/result"))
        has_ended = self._state.status in ("completed", "failed")
        await asyncio.wait([request], timeout=None if has_ended else self._state.poll_interval_seconds)
        return request.result() if request.done() else None

    async def _advance_extension_task(self) -> Json | None:
        """Return the result of a completed task. Otherwise answer new input requests, and wait one poll interval."""
        state = self._state
        if state.result is not None:
            return {"resultType": "complete", **state.result}
        if state.error:
            raise MCPError.from_error_data(state.error)
        if state.status in ("completed", "failed"):
            raise self._build_error(f"Its status is {state.status}.")
        for key, input_request in (state.input_requests or {}).items():
            self._start_request(key, partial(self._answer_input_request, key, input_request))
        await asyncio.sleep(state.poll_interval_seconds)
        for request in self._requests.values():
            if request.done():
                request.result()
        return None

    async def _answer_input_request(self, key: str, input_request: Json) -> Json:
        context = ClientRequestContext(session=self._session, request_id=key, meta=None)
        request = _INPUT_REQUEST_ADAPTER.validate_python(input_request)
        response = await self._session.dispatch_input_request(context, request)
        if isinstance(response, types.ErrorData):
            await self.cancel()
            raise MCPError.from_error_data(response)
        responses = {key: response.model_dump(mode="json", by_alias=True, exclude_none=True)}
        return await self._send_request("tasks/update", inputResponses=responses)

    def _start_request(self, key: str, send: Callable[[], Coroutine[Any, Any, Json]]) -> asyncio.Task[Json]:
        if key not in self._requests:
            self._requests[key] = asyncio.create_task(send())
        return self._requests[key]

    async def _send_request(self, method: str, **params: Any) -> Json:
        request = _TaskRequest(method=method, params={"taskId": self.task_id, **params})
        return (await self._session.send_request(request, RootModel[Json])).root

    def _build_error(self, cause: str) -> Unreachable:
        status = f" Its last status message: {message[:1000]}" if (message := self._state.status_message) else ""
        return Unreachable(f"The MCP task {self.task_id[:200]} has no result. {cause}{status}")
