"""The members of `Runtime` that are not journaled: the call's properties, files, progress and the thread bridge."""

import asyncio
import concurrent.futures
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any

from depute.auth.caller import Caller
from depute.engine.context import ExecutionContext
from depute.engine.messages import parse_scheduled_time
from depute.engine.operations.awaiting import AwaitChecker
from depute.engine.operations.compensation import get_active_context
from depute.engine.operations.files import read_file, stream_file
from depute.engine.operations.memory import Memory, State
from depute.engine.operations.step import StepRunner
from depute.engine.replay.branches import GroupState, TaskEvicted, current_branch
from depute.errors import DeputeError
from depute.protocol.files import File
from depute.protocol.models import Part
from depute.remote.file_transfer import save_chunks
from depute.remote.messages import to_json_data
from depute.skills.signature import Injected
from depute.thread_pool import block_current_thread


class RuntimeBase[ContextT, ResourcesT](Injected):
    """The base class of `Runtime`, which adds the journaled calls."""

    def __init__(self, execution: ExecutionContext, await_checker: AwaitChecker) -> None:
        self._function_context = execution
        self._await_checker = await_checker
        self._loop = asyncio.get_running_loop()
        self._step_runner: StepRunner | None = None

    @property
    def task_id(self) -> str:
        """The id of the running task."""
        return self._execution.header.id

    @property
    def call_id(self) -> str:
        """The id of the message that started the task."""
        return self._execution.invocation.request.message_id

    @property
    def idempotency_key(self) -> str:
        """A key for services that deduplicate requests. It is stable across replays.

        Inside a step it is that step's own key, which a retry of the failed step shares. Outside a step it is the
        task's key.
        """
        return self._get_step_runner().get_idempotency_key()

    @property
    def caller(self) -> Caller:
        """Who sent the call, and the person at the root of the tree."""
        header = self._execution.header
        kind, _, name = header.owner.partition(":")
        return Caller(kind, name, person=header.person)  # type: ignore[arg-type]

    @property
    def scheduled_time(self) -> datetime | None:
        """The tick for which a schedule started this task, in the schedule's time zone, or None for any other call.

        For a triggered schedule it is the time of the trigger.
        """
        return parse_scheduled_time(self._execution.invocation.request) if self.caller.kind == "schedule" else None

    @property
    def context(self) -> ContextT:
        """What the caller passed as `context=`. The caller chooses it freely, so it proves nothing."""
        context: ContextT = self._execution.invocation.context
        return context

    @property
    def state(self) -> State:
        """This caller's conversation with the agent."""
        return State(self._execution, self._await_checker)

    @property
    def store(self) -> Memory:
        """Long-term memory that is private to the caller."""
        return Memory(self._execution, self._await_checker)

    @property
    def config(self) -> Any:
        """The value of `Agent(config=...)`."""
        return self._execution.resources.config

    @property
    def resources(self) -> ResourcesT:
        """The value that `Agent(lifespan=...)` yielded in this process, or None if the agent has no lifespan."""
        resources: ResourcesT = self._execution.resources.lifespan_value
        return resources

    async def read(self, file: File) -> bytes:
        """Return a file's content, downloading it if it was sent as a URL.

        Raises:
            DeputeError: The download failed, exceeds `max_request_bytes`, or the URL has a private address that is
                not in `allow_hosts`. For a file that traveled by reference, the limit is at least 64 MiB.
        """
        return await read_file(self._execution, file)

    def stream_file(self, file: File) -> AsyncGenerator[bytes]:
        """Yield a file's content in chunks, without loading a large file into memory.

        Raises:
            DeputeError: As for `read`, except that only a download is limited, by `max_upload_bytes`.
        """
        return stream_file(self._execution, file, self._execution.resources.settings.max_upload_bytes)

    async def save_file(self, file: File, path: str | Path) -> Path:
        """Write the chunks of `stream_file` to `path`, and return it. On an error, `path` is left unchanged.

        Raises:
            OSError: `path` cannot be written.
        """
        async with aclosing(self.stream_file(file)) as chunks:
            return await save_chunks(chunks, path)

    def write(self, update: Any) -> None:
        """Stream a progress update, which is text or any JSON value. It may be called from any thread.

        Raises:
            InvalidParams: `update` has no JSON form.
        """
        parts = update if isinstance(update, str) else [Part(data=to_json_data(update, "The update"))]
        if self._is_on_loop():
            self._execution.report_progress(parts)
        else:
            self._check_not_detached()
            self._loop.call_soon_threadsafe(self._execution.report_progress, parts)

    def sync[T](self, awaitable: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine from a plain `def` and return its result, as in `runtime.sync(runtime.delegate(...))`.

        Raises:
            DeputeError: It was called from an `async def`.
        """
        if self._is_on_loop():
            awaitable.close()
            raise DeputeError("`runtime.sync` is for plain `def` skills. In an `async def`, use `await`.")
        group, parent = self._execution.branches, current_branch.get()
        if group.state in (GroupState.FROZEN, GroupState.EVICTED):
            awaitable.close()
            self._check_not_detached()
        # The calls of one thread are sequential, so they keep the path of the branch that started the thread.
        coroutine = group.run_branch(awaitable, parent.path if parent else "", parent)
        try:
            with current_branch.set(None):
                future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
            return future.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # which `except Exception` in the skill does not catch
        finally:
            self._check_not_detached()

    @property
    def _execution(self) -> ExecutionContext:
        return get_active_context(self._function_context)

    def _get_step_runner(self) -> StepRunner:
        if self._step_runner is None or self._step_runner.context is not self._execution:
            self._step_runner = StepRunner(self._execution)
        return self._step_runner

    def _check_not_detached(self) -> None:
        """Stop the calling thread if the task has left this process. After a freeze, no `finally` block may run."""
        state = self._execution.branches.state
        if state is GroupState.FROZEN:
            block_current_thread()
        if state is GroupState.EVICTED:
            raise TaskEvicted

    def _is_on_loop(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False
