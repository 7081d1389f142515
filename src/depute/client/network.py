"""The asynchronous client: finds skills, calls them and tracks their tasks."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload
from urllib.parse import quote

from pydantic import BaseModel

from depute.client.access import ServerAccess
from depute.client.delegator import NetworkDelegator
from depute.client.files import prepare_arguments, stream_file
from depute.client.handle import Handle, StillRunning
from depute.client.openapi_request import OpenApiSource, build_openapi_request
from depute.client.origins import GatewayDirectory, OriginDiagnosingTransport
from depute.client.person import Person
from depute.client.schedules import ScheduleListing, apply_schedule_action, list_schedules
from depute.client.task_list import TaskList, list_tasks
from depute.client.tool_executor import ToolExecutor
from depute.errors import DeputeError, SetupError, Unreachable
from depute.planning.delegator import Answer
from depute.planning.loop import load_model, run_loop
from depute.planning.tool_calls import Observation, ToolCall, parse_tool_call
from depute.protocol.base import Json
from depute.protocol.card import CARD_PATH, AgentCard
from depute.protocol.choices import RecordChoiceRequest, RecordedChoice
from depute.protocol.delegation import CallOptions, TaintLabel, get_task_info
from depute.protocol.directory import Choice, DirectoryEntry, Match, RankingRequest
from depute.protocol.errors import parse_params, parse_response
from depute.protocol.external import ExternalAgentRequest, ExternalAgentResponse, StdioCommand
from depute.protocol.files import File
from depute.protocol.models import Task, TaskState
from depute.protocol.schedules import ScheduleInfo
from depute.protocol.tools import Tool
from depute.ranking.selection import select_best_match
from depute.remote.agent_client import AgentClient
from depute.remote.directory import AgentDirectory, BrokerDirectory, SingleAgentDirectory
from depute.remote.failover import call_with_failover
from depute.remote.file_transfer import save_chunks
from depute.remote.messages import build_data_message, to_json_data
from depute.remote.task_tree import TaskNode, fetch_task_tree
from depute.remote.watchers.factory import create_task_watcher
from depute.retry import call_with_retry
from depute.search.requests import parse_search_request
from depute.search.times import TimeBound
from depute.skills.export import Format, export
from depute.telemetry import spans, tracing
from depute.times import validate_time
from depute.transport.connection_errors import ConnectionSetupFailed
from depute.transport.connections import ConnectionPool
from depute.transport.discovery import discover_card
from depute.transport.http import HttpClient, NotFound
from depute.transport.limits import Limits

if TYPE_CHECKING:
    from pydantic_ai.models import Model

Arguments = Mapping[str, Any] | BaseModel | str | None
Context = Mapping[str, Any] | BaseModel | None


class Network:
    """A client for a broker and its agents, or for any single A2A agent. It connects on first use.

    Every method that contacts a server raises `Unreachable` if the connection fails, and `ProtocolError` if the
    server rejects the request.

    Args:
        url: The server's URL. By default `DEPUTE_URL`, or else the local server that uses `data`.
        token: The bearer token. By default `DEPUTE_TOKEN`, or else the local user's token in `data`.
        data: A local server's data directory. By default `DEPUTE_DATA`, or else `.depute`.
        limits: The timeouts and response size limits.
        directory: For a server that embeds a client: a directory with its own connections and credentials. With
            it, `token`, `data` and the environment are ignored, and `close` leaves the connections open.

    Raises:
        SetupError: No URL is available, or the URL or the token is malformed.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        data: str | Path | None = None,
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
        directory: AgentDirectory | None = None,
    ) -> None:
        self._access = ServerAccess(url or "", "") if directory else ServerAccess.resolve(url, token, data)
        self.url = self._access.url
        self._limits = limits
        self._directory = directory
        self._owns_directory = directory is None
        self._connect_lock = asyncio.Lock()
        self._unresolved_keys: dict[str, tuple[str, Any]] = {}
        self._executor = ToolExecutor(self, self._unresolved_keys)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. A later call reconnects."""
        if self._directory and self._owns_directory:
            await self._directory.http.close()
            self._directory = None

    @overload
    async def call[T](
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: type[T],
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        timeout: float | None = None,
    ) -> T: ...

    @overload
    async def call(self, skill: str | Match, arguments: Arguments = None, **options: Any) -> Any: ...

    async def call(
        self, skill: str | Match, arguments: Arguments = None, *, timeout: float | None = None, **options: Any
    ) -> Any:
        """Call a skill, and return its result.

        Args:
            skill: A name of the form `agent.skill`, or a result of `choose` or `rank`.
            arguments: A mapping or a model. A string is sent as text.
            timeout: The maximum wait in seconds. It does not limit the task.
            **options: The options of `start`.

        Raises:
            TaskError: The task ended without completing, or waits for a person (`NeedsPerson`).
            StillRunning: `timeout` expired. It is a `TimeoutError`.
            UnknownSkill: No skill has that name.
            InvalidParams: The arguments are invalid, so nothing ran.
        """
        # With a timeout the send must not block, because the timeout error has to include the task's id.
        if timeout is None:
            handle = await self._send_call(skill, arguments, block=True, **options)
            return handle.result() if handle.waits else await handle.wait()
        start_time = time.monotonic()
        try:
            handle = await asyncio.wait_for(self.start(skill, arguments, **options), max(timeout, self._limits.connect))
        except TimeoutError:
            raise StillRunning("The agent has not returned a task id yet. The task may be running.") from None
        return handle.result() if handle.waits else await handle.wait(timeout=start_time + timeout - time.monotonic())

    @overload
    async def start[T](
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: type[T],
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
    ) -> Handle[T]: ...

    @overload
    async def start(self, skill: str | Match, arguments: Arguments = None, **options: Any) -> Handle[Any]: ...

    async def start(self, skill: str | Match, arguments: Arguments = None, **options: Any) -> Handle[Any]:
        """Start a task, and return its handle once the agent has stored it.

        Args:
            skill: A name of the form `agent.skill`, or a result of `choose` or `rank`.
            arguments: A mapping or a model. A string is sent as text.
            returns: The type to validate the result as.
            key: An idempotency key. Calls by one caller with the same key are one task.
            context: Read-only data for every skill in the task's tree.
            conversation: The `context_id` of an earlier task, to continue its conversation.
            start_at: The skill does not start before this time, which must have a time zone. An approval is
                requested immediately. Until then the task takes no memory, and can be canceled.
            is_picked: For a custom planning loop: a model selected the skill.
            taint_labels: For a custom planning loop: the taint labels of what that model has read.

        Raises:
            UnknownSkill: No skill has that name.
            InvalidParams: The arguments are invalid, so nothing ran.
            DeputeError: `start_at` is invalid, or the agent does not support it. Nothing was sent.
            TypeError: An option is unknown.
        """
        return await self._send_call(skill, arguments, block=False, **options)

    async def attach(self, task_id: str, *, returns: Any = None) -> Handle[Any]:
        """Return a handle on the existing task `task_id`, whose result is validated as `returns`.

        Raises:
            TaskNotFound: The task does not exist, or the caller may not read it.
        """
        directory = await self.get_directory()
        client = await directory.find_task_owner(task_id.strip())
        task = await client.get_task(task_id.strip())
        tool = client.endpoint.tools.get((get_task_info(task).skill or "").partition(".")[2])
        watcher = create_task_watcher(client, self._limits.patience)
        watcher.apply_snapshot(task)
        return self._create_handle(watcher, directory.find_task_owner, tool, returns)

    async def rank(
        self,
        need: str,
        *,
        arguments: Any = None,
        limit: int = 5,
        only_pure: bool = False,
        min_confidence: float | None = None,
    ) -> list[Match]:
        """Return the skills that are up and that the caller may use, best first.

        Args:
            need: A description of the work.
            arguments: If given, only skills that accept these arguments are returned.
            limit: The maximum number of matches.
            only_pure: Return only skills without effects.
            min_confidence: Matches below this confidence are `uncertain`. The default is 0.8.

        Raises:
            InvalidParams: An argument is invalid.
        """
        data = to_json_data(arguments, "The arguments")
        options = {"limit": limit, "only_pure": only_pure, "min_confidence": min_confidence}
        query = parse_params(RankingRequest, {"text": need, "arguments": data, **options})
        return await (await self.get_directory()).rank_skills(query)

    async def choose(self, need: str, arguments: Any = None, *, min_confidence: float | None = None) -> Choice:
        """Return the pure skill that best matches `need` and accepts `arguments`. Other skills must be called by
        name.

        Raises:
            NoChoice: No skill reaches `min_confidence`, which is as for `rank`. Its subclass `TooClose` means that
                several compete. Both have the `candidates`.
        """
        matches = await self.rank(need, arguments=arguments, only_pure=True, min_confidence=min_confidence)
        return select_best_match(need, matches, with_arguments=arguments is not None)

    async def record_choice(self, need: str, skill: str | Match) -> RecordedChoice:
        """Record that `skill` is the right one for `need`, which affects only this caller's later rankings.

        A broker stores the choice. Without one, it lasts until `close`.

        Raises:
            InvalidParams: `need` is blank or too long.
            UnknownSkill: No skill has that name.
        """
        name = skill if isinstance(skill, str) else skill.name
        request = parse_params(RecordChoiceRequest, {"need": need, "skill": name})
        return await (await self.get_directory()).record_choice(request)

    async def list_choices(self) -> list[RecordedChoice]:
        """Return the choices that this caller recorded, and those that agents recorded for it, oldest first."""
        return await (await self.get_directory()).list_choices()

    async def delete_choices(self, choice_id: str | None = None, *, caller: str | None = None) -> int:
        """Delete the recorded choice `choice_id`, or all choices if it is None. Return the number deleted.

        Args:
            caller: For an approver: delete all choices of this caller, such as `person:ada`, instead.
        """
        return await (await self.get_directory()).delete_choices(choice_id, caller)

    async def ask(
        self,
        request: str,
        *,
        model: "str | Model | None" = None,  # noqa: UP037 (unquoted, it would break `inspect.signature`)
        person: Person | None = None,
        after: Answer | None = None,
        context: Context = None,
        **options: Any,
    ) -> Answer:
        """Fulfill a natural-language request by selecting and calling skills, and return the answer.

        Args:
            request: The request's text.
            model: A Pydantic AI model or its name. Without one, the chooser selects the skill.
            person: Handles progress, questions and approvals.
            after: An earlier answer, to continue its conversation.
            context: Read-only data for every skill that is called.
            **options: Only with a model: `model_url`, `provider_tools`, `max_turns` and `max_tokens`.

        Raises:
            NeedsAnswer: The loop has a question that `person` does not answer.
            NeedsPerson: A task waits for input that `person` does not handle.
            NoChoice: Without a model, no skill matches.
            ModelFailed: A model request failed.
            SetupError: The model or its options are invalid.
        """
        if options and model is None:
            raise SetupError(f"{', '.join(options)} can only be given with a model.")
        taint_labels = after.taint_labels if after else ()
        delegator = NetworkDelegator(self, person or Person(), taint_labels, context, self._unresolved_keys)
        loaded_model = await asyncio.to_thread(load_model, model, **options) if model else None
        await self.get_directory()  # tracing starts with the connection
        with spans.trace_ask():
            answer = await run_loop(delegator, request, loaded_model, after.history if after else ())
        answer.taint_labels = sorted(delegator.taint_labels)
        return answer

    async def execute(self, tool_call: Any, **options: Any) -> Json:
        """Run a model's tool call, and return the tool result in the same provider's format.

        A failure, or a wait for a person, is returned as a tool result too.

        Args:
            tool_call: An OpenAI, Anthropic, Gemini or MCP tool call.
            person: Handles questions and approvals.
            tools: The only tools that may be called. By default, all.
            key: The idempotency key. By default it is derived from the call's id.
            context: Read-only data for every skill in the task's tree.
            conversation: The `context_id` of an earlier task, to continue its conversation.
        """
        call, write_result = parse_tool_call(tool_call)
        return write_result(call, await self.observe(call, **options))

    async def observe(self, call: ToolCall, **options: Any) -> Observation:
        """As `execute`, with `call` and its result in provider-neutral form."""
        return await self._executor.execute_call(call, **options)

    async def agents(self) -> list[DirectoryEntry]:
        """Return each agent's card and whether it is `up`, sorted by name."""
        return [client.endpoint.listing for client in await self._list_clients()]

    async def cards(self) -> list[AgentCard]:
        """Return each agent's card, sorted by name."""
        return [client.card for client in await self._list_clients()]

    async def tool(self, name: str) -> Tool:
        """Return the skill `name`, of the form `agent.skill`, or raise `UnknownSkill`."""
        return (await (await self.get_directory()).find_skill(name))[1]

    @overload
    async def tools(self, format: None = None) -> list[Tool]: ...

    @overload
    async def tools(self, format: Format) -> list[Json]: ...

    async def tools(self, format: Format | None = None) -> list[Tool] | list[Json]:
        """Return every skill as a `Tool` or, with `format`, as a tool definition for that provider's API."""
        tools = [tool for client in await self._list_clients() for tool in client.endpoint.tools.values()]
        return tools if format is None else export(tools, format)

    async def tasks(
        self,
        agent: str | None = None,
        *,
        state: TaskState | None = None,
        search: str | None = None,
        skill: str | None = None,
        caller: str | None = None,
        key: str | None = None,
        since: TimeBound | None = None,
        until: TimeBound | None = None,
        roots_only: bool = False,
        blocked_only: bool = False,
        limit: int = 50,
    ) -> TaskList:
        """Return the newest tasks that match all the filters, and an error for each agent whose tasks may be missing
        or out of date. An approver gets all callers' tasks, and any other caller its own.

        Args:
            agent: List only this agent's tasks.
            state: List only tasks in this state.
            search: Words that must all occur in the task's id, skill, idempotency key or arguments.
            skill: `agent.skill`, or the name of a skill of any agent.
            caller: The name of the person or agent that sent the call.
            key: The idempotency key.
            since: The earliest time of the last status: a datetime, a date, a timedelta before now, or text such as
                `2h`, `yesterday` or `2027-01-31 14:30`. Without an offset it is local time.
            until: The end of that range, exclusive. A date includes its whole day.
            roots_only: Leave out the tasks that another task delegated.
            blocked_only: List only the tasks that are blocked, or that wait for a blocked descendant.
            limit: The maximum number of tasks.

        Raises:
            InvalidParams: A filter is invalid.
            UnknownSkill: No agent has the name `agent`.
        """
        filters: Json = {"agent": agent, "states": state and [state], "search": search, "skill": skill, "key": key}
        filters |= {"caller": caller, "since": since, "until": until}
        request = parse_search_request(filters | {"roots_only": roots_only, "blocked_only": blocked_only})
        return await list_tasks(await self.get_directory(), request, limit)

    async def unknown_outcomes(self, agent: str | None = None) -> TaskList:
        """As `tasks`, for tasks of any age whose outcome is unknown and not cleared."""
        request = parse_search_request({"agent": agent, "unknown_only": True})
        return await list_tasks(await self.get_directory(), request, sys.maxsize)

    async def clear(self, task_id: str) -> Task:
        """Record that the unknown outcome of `task_id` was investigated, and return the task. Needs an approver's
        token.
        """
        client = await (await self.get_directory()).find_task_owner(task_id.strip())
        return await call_with_retry(lambda: client.post_task_action(task_id.strip(), "clear"), self._limits.patience)

    async def schedules(self, agent: str | None = None) -> ScheduleListing:
        """Return the schedules of `agent` or of all agents, and each agent's error. Needs an approver's token."""
        return await list_schedules(await self._list_clients(agent))

    async def pause_schedule(self, name: str) -> ScheduleInfo:
        """Drop the ticks of the schedule `name` (`agent.schedule`) until it is resumed. Needs an approver's token."""
        return await apply_schedule_action(await self.get_directory(), name, "pause")

    async def resume_schedule(self, name: str) -> ScheduleInfo:
        """Resume the schedule `name` at its next tick. Needs an approver's token."""
        return await apply_schedule_action(await self.get_directory(), name, "resume")

    async def trigger_schedule(self, name: str) -> Handle[Any]:
        """Start a task of the schedule `name` now, even if it is paused. Needs an approver's token.

        Raises:
            ProtocolError: The schedule does not exist, or its last task is open and it allows no overlap.
        """
        schedule = await apply_schedule_action(await self.get_directory(), name, "trigger")
        return await self.attach(schedule.last_task_id or "")

    async def retry(self, task_id: str, *, repeat_unknown: bool = False, returns: Any = None) -> Handle[Any]:
        """Resume the failed or blocked task `task_id` as `Handle.retry` does. `returns` is as for `attach`."""
        return await (await self.attach(task_id, returns=returns)).retry(repeat_unknown=repeat_unknown)

    async def tree(self, task_id: str) -> TaskNode:
        """Return the task `task_id` with all its descendants, or raise `TaskNotFound`."""
        return await fetch_task_tree(await self.get_directory(), (await self.attach(task_id)).task)

    async def stream_file(self, file: File, *, task_id: str | None = None) -> AsyncGenerator[bytes]:
        """Yield the content of `file` in chunks. A large result is downloaded from its agent, and verified.

        Args:
            file: A file from a result, or from the arguments of an approval.
            task_id: For a file in an approval: the `task_id` of the wait.

        Raises:
            TaskNotFound: The task was deleted, or the caller may not read it.
            DeputeError: The file is at another URL, which has a private address or cannot be downloaded.
        """
        async with aclosing(stream_file(await self.get_directory(), file, task_id)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def save_file(self, file: File, path: str | Path, *, task_id: str | None = None) -> Path:
        """Write the chunks of `stream_file` to `path`, and return it. On an error, `path` is left unchanged.

        Raises:
            OSError: `path` cannot be written.
        """
        async with aclosing(self.stream_file(file, task_id=task_id)) as chunks:
            return await save_chunks(chunks, path)

    async def register(
        self, source: OpenApiSource | StdioCommand, *, openapi: bool = False, **options: Any
    ) -> ExternalAgentResponse:
        """Register an external agent with the broker, and return the registration.

        Args:
            source: The agent's URL, its card, another network's URL, or the command that runs an MCP server.
            openapi: Whether `source` is the OpenAPI document of a REST service, as for `Agent.from_openapi`.
            **options: The options of `depute register`, such as `name` and `bearer`.

        Raises:
            InvalidParams: An option is invalid.
            DeputeError: The server is not a broker.
        """
        if isinstance(source, StdioCommand):
            application = parse_params(ExternalAgentRequest, options | {"command": source})
        elif openapi:
            application = build_openapi_request(source, options)
        else:
            application = parse_params(
                ExternalAgentRequest, options | {"url" if isinstance(source, str) else "card": source}
            )
        broker = await self._get_broker_directory()
        registration = parse_response(
            ExternalAgentResponse, await broker.request_json("POST", "/outside", application.to_json())
        )
        await broker.refresh(registration.name)
        return registration

    async def unregister(self, name: str) -> None:
        """Remove the external agent `name` and its credentials.

        Raises:
            DeputeError: The server is not a broker, or the agent is unknown or has open tasks.
        """
        broker = await self._get_broker_directory()
        await broker.request_json("DELETE", f"/outside/{quote(name.strip(), safe='')}")
        broker.remove_agent(name.strip())

    async def get_directory(self) -> AgentDirectory:
        """Return the directory of agents, connecting first if necessary."""
        if self._directory is None:
            async with self._connect_lock:
                self._directory = self._directory or await self._open_directory()
        return self._directory

    async def _get_broker_directory(self) -> BrokerDirectory:
        if not isinstance(directory := await self.get_directory(), BrokerDirectory):
            raise DeputeError(f"{self.url} is one agent. Only a broker registers external agents: see `depute up`.")
        return directory

    async def _list_clients(self, agent: str | None = None) -> list[AgentClient]:
        directory = await self.get_directory()
        if agent:
            return [await directory.find_agent(agent)]
        await directory.refresh()
        return [client for _, client in sorted(directory.clients.items())]

    async def _send_call(
        self,
        skill: str | Match,
        arguments: Arguments,
        *,
        block: bool,
        returns: Any = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
        is_picked: bool = False,
        taint_labels: Sequence[TaintLabel] = (),
        message_id: str | None = None,
        **unknown_options: Any,
    ) -> Handle[Any]:
        if unknown_options:
            raise TypeError(f"A call has no option {', '.join(unknown_options)}. The skill's arguments go in one dict.")
        if start_at is not None:
            start_at = validate_time("start_at", start_at, datetime.now(UTC))
        directory = await self.get_directory()

        async def send_to_skill(name: str, retry_timeout: float) -> Handle[Any]:
            client, tool = await directory.find_skill(name)
            if start_at and not client.supports_delayed_start:
                raise DeputeError(
                    f"{client.name} does not support start_at, and would start {name} immediately. Upgrade its Depute "
                    "or, if it is an external agent, register it with a broker."
                )
            call_options = None
            if client.is_depute_agent:
                fields = {"key": key, "start_at": start_at, "context": context and to_json_data(context, "The context")}
                fields |= {"picked": is_picked or isinstance(skill, Match) or None, "marks": list(taint_labels) or None}
                call_options = parse_params(CallOptions, fields | {"only_pure": isinstance(skill, Choice) or None})
            elif isinstance(skill, Match) and tool.effect != "pure":
                raise DeputeError(f"{name} may have an effect, so a ranking cannot pick it. Call it by its name.")
            elif key is not None:
                raise DeputeError(
                    f"{client.name} does not support idempotency keys. Register it with a broker, which does."
                )
            watcher = create_task_watcher(client, self._limits.patience)
            with spans.trace_outgoing_call(tool.agent, tool.name):
                data = await prepare_arguments(directory, client, tool.name, arguments, call_options, message_id)
                message = build_data_message(tool, data, call_options, conversation)
                message.message_id = message_id or message.message_id
                await watcher.send(message, block=block, retry_timeout=retry_timeout)
            return self._create_handle(watcher, directory.find_task_owner, tool, returns)

        return await call_with_failover(skill, send_to_skill, self._limits.patience)

    def _create_handle(self, *arguments: Any) -> Handle[Any]:
        return Handle(*arguments)

    async def _open_directory(self) -> AgentDirectory:
        tracing.configure_tracing("depute-client")
        pool = ConnectionPool(self._limits, proxy_scope=self._access.proxy_scope)
        http = HttpClient(self._limits, OriginDiagnosingTransport(pool, self._access))
        credentials = self._access.get_auth_headers
        try:
            card = (await discover_card(http, self.url, await credentials(self.url))).parse()
        except NotFound:  # a broker has no card of its own
            return GatewayDirectory(http, self.url, credentials, lambda _: credentials)
        except BaseException as error:
            await http.close()
            if isinstance(error, Unreachable):
                if isinstance(error, ConnectionSetupFailed):
                    hint = ""
                elif error.sent and self.url.startswith("http://"):  # a TLS port closes a plain connection
                    hint = " If the server has --tls-cert, use https://. Otherwise check that it is running."
                else:
                    hint = " Start it with `depute up`, or give another --url."
                raise Unreachable(f"{str(error).replace(CARD_PATH, '')}{hint}", sent=False) from error
            raise
        return SingleAgentDirectory(http, credentials, DirectoryEntry(name=card.name, card=card, up=True))
