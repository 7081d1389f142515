"""`depute replay --check`: replays an open task's journal against the current code, and executes nothing new."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, cast

from depute.engine.execution.function_executor import FunctionExecutor
from depute.engine.execution.phase import Phase
from depute.engine.execution.proxy import ProxySkill
from depute.engine.execution.task_execution import InvocationSource, TaskExecution
from depute.engine.invocation import SkillInvocation
from depute.engine.journal import find_timer_owner
from depute.engine.log.events import TaskOutcome
from depute.engine.log.task_log import TaskLog
from depute.engine.recovery import resume_task
from depute.engine.replay.branches import GroupState, install_task_factory
from depute.engine.replay.timers import install_timer_hook
from depute.engine.resources import AgentResources
from depute.errors import DeputeError
from depute.protocol.errors import Unavailable
from depute.settings import Settings
from depute.skills.skill import Skill
from depute.storage.interfaces import Storage, StoredTask
from depute.transport.ssrf import SsrfPolicy

_TIMEOUT_SECONDS = 30.0


class ReplayCheckResult(NamedTuple):
    """The result of checking one task."""

    task_id: str
    skill: str | None
    status: Literal["fits", "blocked", "unchecked"]
    entry: str | None = None
    """For a blocked task, the journal entry that the code does not fit."""
    reason: str | None = None
    """Why the task is blocked or unchecked, or which part of a task that fits was not checked."""


class _DownloadRefused(BaseException):
    """Unwinds a skill that reads a file that is not inline. `except Exception` does not catch it."""


class _NoBlobs:
    def __getattr__(self, name: str) -> NoReturn:
        raise _DownloadRefused


class _NoDownloads(SsrfPolicy):
    def stream_content(self, *_: Any, **__: Any) -> NoReturn:
        raise _DownloadRefused


class _NoStore:
    """Replaces each storage interface. Its methods are never called: writers are sealed, and no call is executed."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse_call(*_: object) -> NoReturn:
            raise RuntimeError(f"a replay check called the storage method {name}")

        return refuse_call


class _DryRunResources(AgentResources):
    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        (task := asyncio.create_task(coroutine)).cancel()  # before its first line runs
        return task


class _DryRunExecution(TaskExecution):
    """Recovers a task as a server would, and stops before its last journaled result reaches the skill."""

    def __init__(self, resources: AgentResources, log: TaskLog) -> None:
        super().__init__(resources, log, lambda _: None)
        self.writer.is_sealed = True
        self.projection.attempts_without_progress = 0  # so that it starts without the crash-loop isolation
        self.result: asyncio.Future[ReplayCheckResult] = self._loop.create_future()

    def start(self, source: InvocationSource, *, is_blocking: bool = False) -> None:
        if not isinstance(source, SkillInvocation) or isinstance(source.skill, ProxySkill):
            return self._report_fit()
        # A function that has not started may still need its approval.
        if not (self.projection.has_started and self.sequencer.is_replaying):
            return self._report_fit()
        self.invocation, self.phase = source, Phase.RUNNING
        self.sequencer.on_caught_up = self._report_fit
        return self._start_task(self._replay_function())

    def terminate(self, outcome: TaskOutcome) -> None:
        self._report_fit()  # it ends without a replay, under any code

    def block(self, reason: str, entry: str | None = None) -> None:
        self.report_result("blocked", reason, entry)

    def report_result(
        self, status: Literal["fits", "blocked", "unchecked"], reason: str | None, entry: str | None = None
    ) -> None:
        """Set the result, unless there is one, and run no more of the skill's code."""
        if not self.result.done():
            self.result.set_result(ReplayCheckResult(self.header.id, self.header.skill, status, entry, reason))
            self.branches.state = GroupState.FROZEN

    def _report_fit(self) -> None:
        note = "The calls inside a step that has not ended were not checked, because no step is run."
        self.report_result("fits", note if self.projection.has_open_step else None)

    async def _replay_function(self) -> None:
        try:
            await FunctionExecutor().execute(self)
        except _DownloadRefused:
            self.report_result("unchecked", "The skill downloads a file outside a step, and the check sends nothing.")
        except (Exception, SystemExit) as error:
            self.report_result("unchecked", f"The replay raised {type(error).__name__}.")


class ReplayChecker:
    """Checks the tasks of the agent `name`. Create it on the event loop that runs the checks."""

    def __init__(
        self, name: str, skills: Mapping[str, Skill], config: Any, settings: Settings, lifespan_value: Any
    ) -> None:
        install_task_factory()
        install_timer_hook(find_timer_owner)
        no_store = cast(Any, _NoStore())
        storage = Storage(no_store, no_store, no_store, no_store, blobs=cast(Any, _NoBlobs()), audit=no_store)
        self._resources = _DryRunResources(
            name, skills, config, settings, storage, lifespan_value=lifespan_value, is_dry_run=True
        )
        self._resources.ssrf_policy = _NoDownloads("")

    async def check_task(self, task_id: str, stored: StoredTask) -> ReplayCheckResult:
        """Return whether the current code would block the task `task_id`, which is stored as `stored`."""
        try:
            execution = _DryRunExecution(self._resources, TaskLog.from_stored(stored))
        except DeputeError as error:
            return ReplayCheckResult(task_id, None, "unchecked", reason=str(error))
        execution.projection.quarantine = None  # the question is whether the code fits after the review
        resume_task(execution, asyncio.Lock())
        await asyncio.wait([execution.result], timeout=_TIMEOUT_SECONDS)
        execution.report_result("unchecked", f"The replay did not reach its last entry within {_TIMEOUT_SECONDS:g} s.")
        execution.writer.close(Unavailable("The check has ended."))
        return execution.result.result()
