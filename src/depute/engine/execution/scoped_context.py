"""The contexts in which code runs after its task has stopped: the replay that finds the compensations, and those."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from depute.engine.context import WaitCondition
from depute.engine.execution.eviction import is_only_waiting
from depute.engine.execution.finalization import cancel_function
from depute.engine.execution.state import ExecutionState
from depute.engine.execution.suspension import suspend_task
from depute.engine.invocation import SkillInvocation
from depute.engine.journal import current_execution
from depute.engine.log.events import COMPENSATION_SCOPE, JournalEntry, Lifecycle, TaskEvent, TaskOutcome
from depute.engine.replay.branches import Activity, BranchGroup, GroupState
from depute.engine.replay.compensations import CompensationRegistry
from depute.engine.replay.sequencer import ReplayContext

_STOP_GRACE_SECONDS = 2.0


class ScopedContext:
    """An `ExecutionContext` with its own branches and sequencer. Every other member is the stopped execution's."""

    def __init__(
        self, execution: ExecutionState, invocation: SkillInvocation, journal: Mapping[str, JournalEntry]
    ) -> None:
        self._execution, self.invocation = execution, invocation
        self.branches = BranchGroup(execution.header.id)
        self.is_stopping = False
        self.unfinished_calls = None
        self.stop_reason: str | None = None
        """Why the code must be stopped, as a sentence."""
        self.changed = asyncio.Event()
        """Set whenever the code ends, must be stopped, or enters or leaves an operation."""
        has_branch_paths = execution.header.version > 1
        replay = ReplayContext(
            journal, self.branches, execution.resources.clock, has_branch_paths, self._handle_mismatch
        )
        self.sequencer = self._root_sequencer = replay.create_root_sequencer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._execution, name)

    def as_execution(self) -> ExecutionState:
        """Return this object with the type that `__getattr__` gives it."""
        return cast(ExecutionState, self)

    def start_code(self, function: Callable[[], Awaitable[object]]) -> asyncio.Task[BaseException | None]:
        """Run `function` as the root branch. The result of the returned task is the exception that it raised."""

        async def await_function() -> None:
            await function()

        async def run_root_branch() -> BaseException | None:
            current_execution.set(self.as_execution())
            try:
                await self.branches.run_branch(await_function())
            except KeyboardInterrupt, GeneratorExit:
                raise
            except BaseException as error:
                return error
            finally:
                self.changed.set()
            return None

        return asyncio.create_task(run_root_branch())

    async def stop_code(self, task: asyncio.Task[Any]) -> None:
        """Cancel `task` and its operations, and abandon it if it does not end in time."""
        self.is_stopping = True
        cancel_function(task, self.branches)
        await asyncio.wait([task], timeout=_STOP_GRACE_SECONDS)

    def close(self, *, is_detached: bool) -> None:
        """Allow no further operation. If the task has left this process, never resume the code."""
        self.is_stopping = True
        if is_detached:
            self.branches.stop(GroupState.FROZEN)
        else:
            self.branches.state = GroupState.CLOSED

    def block(self, reason: str, entry: str | None = None) -> None:
        """Stop the code. A task that has stopped is never blocked."""
        self.stop_reason = self.stop_reason or reason
        self.changed.set()

    def count_map_items(self, *, total: int = 0, done: int = 0, failed: int = 0) -> None:
        """The task's progress is that of the skill's function."""

    def _handle_mismatch(self, _: object, entry: JournalEntry | None) -> None:
        if entry:
            self.block(f"The code has changed, and did not repeat the {entry.step.kind} `{entry.step.name}`.")


class ReplayOnlyContext(ScopedContext):
    """Delivers the results that the skill had received. Any other runtime call waits until it is canceled."""

    def __init__(self, execution: ExecutionState, invocation: SkillInvocation) -> None:
        journal = {
            key: entry
            for key, entry in execution.projection.journal.items()
            if entry.is_settled and (entry.abandoned or entry.raised or not entry.undelivered)
        }
        super().__init__(execution, invocation, journal)
        self.compensations = CompensationRegistry(execution.writer, is_after_stop=True)

    @property
    def is_parked(self) -> bool:
        """Whether the code only waits for runtime calls, so that it cannot advance once the replay has caught up."""
        return not self.branches.timer_count and all(
            branch.activity is not Activity.SKILL_CODE or branch.child_count for branch in self.branches.branches
        )

    async def acquire_permit(self) -> None:
        """Every call without an entry awaits this before it executes, so none does."""
        self.changed.set()
        await asyncio.Future()

    def handle_activity_change(self) -> None:
        self.changed.set()

    def append(self, event: TaskEvent) -> None:
        """The replay stores nothing but the compensations that the earlier run had no time to store."""

    def report_progress(self, parts: object) -> None:
        """The earlier run has reported it."""


class CompensationContext(ScopedContext):
    """Runs compensations one after another, until one of them has to be stopped."""

    def __init__(self, execution: ExecutionState, invocation: SkillInvocation) -> None:
        super().__init__(execution, invocation, execution.projection.journal)

    def enter_scope(self, compensation_key: str) -> None:
        """Journal the following calls under `compensation_key`."""
        self.sequencer = self._root_sequencer.create_step_sequencer(COMPENSATION_SCOPE + compensation_key)

    def append(self, event: TaskEvent) -> None:
        if isinstance(event, JournalEntry) and event.key.startswith(COMPENSATION_SCOPE):
            step = event.step
            if event.key.count("/") == 1 and not step.operation:
                step = step.model_copy(update={"operation": "compensation"})
            event = replace(event, step=step, limit_reached=None)  # a limit fails the compensation alone
        self._execution.append(event)

    def suspend[T](self, condition: WaitCondition, until: Awaitable[T]) -> Awaitable[T]:
        return suspend_task(self.as_execution(), condition, until)

    def request_stop(self, cause: TaskOutcome) -> None:
        """Stop the running compensation, whose wait has expired."""
        self.block(cause.text or "")

    async def acquire_permit(self) -> None:
        """The task has released its permit, so that a compensation never queues behind new work."""

    def report_progress(self, parts: Any) -> None:
        self._execution.status.publish_progress(parts)

    def handle_activity_change(self) -> None:
        if self._execution.status.conditions or self._execution.status.sleep:
            self.branches.call_when_idle(self._review_activity)

    def _review_activity(self) -> None:
        execution, is_waiting = self._execution, is_only_waiting(self.branches)
        if self.is_stopping:
            return
        execution.status.update_sleep(is_only_waiting=is_waiting)
        if is_waiting and execution.status.conditions and execution.projection.attempts_without_progress:
            execution.append(Lifecycle.ATTEMPTS_RESET)
