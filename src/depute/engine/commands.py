"""Commands for an existing task, such as an answer or a cancellation. Any replica accepts them."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic_core import from_json, to_json

from depute.auth.approvers import check_may_decide
from depute.auth.caller import Caller
from depute.engine.context import DecisionRequest
from depute.engine.execution.phase import Phase
from depute.engine.execution.task_execution import RESUME_TIMEOUT, TaskExecution
from depute.engine.log.events import ActionRequested, MessageReceived, SignalReceived
from depute.engine.log.reader import read_new_events
from depute.engine.log.reducer import reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.messages import parse_call_options
from depute.engine.operations.approval import is_own_approval
from depute.engine.operations.approval_decisions import is_repeated_request
from depute.engine.operations.signal import accept_signal, is_awaiting_signal, is_repeated_signal
from depute.engine.registry import TaskReference, TaskRegistry
from depute.engine.replay.branches import GroupState
from depute.engine.resources import AgentResources
from depute.protocol.approvals import AnswerRecord
from depute.protocol.base import Model
from depute.protocol.delegation import Approval, ApprovalDecision, BudgetGrantRequest
from depute.protocol.errors import (
    InvalidParams,
    LimitReached,
    ProtocolError,
    TaskNotCancelable,
    TaskNotFound,
    TooLarge,
    Unavailable,
    UnsupportedOperation,
    parse_error,
)
from depute.protocol.models import TERMINAL_STATES, Message, TaskState

MAX_MESSAGES = 1000


class Command(Model):
    """Each is idempotent. The sender was authorized, except against the approval policy, which the owner applies."""

    action: Literal["message", "approve", "deny", "cancel", "poll", "retry", "grant", "signal"]
    message: Message | None = None
    decision: ApprovalDecision | None = None
    grant_request: BudgetGrantRequest | None = None
    signal: SignalReceived | None = None
    actor: str = ""
    """For a cancellation or a retry, the `Caller.id` that the audit log records."""
    sender: str = ""
    """The name of the person who decides, or the id of the caller who sends a message."""
    is_approver: bool = False
    scopes: list[str] | None = None
    """With `is_approver`, the rights of the person who decides."""


class CommandDispatcher:
    """Routes a command to the replica that owns its task, and applies it there."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry) -> None:
        self._storage = resources.storage
        self._registry = registry

    async def dispatch(self, task: TaskReference, command: Command, caller: Caller | None = None) -> None:
        """Apply a command at the task's owner. On return, its effect is durable and in `task.log`."""
        task_id = task.log.header.id
        if (task.execution or task.is_evicted) and (current := await self._registry.lookup(task_id, reload=True)):
            task.log, task.execution, task.is_evicted = current.log, current.execution, current.is_evicted
        if task.execution and caller:
            header = task.log.header
            header.assertion = caller.renew_assertion(header.person, header.assertion)
        if task.execution or task.log.stored_state in TERMINAL_STATES:
            return await self._apply_command(task, command)
        self._registry.check_not_closed()
        if rejection := await self._storage.coordinator.send_command(task_id, command.to_json()):
            raise parse_error(from_json(rejection))
        await read_new_events(self._storage.tasks, task.log)
        return None

    async def handle_remote_command(self, task_id: str, command: bytes) -> bytes:
        """Apply a command from another replica. The response is empty, or the encoded rejection."""
        task = await self._registry.lookup(task_id, reload=True)
        try:
            if task is None:
                raise TaskNotFound(f"There is no task {task_id}.")
            if task.execution is None and task.log.stored_state not in TERMINAL_STATES:
                raise Unavailable("The task is moving to another replica. Try again in a moment.")
            await self._apply_command(task, Command.model_validate_json(command))
        except ProtocolError as error:
            return to_json(error.to_rpc())
        return b""

    async def _apply_command(self, task: TaskReference, command: Command) -> None:
        if command.action != "retry":
            return await _apply_command(task, command)
        if (execution := task.execution) and execution.phase is Phase.BLOCKED:
            is_quarantined = execution.projection.quarantine is not None
            has_unfinished_effect = execution.has_function_run and not execution.header.policy.is_replayable
            if execution.has_running_step or (has_unfinished_effect and not is_quarantined):
                raise UnsupportedOperation(
                    f"Task {execution.header.id} cannot be replayed now, because that would interrupt its effect."
                )
            execution.append(ActionRequested("retry", command.actor, execution.resources.clock.now()))
            if is_quarantined:
                execution.status.set_blocked(None)
            await asyncio.shield(execution.restart(GroupState.FROZEN))
            if current := await self._registry.lookup(execution.header.id, reload=True):
                task.log, task.execution, task.is_evicted = current.log, current.execution, current.is_evicted
                await _apply_command(task, Command(action="poll"))
        return None


async def _apply_command(task: TaskReference, command: Command) -> None:
    execution = task.execution
    if execution and not execution.writer.is_sealed:
        with execution.prevent_eviction():
            await _apply_to_open_task(execution, command)
            _check_not_detached(execution)
            await execution.writer.flush()
        return
    if execution:  # the response depends on the terminal state, which must be durable first
        _check_not_detached(execution)
        await execution.writer.flush()
    _apply_to_ended_task(task.log, command)


def _check_not_detached(execution: TaskExecution) -> None:
    if execution.is_restarting:
        raise Unavailable(f"Task {execution.header.id} is being restarted. Try again in a moment.")
    if reason := execution.writer.closed_reason:
        raise Unavailable(str(reason))


async def _apply_to_open_task(execution: TaskExecution, command: Command) -> None:
    if command.message:
        if not _is_repeated_message(execution.writer.log, execution.projection.messages, command.message):
            await _deliver_message(execution, command.message, command.sender)
    elif command.decision:
        request = _build_decision_request(command, command.decision)
        if not _is_repeated_decision(execution.writer.log, execution.status.approval, request):
            await _decide_approval(execution, request)
    elif command.signal:
        await _deliver_signal(execution, command.signal)
    elif command.grant_request:
        with suppress(LimitReached):  # the child reads its grant from the response
            if not execution.is_stopping or execution.status.is_compensating:
                await execution.budget.extend_grant(command.grant_request)
    elif command.action == "cancel":
        # A parent that no longer needs a pure child is routine.
        is_routine = command.actor.startswith("agent:") and not execution.header.policy.has_effect
        if not (execution.is_stopping or is_routine):
            execution.append(ActionRequested("cancel", command.actor, execution.resources.clock.now()))
        execution.cancel()
    else:
        execution.status.request_poll()


def _apply_to_ended_task(log: TaskLog, command: Command) -> None:
    task_id, metadata = log.header.id, log.get_last_status().metadata
    if command.message and not _is_repeated_message(log, reduce_events(log.events).messages, command.message):
        raise UnsupportedOperation(f"Task {task_id} has ended, and takes no more messages.")
    if command.decision:
        request = _build_decision_request(command, command.decision)
        if not _is_repeated_decision(log, metadata.approval if metadata else None, request):
            raise UnsupportedOperation(f"Task {task_id} has ended, so there is nothing to decide.")
    if command.signal and not is_repeated_signal(reduce_events(log.events).signals, command.signal):
        hint = f" Send them to its retry, {metadata.retried_as}." if metadata and metadata.retried_as else ""
        raise UnsupportedOperation(f"Task {task_id} has ended, and takes no more signals.{hint}")
    if command.action == "cancel":
        raise TaskNotCancelable(f"Task {task_id} is {log.stored_state.label} already.")


def _build_decision_request(command: Command, decision: ApprovalDecision) -> DecisionRequest:
    caller = Caller("person", command.sender, command.is_approver, frozenset(command.scopes or ()))
    return DecisionRequest(caller, command.action == "approve", decision)


def _is_repeated_decision(log: TaskLog, approval: Approval | None, request: DecisionRequest) -> bool:
    """Raises UnsupportedOperation if `request` contradicts `approval`, or has an edit or a comment that came late."""
    if approval is None:
        return False
    check_may_decide(request.caller, log.header.approver_scopes)
    decision = request.decision
    has_additions = decision.arguments or (request.is_granted and request.comment)
    if approval.granted == request.is_granted and (
        (approval.digest == decision.digest and not has_additions)
        or is_repeated_request(reduce_events(log.events).decisions, approval.digest, request)
    ):
        return True
    verb = "approved" if approval.granted else "denied"
    raise UnsupportedOperation(f"{approval.by} has {verb} {log.header.id} already.")


async def _decide_approval(execution: TaskExecution, request: DecisionRequest) -> None:
    task_id = execution.header.id
    if execution.is_stopping:
        raise UnsupportedOperation(f"Task {task_id} is ending, so there is nothing to decide.")
    waits = execution.projection.waits.values()
    if (wait := next((wait for wait in waits if is_own_approval(wait, task_id)), None)) is None:
        raise UnsupportedOperation(f"Task {task_id} has no pending approval of its own.")
    await execution.respond(wait, request)


def _is_repeated_message(log: TaskLog, messages: list[Message], message: Message) -> bool:
    header = log.header
    if message.context_id and message.context_id != header.context_id:
        raise InvalidParams.from_violations(
            "Bad parameters", {"message.contextId": f"It does not match that of task {header.id}"}
        )
    message.context_id = header.context_id
    return any((earlier.message_id, earlier.parts) == (message.message_id, message.parts) for earlier in messages[1:])


async def _deliver_message(execution: TaskExecution, message: Message, sender: str) -> None:
    projection, options = execution.projection, parse_call_options(message.metadata)
    if len(projection.messages) > MAX_MESSAGES:
        raise TooLarge(f"A task takes at most {MAX_MESSAGES} messages.")
    waits = projection.waits
    questions = [wait for wait in waits.values() if wait.kind == "question" and options.question_id in (None, wait.id)]
    if len(questions) == 1:
        execution.add_taint_labels(options.taint_labels)
        now = execution.resources.clock.now()
        answer = AnswerRecord(question_id=questions[0].id, message_id=message.message_id, by=sender, at=now)
        if options.answered_by and sender.startswith("agent:"):
            answer.by, answer.via = options.answered_by, sender
        await execution.respond(questions[0], MessageReceived(message, answer))
    elif questions:
        listed = ", ".join(f"{wait.id} ({wait.text})" for wait in questions)
        raise InvalidParams.from_violations("Several questions are open", {"answers": f"Say which: {listed}"})
    elif execution.writer.log.stored_state is TaskState.AUTH_REQUIRED and options.question_id in (None, *waits):
        execution.append(MessageReceived(message))  # A2A requires accepting it, but a "yes" approves nothing
    else:
        raise UnsupportedOperation(f"Task {execution.header.id} has no such open question.")


async def _deliver_signal(execution: TaskExecution, signal: SignalReceived) -> None:
    def has_replay_reached_wait() -> bool:
        """Only the running function knows the type that the value must have."""
        inbox = execution.projection.signals
        is_awaited = inbox and signal.name in inbox.open_waits.values()
        return not is_awaited or execution.phase is Phase.BLOCKED or is_awaiting_signal(execution, signal.name)

    await execution.status.wait_for_conditions(has_replay_reached_wait, RESUME_TIMEOUT)
    _check_not_detached(execution)
    if is_repeated_signal(execution.projection.signals, signal):
        return
    if execution.is_stopping and not execution.status.is_compensating:
        raise UnsupportedOperation(f"Task {execution.header.id} is ending, and takes no more signals.")
    accept_signal(execution, signal)
