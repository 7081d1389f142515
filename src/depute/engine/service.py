"""`TaskService`: the engine's only entry point. Every binding calls these operations and adds nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from depute.auth.approvers import check_may_decide
from depute.auth.caller import Caller
from depute.engine.admission import AdmissionController
from depute.engine.commands import Command, CommandDispatcher
from depute.engine.jobs.maintenance import Maintenance
from depute.engine.jobs.push import PushNotifier
from depute.engine.journal import find_timer_owner
from depute.engine.log.events import ActionRequested, Lifecycle, StatusChanged
from depute.engine.log.reader import list_tasks
from depute.engine.log.reducer import reduce_events
from depute.engine.log.task_log import UNKNOWN_STATES, TaskLog
from depute.engine.log.views import build_reply, build_send_response, build_task, find_index_after_updates, iter_updates
from depute.engine.media_types import check_media_types
from depute.engine.messages import parse_call_options
from depute.engine.registry import TaskReference, TaskRegistry
from depute.engine.replay.branches import install_task_factory
from depute.engine.replay.timers import install_timer_hook
from depute.engine.resources import AdmissionMode, AgentResources
from depute.engine.schedules.scheduler import Scheduler
from depute.engine.shared_permits import SharedLimiter
from depute.engine.signals import SignalRouter
from depute.engine.streams import TaskStream
from depute.engine.task_catalog import TaskCatalog
from depute.engine.task_retry import EndedTask
from depute.errors import DeputeError
from depute.protocol.delegation import (
    ApprovalDecision,
    BudgetGrant,
    BudgetGrantRequest,
    StatusMetadata,
    TaskRetryRequest,
    derive_task_id,
    get_agent_name,
)
from depute.protocol.errors import (
    Forbidden,
    InvalidParams,
    TaskNotCancelable,
    TaskNotFound,
    Unavailable,
    UnsupportedOperation,
)
from depute.protocol.models import (
    INTERRUPTED_STATES,
    OPEN_STATES,
    SETTLED_STATES,
    TERMINAL_STATES,
    Event,
    Task,
    TaskState,
)
from depute.protocol.requests import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    ListTasksResponse,
    SendMessageConfiguration,
    SendMessageRequest,
    TaskRequest,
)
from depute.skills.skill import MessageHandler
from depute.storage.interfaces import TaskQuery
from depute.telemetry.metrics import MetricsSnapshot

_DEFAULT_CONFIGURATION = SendMessageConfiguration()
_CANCEL_TIMEOUT = 10.0
_FIRST_UPDATE_TIMEOUT = 2.0
_METRICS_TIMEOUT = 2.0
_FINAL_FLUSH_TIMEOUT = 1.0
_DRAIN_POLL_SECONDS = 0.02


class TaskService:
    """The A2A task operations of one agent, and its approval operations."""

    def __init__(self, resources: AgentResources) -> None:
        self.resources = resources
        self._registry = TaskRegistry(resources)
        self.push = PushNotifier(resources, self._registry)
        self.catalog = TaskCatalog(resources)
        self._admission = AdmissionController(resources, self._registry, self.push)
        self._commands = CommandDispatcher(resources, self._registry)
        self.signals = SignalRouter(resources, self._registry, self._commands)
        self._maintenance = Maintenance(resources, self._registry, self.push)
        self.audit_log = self._maintenance.audit_log
        self.scheduler = Scheduler(resources, self._registry, self._admission)
        self._background_loops: list[asyncio.Task[None]] = []

    # Lifecycle

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Resume the stored tasks, and do the periodic work for the length of the block."""
        install_task_factory()
        install_timer_hook(find_timer_owner)
        coordinator = self.resources.storage.coordinator
        serve_commands = coordinator.serve_commands(self._commands.handle_remote_command, self._registry.detach_all)
        self._background_loops = [asyncio.create_task(serve_commands)]
        for limiter in self.resources.limiters.values():
            if isinstance(limiter, SharedLimiter):
                self._background_loops.append(asyncio.create_task(limiter.run()))
        try:
            await self._maintenance.resume_orphaned_tasks()
            self._background_loops.append(asyncio.create_task(self._maintenance.run()))
            yield
        finally:
            await self.close()
            for loop in self._background_loops:
                loop.cancel()
            await asyncio.wait(self._background_loops)
            self.resources.threads.shutdown()
            self.resources.step_threads.shutdown()

    async def start_schedules(self) -> None:
        """Inside `run`, once the agent can delegate: store the changes to its schedules, and begin to fire them."""
        await self.scheduler.register()
        if self.resources.schedules:
            self._background_loops.append(asyncio.create_task(self.scheduler.run()))

    @property
    def is_healthy(self) -> bool:
        """False if a background loop has ended, so that the process should be restarted."""
        return not any(loop.done() for loop in self._background_loops)

    @property
    def open_task_count(self) -> int:
        """How many open tasks this process owns."""
        return self._registry.open_count

    def has_unsaved_events(self, task_id: str) -> bool:
        """Whether the task `task_id` is in memory and ahead of what its callers can see."""
        execution = self._registry.executions.get(task_id)
        return bool(execution and execution.writer.unsaved_count)

    def set_accepting_tasks(self, is_accepting: bool) -> None:
        """Pause or resume the admission of new tasks. Open tasks are not affected."""
        self.resources.admission_mode = AdmissionMode.ALL if is_accepting else AdmissionMode.NONE

    async def drain(self, timeout: float, *, accept_delegations: bool) -> None:
        """Reject new tasks, and give the running ones `timeout` seconds to end.

        Args:
            accept_delegations: For agents that stop together, and must finish each other's trees.
        """
        self.resources.admission_mode = AdmissionMode.DELEGATIONS if accept_delegations else AdmissionMode.NONE
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while any(execution.needs_drain for execution in self._registry.executions.values()):
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """Leave the open tasks to the next start. Their functions are never resumed, so no cleanup code runs."""
        self.resources.admission_mode = AdmissionMode.NONE
        executions = list(self._registry.executions.values())
        for execution in executions:
            if execution.projection.attempts_without_progress:
                execution.append(Lifecycle.ATTEMPTS_RESET)
        flushes = [execution.writer.flush() for execution in executions if execution.writer.unsaved_count]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINAL_FLUSH_TIMEOUT):
                await asyncio.gather(*flushes, return_exceptions=True)
        self.abandon_tasks()

    def abandon_tasks(self) -> None:
        """As `close`, but at once and without the unsaved events, like a crash."""
        self.resources.admission_mode = AdmissionMode.NONE
        self._registry.detach_all(
            f"{self.resources.name} is stopping. Its tasks resume when it restarts.", is_final=True
        )

    async def collect_metrics(self) -> MetricsSnapshot:
        """Return a metrics snapshot. The count of unknown outcomes is omitted if the store does not respond."""
        readings = MetricsSnapshot(self.resources.name, self.resources.meter, self._registry.classify_open_tasks())
        with suppress(TimeoutError, Unavailable):  # the other metrics matter most while the store is failing
            async with asyncio.timeout(_METRICS_TIMEOUT):
                readings.unknown_outcomes = await self.count_unknown_outcomes()
        return readings

    async def has_pending_notices(self) -> bool:
        """Whether this process still has a notice to deliver."""
        return self._maintenance.notices is not None and await self._maintenance.notices.has_jobs()

    async def list_open_task_ids(self, limit: int) -> list[str]:
        """Return up to `limit` open tasks, whichever replica owns them."""
        if executions := self._registry.executions:
            return list(executions)[:limit]
        # One query for all states, so that a task is not missed while it moves from one to another.
        heads, _ = await self.resources.storage.tasks.list_page(TaskQuery(states=[*OPEN_STATES], limit=limit))
        return [TaskLog.from_head(head).header.id for head in heads]

    async def count_unknown_outcomes(self) -> int:
        """Return the number of tasks whose unknown outcome has not been cleared."""
        _, count = await self.resources.storage.tasks.list_page(TaskQuery(states=[*UNKNOWN_STATES.values()], limit=1))
        return count

    # A2A operations

    async def send_message(self, caller: Caller, request: SendMessageRequest) -> Event:
        """Start or continue a task. Unless `return_immediately` is set, wait until it ends or needs input."""
        configuration, is_first = request.configuration or _DEFAULT_CONFIGURATION, not request.message.task_id
        task, _ = await self._accept_message(caller, request, configuration, not configuration.return_immediately)
        try:
            while task.log.stored_state not in SETTLED_STATES and not configuration.return_immediately:
                if task.log.header.chain and task.log.is_sleeping:  # the parent must stop its own execution timer
                    break
                await self._registry.wait_for_change(task, SETTLED_STATES)
        except Unavailable:
            pass  # an error would say that the call was not accepted, so the caller gets the task as it is
        if is_first and (reply := build_reply(task.log)):
            return Event(message=reply)
        # The caller has its own message, which may be large, so history is included only on request.
        return build_send_response(task.log, configuration.history_length or 0)

    async def send_streaming_message(self, caller: Caller, request: SendMessageRequest) -> TaskStream:
        """Start or continue a task, and stream its updates."""
        configuration, is_first = request.configuration or _DEFAULT_CONFIGURATION, not request.message.task_id
        task, index = await self._accept_message(caller, request, configuration, is_blocking=False)
        if is_first and isinstance(self.resources.get_skill(task.log.header.skill), MessageHandler):
            await self._wait_for_first_update(task, index)
        log = task.log
        if is_first and (reply := build_reply(log)):
            return TaskStream(self._registry, task, Event(message=reply), log.stored_count, SETTLED_STATES)
        index = index or log.stored_count
        snapshot = Event(task=build_task(log, configuration.history_length or 0, end=index))
        return TaskStream(self._registry, task, snapshot, index, SETTLED_STATES)

    async def subscribe(self, caller: Caller, request: TaskRequest, seen_count: int | None = None) -> TaskStream:
        """Stream a snapshot, and then the updates that follow the first `seen_count`, or else the future ones."""
        task = await self._registry.find_authorized(caller, request.id)
        log = task.log
        if log.stored_state in TERMINAL_STATES and seen_count is None:
            raise UnsupportedOperation(f"Task {request.id} is {log.stored_state.label}, so it cannot be subscribed to.")
        self._request_poll(task)
        index = log.stored_count if seen_count is None else find_index_after_updates(log, seen_count)
        return TaskStream(self._registry, task, Event(task=build_task(log, 0)), index, TERMINAL_STATES)

    async def get_task(self, caller: Caller, request: GetTaskRequest) -> Task:
        """Return a snapshot of the task. Raises TaskNotFound if it does not exist or `caller` may not see it."""
        task = await self._registry.find_authorized(caller, request.id)
        if task.is_evicted and Lifecycle.ATTEMPT_STARTED not in task.log.events:
            # No function has to be replayed, and the reload shows whether a deploy has changed the arguments.
            await self._commands.dispatch(task, Command(action="poll"))
        elif caller.kind != "agent" or task.is_evicted:  # a parent's poll must not keep a whole chain subscribed
            self._request_poll(task)
        return build_task(task.log, request.history_length)

    async def list_tasks(self, caller: Caller, request: ListTasksRequest) -> ListTasksResponse:
        """Return one page of the tasks that `caller` may see."""
        return await list_tasks(self.resources.storage.tasks, caller, request)

    async def cancel_task(self, caller: Caller, request: CancelTaskRequest) -> Task:
        """Wait up to `_CANCEL_TIMEOUT` for the work to stop. A task that is still stopping is returned as it is."""
        key = parse_call_options(request.metadata).key
        if key and request.id == derive_task_id(self.resources.name, caller.id, key):
            task, is_new = await self._admission.create_cancellation_tombstone(caller, request.id)
            if is_new or task.log.is_tombstone:
                return build_task(task.log, 0)
        else:
            task = await self._registry.find_authorized(caller, request.id, to_modify=True)
        if caller.kind != "agent":  # a parent's cancellation reaches a quarantined child, and runs nothing there
            _check_may_review(caller, task.log)
        await self._commands.dispatch(task, Command(action="cancel", actor=caller.id))
        limit = self.resources.clock.now() + timedelta(seconds=_CANCEL_TIMEOUT)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                while task.log.stored_state not in TERMINAL_STATES:
                    # A parent sends the key, and follows the compensations itself.
                    if task.log.is_compensating and (key or task.log.is_suspended_until(limit)):
                        break
                    await self._registry.wait_for_change(task)
        if (state := task.log.stored_state) in TERMINAL_STATES and state is not TaskState.CANCELED:
            raise TaskNotCancelable(f"Task {request.id} could not be stopped in time, and is {state.label}.")
        return build_task(task.log, 0)

    # Operations of the delegation extension

    async def decide_approval(
        self, caller: Caller, task_id: str, decision: ApprovalDecision, *, is_granted: bool
    ) -> Task:
        """Approve or deny a task. Repeating a decision changes nothing."""
        task = await self._registry.find_authorized(caller, task_id)
        if not caller.approver:  # the task's owner checks every person against the deployed policy
            check_may_decide(caller, task.log.header.approver_scopes)
        if decision.arguments and not is_granted:
            raise InvalidParams.from_violations("Nothing was decided", {"arguments": "A denial cannot have edits"})
        command = Command(
            action="approve" if is_granted else "deny",
            decision=decision,
            sender=caller.name,
            is_approver=caller.approver,
            scopes=sorted(caller.scopes),
        )
        await self._commands.dispatch(task, command, caller)
        return build_task(task.log, 0)

    async def grant_budget(self, caller: Caller, task_id: str, request: BudgetGrantRequest) -> BudgetGrant:
        """Grant a child more of its tree's delegations, as far as there are any."""
        task = await self._registry.lookup(task_id) if caller.id == f"agent:{get_agent_name(request.task_id)}" else None
        if task is None:
            raise TaskNotFound(f"There is no task {task_id}.")
        await self._commands.dispatch(task, Command(action="grant", grant_request=request))
        projection = task.execution.projection if task.execution else reduce_events(task.log.events)
        return BudgetGrant(task_id=request.task_id, total=projection.grants.get(request.task_id, 0))

    async def check_readable(self, caller: Caller | None, task_id: str) -> None:
        """Raise TaskNotFound unless the task exists and `caller` may read it. None stands for a signed URL."""
        if caller:
            await self._registry.find_authorized(caller, task_id)
        elif (task := await self._registry.lookup(task_id)) is None or task.log.is_tombstone:
            raise TaskNotFound(f"There is no task {task_id}.")

    async def list_unknown_outcomes(self, caller: Caller) -> ListTasksResponse:
        """List the tasks with an unknown outcome that have not been cleared, regardless of age."""
        return await list_tasks(
            self.resources.storage.tasks, caller, ListTasksRequest(page_size=100), only_unknown=True
        )

    async def clear_unknown_outcome(self, caller: Caller, task_id: str) -> Task:
        """Record that a person has investigated an unknown outcome."""
        log = (await self._find_as_approver(caller, task_id)).log
        metadata = log.get_last_status().metadata
        if log.stored_state not in TERMINAL_STATES or not (metadata and metadata.outcome_unknown):
            raise UnsupportedOperation(f"The outcome of task {task_id} is not unknown, so there is nothing to clear.")
        if not metadata.cleared_by:
            request = ActionRequested("clear", caller.id, self.resources.clock.now())
            log = await self._amend_metadata(log, metadata.model_copy(update={"cleared_by": caller.name}), request)
        return build_task(log, 0)

    async def retry_task(self, caller: Caller, task_id: str, request: TaskRetryRequest) -> Task:
        """Replay a blocked task again, or continue a failed one in a new task, and return the task that runs."""
        task = await self._registry.find_authorized(caller, task_id, to_resume=True)
        if (state := task.log.stored_state) not in TERMINAL_STATES:
            metadata = task.log.get_last_status().metadata
            if not (metadata and metadata.blocked):
                raise UnsupportedOperation(
                    f"Task {task_id} is {state.label}. Only a failed or blocked task is retried."
                )
            if (blocked_id := metadata.blocked.task_id) != task_id:
                raise UnsupportedOperation(f"Task {task_id} is blocked by its descendant. Retry {blocked_id} instead.")
            # Otherwise it changes nothing that a restart would not, so the root person may request it too.
            _check_may_review(caller, task.log)
            await self._commands.dispatch(task, Command(action="retry", actor=caller.id), caller)
            return build_task(task.log, 0)
        previous = EndedTask(task.log)
        if retried_as := previous.metadata.retried_as:
            return await self.get_task(caller, GetTaskRequest(id=retried_as, history_length=0))
        previous.check_retryable(self.resources, caller, request)
        successor = await self._admission.admit_retry(caller, previous)
        for _ in range(2):  # the store ignores an amendment that a concurrent clear has preceded
            log = (await self._registry.find_authorized(caller, task_id)).log
            if (metadata := log.get_last_status().metadata or StatusMetadata()).retried_as:
                break
            cleared_by = metadata.cleared_by or (caller.name if metadata.outcome_unknown else None)
            update = {"retried_as": successor.log.header.id, "cleared_by": cleared_by}
            await self._amend_metadata(log, metadata.model_copy(update=update))
        return build_task(successor.log, 0)

    async def _amend_metadata(self, log: TaskLog, metadata: StatusMetadata, *requests: ActionRequested) -> TaskLog:
        """Store `metadata` with the unchanged status of an ended task, and return the new log."""
        event = StatusChanged(log.get_last_status().status, metadata)
        log = TaskLog(log.header, [*log.events, *requests, event], log.stored_count, log.stored_state)
        await self.resources.storage.tasks.amend(log.build_record(event))
        log.stored_count = len(log.events)
        return log

    async def _accept_message(
        self, caller: Caller, request: SendMessageRequest, configuration: SendMessageConfiguration, is_blocking: bool
    ) -> tuple[TaskReference, int]:
        message = request.message
        if not message.task_id:
            return await self._admission.admit(caller, message, configuration, is_blocking=is_blocking)
        task = await self._registry.find_authorized(caller, message.task_id, to_modify=True)
        check_media_types(message, self.resources.get_skill(task.log.header.skill))
        if (webhook := configuration.task_push_notification_config) and task.log.stored_state not in TERMINAL_STATES:
            (await self.push.prepare_config(message.task_id, webhook, task.log.stored_count))()
        await self._commands.dispatch(task, Command(action="message", message=message, sender=caller.id), caller)
        return task, 0

    async def _wait_for_first_update(self, task: TaskReference, index: int) -> None:
        """A stream is either a task or a single message from its first event on, so that must be known first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_UPDATE_TIMEOUT):
                while task.log.stored_state not in TERMINAL_STATES and not any(
                    map(_needs_task, iter_updates(task.log, index, task.log.stored_count))
                ):
                    await self._registry.wait_for_change(task)

    async def _find_as_approver(self, caller: Caller, task_id: str) -> TaskReference:
        task = await self._registry.find_authorized(caller, task_id)
        check_may_decide(caller, None)
        return task

    def _request_poll(self, task: TaskReference) -> None:
        """Someone is reading a task whose children may have changed since they were last polled."""
        if task.execution:
            task.execution.status.request_poll()
            return
        is_suspended = task.log.stored_state in INTERRUPTED_STATES or task.log.is_sleeping
        if is_suspended and reduce_events(task.log.events).open_child_ids:
            self.resources.start_background_task(self._poll_children(TaskReference(task.log, None, task.is_evicted)))

    async def _poll_children(self, task: TaskReference) -> None:
        with suppress(DeputeError):  # it only hastens a poll
            if task.is_evicted:
                await self._maintenance.reloader.poll_children(task.log.header.id)
            else:
                await self._commands.dispatch(task, Command(action="poll"))


def _needs_task(update: Event) -> bool:
    """A queued task's bare transition to WORKING says nothing, so the response can still be a single message."""
    status = update.status_update.status if update.status_update else None
    return not (status and status.state is TaskState.WORKING and status.message is None)


def _check_may_review(caller: Caller, log: TaskLog) -> None:
    if not caller.approver and log.is_quarantined:
        raise Forbidden(f"Task {log.header.id} was restored from a backup, so only an approver may retry or cancel it.")
