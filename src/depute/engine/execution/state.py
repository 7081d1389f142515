"""What the modules of this package may read and do to a `TaskExecution`."""

from typing import Protocol

from depute.engine.context import ExecutionContext
from depute.engine.execution.phase import Phase
from depute.engine.execution.status import StatusPublisher
from depute.engine.log.events import TaskOutcome
from depute.engine.permits import ConcurrencyPermit


class ExecutionState(ExecutionContext, Protocol):
    """A `TaskExecution` with a read-only phase, as `suspension` and `finalization` see it."""

    status: StatusPublisher
    is_review_scheduled: bool
    was_evicted: bool
    """The earlier run was evicted, so it had no step in flight."""

    @property
    def phase(self) -> Phase:
        """The lifecycle phase."""

    @property
    def permit(self) -> ConcurrencyPermit | None:
        """The concurrency permit, if the skill has a `concurrency` limit."""

    @property
    def pin_count(self) -> int:
        """The number of open `prevent_eviction` blocks."""

    @property
    def was_stopped_in_replay(self) -> bool:
        """`is_replay_incomplete` at the stop request. The cancellation then withdraws the undelivered entries."""

    @property
    def stop_cause(self) -> TaskOutcome | None:
        """The outcome that a cancellation, a timeout or an expiry has requested."""

    @property
    def has_function_run(self) -> bool:
        """Whether the function was called, in this run or an earlier one."""

    @property
    def has_running_step(self) -> bool:
        """Whether a `runtime.step` is in flight."""

    @property
    def is_suspended(self) -> bool:
        """Whether the task sleeps, or has a wait condition and runs no step."""

    def request_stop(self, cause: TaskOutcome) -> None:
        """Cancel the function. If it returns nevertheless, its own outcome stands."""

    def terminate(self, outcome: TaskOutcome) -> None:
        """End the task without waiting for its function."""

    def cancel_first_save(self) -> None:
        """Cancel the timer that stores a task which has not been saved yet."""
