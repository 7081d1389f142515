"""The synchronous client, for scripts and notebooks: the methods of `Network` and `Handle` without `await`."""

import atexit
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, overload

from anyio.from_thread import BlockingPortal, start_blocking_portal

from depute.client.handle import Handle
from depute.client.network import Arguments, Context, Network
from depute.client.openapi_request import OpenApiSource
from depute.client.person import Person
from depute.client.schedules import ScheduleListing
from depute.client.task_list import TaskList
from depute.planning.delegator import Answer
from depute.planning.tool_calls import Observation, ToolCall
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.choices import RecordedChoice
from depute.protocol.delegation import Wait
from depute.protocol.directory import Choice, DirectoryEntry, Match
from depute.protocol.external import ExternalAgentResponse, StdioCommand
from depute.protocol.files import File
from depute.protocol.models import Task, TaskState
from depute.protocol.schedules import ScheduleInfo
from depute.protocol.tools import Tool
from depute.remote.task_tree import TaskNode
from depute.remote.watchers.base import TaskUpdate
from depute.search.times import TimeBound
from depute.skills.export import Format
from depute.transport.limits import Limits

if TYPE_CHECKING:
    from pydantic_ai.models import Model


class _PortalClient:
    def __init__(self, portal: BlockingPortal) -> None:
        self._portal = portal

    def _call_async[**P, R](self, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run `function` on the portal's event loop, and block until it returns."""

        async def run() -> R:
            return await function(*args, **kwargs)

        return self._portal.call(run)

    def _iterate_async[T](self, items: AsyncGenerator[T]) -> Generator[T]:
        """Iterate over `items`, none of which is None, on the portal's event loop."""
        try:
            while (item := self._call_async(lambda: anext(items, None))) is not None:
                yield item
        finally:
            with suppress(RuntimeError):  # the portal has stopped, and its event loop has closed `items`
                self._call_async(items.aclose)


class SyncHandle[T](_PortalClient):
    """A blocking `Handle`. It runs the methods of `handle` on the event loop of `portal`."""

    def __init__(self, handle: Handle[T], portal: BlockingPortal) -> None:
        super().__init__(portal)
        self._handle = handle

    @property
    def task(self) -> Task:
        """See `Handle.task`."""
        return self._handle.task

    @property
    def id(self) -> str:
        """See `Handle.id`."""
        return self._handle.id

    @property
    def waits(self) -> list[Wait]:
        """See `Handle.waits`."""
        return self._handle.waits

    def stream(self, *, for_people: bool = False) -> Generator[TaskUpdate]:
        """See `Handle.stream`."""
        return self._iterate_async(self._handle.stream(for_people=for_people))

    def result(self) -> T:
        """See `Handle.result`."""
        return self._handle.result()

    def get_accompanying_text(self) -> str:
        """See `Handle.get_accompanying_text`."""
        return self._handle.get_accompanying_text()

    @property
    def edited_arguments(self) -> dict[str, Any] | None:
        """See `Handle.edited_arguments`."""
        return self._handle.edited_arguments

    def refresh(self) -> Task:
        """See `Handle.refresh`."""
        return self._call_async(self._handle.refresh)

    def wait(self, *, for_people: bool = False, timeout: float | None = None) -> T:
        """See `Handle.wait`."""
        return self._call_async(self._handle.wait, for_people=for_people, timeout=timeout)

    def answer(self, value: Any, question: Wait | None = None) -> None:
        """See `Handle.answer`."""
        self._call_async(self._handle.answer, value, question)

    def approve(
        self, wait: Wait | None = None, *, arguments: Mapping[str, Any] | None = None, comment: str | None = None
    ) -> Wait | None:
        """See `Handle.approve`."""
        return self._call_async(self._handle.approve, wait, arguments=arguments, comment=comment)

    def deny(self, wait: Wait | None = None, reason: str | None = None) -> None:
        """See `Handle.deny`."""
        self._call_async(self._handle.deny, wait, reason)

    def send_signal(self, name: str, value: Any = None, *, key: str | None = None) -> None:
        """See `Handle.send_signal`."""
        self._call_async(self._handle.send_signal, name, value, key=key)

    def cancel(self) -> Task:
        """See `Handle.cancel`."""
        return self._call_async(self._handle.cancel)

    def retry(self, *, repeat_unknown: bool = False) -> SyncHandle[T]:
        """See `Handle.retry`."""
        return SyncHandle(self._call_async(self._handle.retry, repeat_unknown=repeat_unknown), self._portal)


class BlockingNetwork(_PortalClient):
    """A blocking `Network`. It runs the methods of `network` on the event loop of `portal`, which the caller owns."""

    def __init__(self, network: Network, portal: BlockingPortal) -> None:
        super().__init__(portal)
        self.url = network.url
        self._network = network

    @overload
    def call[T](
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: type[T],
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> T: ...

    @overload
    def call(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: Any = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any: ...

    def call(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: Any = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """See `Network.call`."""
        options |= {"returns": returns, "key": key, "context": context, "conversation": conversation}
        return self._call_async(lambda: self._network.call(skill, arguments, timeout=timeout, **options))

    @overload
    def start[T](
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: type[T],
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
        **options: Any,
    ) -> SyncHandle[T]: ...

    @overload
    def start(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: Any = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
        **options: Any,
    ) -> SyncHandle[Any]: ...

    def start(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        returns: Any = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
        **options: Any,
    ) -> SyncHandle[Any]:
        """See `Network.start`."""
        options |= {
            "returns": returns,
            "key": key,
            "context": context,
            "conversation": conversation,
            "start_at": start_at,
        }
        return SyncHandle(self._call_async(lambda: self._network.start(skill, arguments, **options)), self._portal)

    def attach(self, task_id: str, *, returns: Any = None) -> SyncHandle[Any]:
        """See `Network.attach`."""
        return SyncHandle(self._call_async(self._network.attach, task_id, returns=returns), self._portal)

    @overload
    def tools(self, format: None = None) -> list[Tool]: ...

    @overload
    def tools(self, format: Format) -> list[Json]: ...

    def tools(self, format: Format | None = None) -> list[Tool] | list[Json]:
        """See `Network.tools`."""

        async def list_tools() -> list[Tool] | list[Json]:
            return await self._network.tools(format)

        return self._call_async(list_tools)

    def rank(
        self,
        need: str,
        *,
        arguments: Any = None,
        limit: int = 5,
        only_pure: bool = False,
        min_confidence: float | None = None,
    ) -> list[Match]:
        """See `Network.rank`."""
        rank = self._network.rank
        return self._call_async(
            rank, need, arguments=arguments, limit=limit, only_pure=only_pure, min_confidence=min_confidence
        )

    def choose(self, need: str, arguments: Any = None, *, min_confidence: float | None = None) -> Choice:
        """See `Network.choose`."""
        return self._call_async(self._network.choose, need, arguments, min_confidence=min_confidence)

    def record_choice(self, need: str, skill: str | Match) -> RecordedChoice:
        """See `Network.record_choice`."""
        return self._call_async(self._network.record_choice, need, skill)

    def list_choices(self) -> list[RecordedChoice]:
        """See `Network.list_choices`."""
        return self._call_async(self._network.list_choices)

    def delete_choices(self, choice_id: str | None = None, *, caller: str | None = None) -> int:
        """See `Network.delete_choices`."""
        return self._call_async(self._network.delete_choices, choice_id, caller=caller)

    def ask(
        self,
        request: str,
        *,
        model: "str | Model | None" = None,  # noqa: UP037 (unquoted, it would break `inspect.signature`)
        person: Person | None = None,
        after: Answer | None = None,
        context: Context = None,
        **options: Any,
    ) -> Answer:
        """See `Network.ask`."""
        return self._call_async(
            self._network.ask, request, model=model, person=person, after=after, context=context, **options
        )

    def execute(
        self,
        tool_call: Any,
        *,
        person: Person | None = None,
        tools: Iterable[Tool] | None = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
    ) -> Json:
        """See `Network.execute`."""
        return self._call_async(
            self._network.execute,
            tool_call,
            person=person,
            tools=tools,
            key=key,
            context=context,
            conversation=conversation,
        )

    def observe(
        self,
        call: ToolCall,
        *,
        person: Person | None = None,
        tools: Iterable[Tool] | None = None,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
    ) -> Observation:
        """See `Network.observe`."""
        return self._call_async(
            self._network.observe, call, person=person, tools=tools, key=key, context=context, conversation=conversation
        )

    def agents(self) -> list[DirectoryEntry]:
        """See `Network.agents`."""
        return self._call_async(self._network.agents)

    def cards(self) -> list[AgentCard]:
        """See `Network.cards`."""
        return self._call_async(self._network.cards)

    def tool(self, name: str) -> Tool:
        """See `Network.tool`."""
        return self._call_async(self._network.tool, name)

    def tasks(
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
        """See `Network.tasks`."""
        return self._call_async(
            self._network.tasks,
            agent,
            state=state,
            search=search,
            skill=skill,
            caller=caller,
            key=key,
            since=since,
            until=until,
            roots_only=roots_only,
            blocked_only=blocked_only,
            limit=limit,
        )

    def unknown_outcomes(self, agent: str | None = None) -> TaskList:
        """See `Network.unknown_outcomes`."""
        return self._call_async(self._network.unknown_outcomes, agent)

    def clear(self, task_id: str) -> Task:
        """See `Network.clear`."""
        return self._call_async(self._network.clear, task_id)

    def schedules(self, agent: str | None = None) -> ScheduleListing:
        """See `Network.schedules`."""
        return self._call_async(self._network.schedules, agent)

    def pause_schedule(self, name: str) -> ScheduleInfo:
        """See `Network.pause_schedule`."""
        return self._call_async(self._network.pause_schedule, name)

    def resume_schedule(self, name: str) -> ScheduleInfo:
        """See `Network.resume_schedule`."""
        return self._call_async(self._network.resume_schedule, name)

    def trigger_schedule(self, name: str) -> SyncHandle[Any]:
        """See `Network.trigger_schedule`."""
        return SyncHandle(self._call_async(self._network.trigger_schedule, name), self._portal)

    def retry(self, task_id: str, *, repeat_unknown: bool = False, returns: Any = None) -> SyncHandle[Any]:
        """See `Network.retry`."""
        handle = self._call_async(self._network.retry, task_id, repeat_unknown=repeat_unknown, returns=returns)
        return SyncHandle(handle, self._portal)

    def tree(self, task_id: str) -> TaskNode:
        """See `Network.tree`."""
        return self._call_async(self._network.tree, task_id)

    def stream_file(self, file: File, *, task_id: str | None = None) -> Generator[bytes]:
        """See `Network.stream_file`."""
        return self._iterate_async(self._network.stream_file(file, task_id=task_id))

    def save_file(self, file: File, path: str | Path, *, task_id: str | None = None) -> Path:
        """See `Network.save_file`."""
        return self._call_async(self._network.save_file, file, path, task_id=task_id)

    def register(
        self, source: OpenApiSource | StdioCommand, *, openapi: bool = False, **options: Any
    ) -> ExternalAgentResponse:
        """See `Network.register`."""
        return self._call_async(self._network.register, source, openapi=openapi, **options)

    def unregister(self, name: str) -> None:
        """See `Network.unregister`."""
        self._call_async(self._network.unregister, name)

    def close(self) -> None:
        """See `Network.close`."""
        self._call_async(self._network.close)


class SyncNetwork(BlockingNetwork):
    """A blocking `Network`, with its own event loop on a background thread. Its handles are `SyncHandle` objects.

    Args:
        url: The server's URL. By default `DEPUTE_URL`, or else the local server that uses `data`.
        token: The bearer token. By default `DEPUTE_TOKEN`, or else the local user's token in `data`.
        data: A local server's data directory. By default `DEPUTE_DATA`, or else `.depute`.
        limits: The timeouts and response size limits.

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
    ) -> None:
        network = Network(url, token=token, data=data, limits=limits)
        self._exit_stack = ExitStack()
        super().__init__(network, self._exit_stack.enter_context(start_blocking_portal()))
        self._exit_stack.callback(super().close)
        atexit.register(self.close)  # scripts often omit `with`

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        atexit.unregister(self.close)
        self._exit_stack.__exit__(error_type, error, traceback)  # after an interrupt, this cancels the call in flight

    def close(self) -> None:
        """Close the connections, and stop the event loop's thread."""
        self.__exit__(None, None, None)
