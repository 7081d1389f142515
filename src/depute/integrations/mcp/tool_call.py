"""Handles one `tools/call` request: starts or attaches to a task, and converts its outcome to the response."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from depute.client.handle import Handle
from depute.client.network import Network
from depute.errors import DeputeError, Unreachable, suggest_names
from depute.integrations.mcp import tool_list
from depute.integrations.mcp.client_state import ClientStateStore
from depute.integrations.mcp.content import split_attached_files, to_attachment_blocks, to_content_blocks, to_text_block
from depute.integrations.mcp.elicitation import ElicitationForm
from depute.planning.call_failure import describe_call_failure
from depute.planning.text import to_text, truncate_text
from depute.protocol.base import Json, compute_digest
from depute.protocol.canonical import compute_canonical_digest
from depute.protocol.delegation import Wait, get_task_info
from depute.protocol.effects import get_effect_policy
from depute.protocol.errors import InvalidParams, get_violations
from depute.protocol.models import TERMINAL_STATES, TaskState
from depute.protocol.tools import Tool
from depute.remote.errors import TaskError
from depute.remote.sleeping import describe_long_sleep
from depute.skills.export import arguments_for, get_parameters_schema, tool_names

ToolResponse = types.CallToolResult | types.InputRequiredResult
SESSION_HEADER = "mcp-session-id"
_CANCEL_TIMEOUT_SECONDS = 10.0
_DUPLICATE_CALL_NOTICE = (
    "This is the outcome of an earlier call with the same arguments, which you had not been given. "
    "Nothing was done a second time. If it is meant to be, call again."
)


@dataclass(frozen=True, slots=True)
class McpCaller:
    """An MCP client: its authenticated view of the network, and its state between requests."""

    network: Network
    memory: ClientStateStore
    command: Callable[..., str]
    """Formats its arguments as a `depute` command line that a person can copy."""
    console: str | None = None
    """The URL of the console, if there is one."""


def get_cancellation_key(context: ServerRequestContext[Any], request_id: object) -> str | None:
    """Return the key by which a later cancellation identifies this request, or None if it needs none.

    On HTTP before 2026-07-28, a cancellation is a separate request, which another replica may receive.
    """
    session = context.request and context.request.headers.get(SESSION_HEADER)
    cancels_separately = session and context.protocol_version not in MODERN_PROTOCOL_VERSIONS
    return compute_digest([session, request_id]) if cancels_separately else None


class ToolCallHandler:
    """Handles one `tools/call` request of `caller`."""

    def __init__(self, caller: McpCaller, context: ServerRequestContext[Any], params: types.CallToolRequestParams):
        self._caller, self._network, self._client_state = caller, caller.network, caller.memory
        self._context, self._params = context, params
        self._is_modern = context.protocol_version in MODERN_PROTOCOL_VERSIONS
        self._progress_counter = count(1)
        self._is_duplicate = False

    async def handle_request(self) -> ToolResponse:
        """Run the tool. A DeputeError becomes an error result. Raises MCPError if the tool does not exist."""
        name, arguments = self._params.name, self._params.arguments or {}
        try:
            if name in tool_list.BUILTIN_TOOLS:
                return await self._call_builtin_tool(_parse_arguments(tool_list.BUILTIN_TOOLS[name], arguments))
            return await self._call_skill(await self._find_tool(name), arguments)
        except DeputeError as error:
            return _build_error_result(str(error))

    async def _find_tool(self, name: str) -> Tool:
        tools = tool_names((await self._network.get_directory()).list_tools())
        if name not in tools and name not in (tools := tool_names(await self._network.tools())):
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {name[:200]}. {suggest_names(name, tools)}")
        return tools[name]

    async def _call_builtin_tool(self, request: tool_list.BuiltinTool) -> ToolResponse:
        if isinstance(request, tool_list.SearchTool):
            matches = await self._network.rank(request.need, limit=request.limit)
            descriptions = [_describe_tool(await self._network.tool(match.name)) for match in matches]
            return types.CallToolResult(content=[to_text_block(to_text(descriptions))])
        if isinstance(request, tool_list.CallTool):
            return await self._call_skill(await self._network.tool(request.skill), request.arguments)
        assert isinstance(request, tool_list.TaskTool)
        handle = await self._network.attach(request.task_id)
        if isinstance(request, tool_list.CancelTool):
            await handle.cancel()
            if handle.task.status.state is TaskState.CANCELED and not get_task_info(handle.task).effects:
                await self._client_state.remove_call(task_id=handle.id)
                return types.CallToolResult(content=[to_text_block(f"Task {handle.id} was canceled.")])
            return await self._build_result(handle, None)
        if isinstance(request, tool_list.AnswerTool) and not self._params.request_state:
            # Answer only questions: an external agent could treat a message as the authorization that it awaits.
            if question := next((wait for wait in _list_questions(handle) if wait.id == request.question_id), None):
                await handle.answer(request.answer, question)
            elif handle.waits:
                return await self._build_result(handle, None)
        return await self._wait_and_elicit(
            handle, None, request.wait_seconds if isinstance(request, tool_list.ResultTool) else None
        )

    async def _call_skill(self, tool: Tool, arguments: Json) -> ToolResponse:
        # The request state is a task id. It needs no signature, since the agent authorizes access to that task.
        if self._params.request_state:
            handle = await self._network.attach(self._params.request_state)
        else:
            with anyio.CancelScope(shield=True):  # cancellation requires the task id
                handle = await self._start_task(tool, arguments_for(tool, arguments))
        async with self._propagate_cancellation(handle):
            return await self._wait_and_elicit(handle, tool)

    async def _start_task(self, tool: Tool, arguments: Any) -> Handle[Any]:
        client_state, fingerprint = self._client_state, compute_canonical_digest(tool, arguments)
        options: Json = {"is_picked": True, "taint_labels": await client_state.get_taint_labels()}
        if not get_effect_policy(tool.effect).has_effect:
            return await self._network.start(tool.name, arguments, **options)
        if not (await (await self._network.get_directory()).find_skill(tool.name))[0].is_depute_agent:
            raise DeputeError(
                f"{tool.name} may have an effect and cannot require approval. Register its agent with a broker."
            )
        key, self._is_duplicate = await client_state.get_or_create_key(fingerprint)
        try:
            handle = await self._network.start(tool.name, arguments, key=key, **options)
        except InvalidParams as error:
            if self._is_duplicate and (task_id := await client_state.get_task_id(fingerprint)):
                return await self._network.attach(task_id)  # its arguments have another notation, such as 1.0 for 1
            if self._is_duplicate:
                raise DeputeError(f"{error} An equal call may have arrived. Repeat its exact arguments.") from error
            await client_state.remove_call(fingerprint=fingerprint)
            raise
        except Unreachable as error:
            raise DeputeError(f"{error} The same call may be sent again: it will not be done twice.") from error
        if (
            self._is_duplicate
            and handle.task.status.state is TaskState.CANCELED
            and not get_task_info(handle.task).effects
        ):
            await client_state.remove_call(fingerprint=fingerprint)  # a disconnect canceled it before any effect
            return await self._start_task(tool, arguments)
        await client_state.record_task(fingerprint, handle.id)
        return handle

    @asynccontextmanager
    async def _propagate_cancellation(self, handle: Handle[Any]) -> AsyncIterator[None]:
        cancellation_key = get_cancellation_key(self._context, self._context.request_id)
        try:
            if cancellation_key and not _has_ended(handle):
                await self._client_state.record_task(cancellation_key, handle.id)
            yield
        except anyio.get_cancelled_exc_class():
            if not cancellation_key:  # before 2026-07-28, a disconnect is not a cancellation
                with anyio.move_on_after(_CANCEL_TIMEOUT_SECONDS, shield=True), suppress(DeputeError):
                    await handle.cancel()
            raise
        except Unreachable as error:
            raise DeputeError(
                f"{error} Task {handle.id} may still be running. Collect it with depute_result."
            ) from error

    async def _wait_and_elicit(
        self, handle: Handle[Any], tool: Tool | None, wait_timeout: float | None = None
    ) -> ToolResponse:
        """Wait for a task, and elicit answers to its questions.

        With `wait_timeout`, in seconds, also wait for approvals.
        """
        responses, validation_error = dict(self._params.input_responses or {}), ""
        while True:
            await self._stream_progress(handle, wait_timeout)
            if not ((questions := _list_questions(handle)) and self._can_elicit()):
                return await self._build_result(handle, tool)
            question = next((wait for wait in questions if wait.id in responses), questions[0])
            form, message = ElicitationForm(question), f"{validation_error}{question.text}"
            if (response := responses.pop(question.id, None)) is None:
                if self._is_modern:
                    form_params = types.ElicitRequestFormParams(message=message, requested_schema=form.schema)
                    requests: types.InputRequests = {question.id: types.ElicitRequest(params=form_params)}
                    return types.InputRequiredResult(input_requests=requests, request_state=handle.id)
                with suppress(MCPError):
                    response = await self._context.session.elicit_form(message, form.schema, self._context.request_id)
            if not isinstance(response, types.ElicitResult) or response.action == "cancel":
                return await self._build_result(handle, tool)
            if response.action == "decline":
                await handle.cancel()
                return await self._build_result(handle, tool)
            try:
                await handle.answer(form.extract_answer(response.content), question)
                validation_error = ""
            except InvalidParams as error:
                validation_error = f"{error}\n"

    async def _stream_progress(self, handle: Handle[Any], wait_timeout: float | None) -> None:
        def should_respond() -> bool:
            return bool(_list_questions(handle) or (wait_timeout is None and describe_long_sleep(handle.task)))

        if _has_ended(handle) or should_respond():
            return
        with anyio.move_on_after(wait_timeout):
            async with aclosing(handle.stream(for_people=wait_timeout is not None)) as updates:
                async for update in updates:
                    if progress := update.text if update.state else isinstance(update.chunk, str) and update.chunk:
                        await self._record_taint_labels(handle)
                        await self._context.session.report_progress(
                            next(self._progress_counter), message=truncate_text(progress, 2000)
                        )
                    if should_respond():
                        return

    def _can_elicit(self) -> bool:
        session = self._context.session
        elicitation = session.client_capabilities and session.client_capabilities.elicitation
        return bool(
            elicitation and (elicitation.form or not elicitation.url) and (self._is_modern or session.can_send_request)
        )

    async def _record_taint_labels(self, handle: Handle[Any]) -> None:
        if labels := get_task_info(handle.task).taint_labels:
            await self._client_state.add_taint_labels(labels)

    async def _build_result(self, handle: Handle[Any], tool: Tool | None) -> types.CallToolResult:
        await self._record_taint_labels(handle)
        if not _has_ended(handle):
            # This is an error result, since any other result would have to match the tool's output schema.
            return _build_error_result(self._describe_pending_task(handle))
        if tool is None and (skill := get_task_info(handle.task).skill):
            with suppress(DeputeError):
                tool = await self._network.tool(skill)
        try:
            value = handle.result()
        except TaskError as error:
            result = _build_error_result(str(describe_call_failure(error, tool) if tool else error))
        else:
            has_file_schema = bool(tool and tool_list.returns_files(tool))
            has_data_schema = bool(tool and tool.output_schema is not None and not has_file_schema)
            value, files = split_attached_files(value) if has_data_schema else (value, [])
            is_listed = self._params.name not in tool_list.BUILTIN_TOOLS
            fields = (
                tool_list.build_structured_fields(tool, value, is_modern=self._is_modern) if tool and is_listed else {}
            )
            blocks = (
                to_attachment_blocks(value, files) if files else to_content_blocks(value, nested_files=has_file_schema)
            )
            if accompanying_text := handle.get_accompanying_text():
                blocks.append(to_text_block(accompanying_text))
            result = types.CallToolResult(content=blocks, **fields)
        if self._is_duplicate:
            result.content.append(to_text_block(_DUPLICATE_CALL_NOTICE))
        await anyio.lowlevel.checkpoint()  # keep the idempotency key if the client has disconnected
        await self._client_state.remove_call(task_id=handle.id)
        return result

    def _describe_pending_task(self, handle: Handle[Any]) -> str:
        lines = [f"Not done yet: task {handle.id} is {'waiting' if handle.waits else 'running'}. Do not call again."]
        if sleep_description := describe_long_sleep(handle.task):
            lines.append(sleep_description)
        for wait in handle.waits:
            if wait.kind == "question":
                schema = to_text(wait.answer_schema or {"type": "string"})
                lines.append(f"It asks: {wait.text}")
                lines.append(f"Ask the user, then use depute_answer with question_id {wait.id}. Its schema: {schema}")
            elif wait.digest:
                console = f", or in the console at {self._caller.console}" if self._caller.console else ""
                command = self._caller.command("approve", wait.task_id)
                lines.append(f"{wait.text} You cannot give it. Tell the user to approve with `{command}`{console}")
            else:
                lines.append(f"An external agent waits for authorization, which only the user can give: {wait.text}")
        return "\n".join([*lines, f"Collect the outcome with depute_result and task_id {handle.id}"])


def _parse_arguments(model: type[tool_list.BuiltinTool], arguments: Json) -> tool_list.BuiltinTool:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise InvalidParams.from_violations("Bad arguments", get_violations(error)) from None


def _describe_tool(tool: Tool) -> Json:
    return {
        "skill": tool.name,
        "description": tool.description,
        "effect": tool.effect,
        "schema": get_parameters_schema(tool),
    }


def _list_questions(handle: Handle[Any]) -> list[Wait]:
    return [wait for wait in handle.waits if wait.kind == "question"]


def _has_ended(handle: Handle[Any]) -> bool:
    return handle.task.status.state in TERMINAL_STATES


def _build_error_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[to_text_block(text)], is_error=True)
