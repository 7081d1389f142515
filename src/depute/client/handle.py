"""The caller's handle on one task."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Literal

from pydantic_core import to_jsonable_python

from depute.errors import DeputeError
from depute.protocol.delegation import (
    ApprovalDecision,
    CallOptions,
    TaskRetryRequest,
    Wait,
    get_edited_arguments,
    get_task_info,
    get_waits,
)
from depute.protocol.errors import InvalidParams, TaskNotCancelable, parse_params
from depute.protocol.models import TERMINAL_STATES, Task, generate_id
from depute.protocol.signals import SignalRequest
from depute.protocol.tools import Tool
from depute.remote.agent_client import AgentClient
from depute.remote.messages import build_answer_message, to_json_data
from depute.remote.results import get_accompanying_text, get_result_shape, get_task_result
from depute.remote.watchers.base import TaskUpdate, TaskWatcher
from depute.remote.watchers.factory import create_task_watcher
from depute.retry import call_with_retry

_UNBLOCK_TIMEOUT = 2.0


class StillRunning(DeputeError, TimeoutError):
    """The caller's timeout expired. The task was not canceled."""


class Handle[T]:
    """A task whose result has the type `T`. `Network.start` and `Network.attach` return one.

    A method that contacts the agent raises `Unreachable` once the retry timeout (`Limits.patience`) expires, and
    `ProtocolError` if the agent rejects the request.
    """

    def __init__(
        self,
        watcher: TaskWatcher,
        find_task_owner: Callable[[str], Awaitable[AgentClient]],
        tool: Tool | None,
        returns: Any,
    ) -> None:
        self._watcher = watcher
        self._find_task_owner = find_task_owner
        self._tool = tool
        self._returns = returns
        self._resolved_wait_ids: set[str] = set()
        """The ids of the waits that this handle resolved. The root task may still list them briefly."""

    @property
    def task(self) -> Task:
        """The task as last received."""
        return self._watcher.task

    @property
    def id(self) -> str:
        """The task's id, which `Network.attach` accepts."""
        return self.task.id

    @property
    def waits(self) -> list[Wait]:
        """The pending questions and approvals of this task and its descendants."""
        return [wait for wait in get_waits(self.task) if wait.id not in self._resolved_wait_ids]

    @property
    def edited_arguments(self) -> dict[str, Any] | None:
        """All the arguments that the task runs with, as JSON data, if an approver edited them. Otherwise None."""
        return get_edited_arguments(self.task)

    async def refresh(self) -> Task:
        """Read the task from its agent, and return it."""
        await self._watcher.refresh()
        return self.task

    def stream(self, *, for_people: bool = False) -> AsyncGenerator[TaskUpdate]:
        """Yield each update once, until the task ends or waits for a person.

        Args:
            for_people: Continue through waits that someone else will resolve, until the task ends.
        """
        return self._watcher.stream_updates(_is_terminal if for_people else self._is_terminal_or_waiting)

    async def wait(self, *, for_people: bool = False, timeout: float | None = None) -> T:
        """Wait for the task, and return its result.

        Args:
            for_people: Continue through waits that someone else will resolve.
            timeout: The maximum wait in seconds. It does not limit the task.

        Raises:
            TaskError: The task ended without completing or, unless `for_people`, waits for a person
                (`NeedsPerson`).
            StillRunning: `timeout` expired. It is a `TimeoutError`.
            InvalidAgentResponse: The result does not match the `returns` type.
        """
        if not _is_terminal(self.task):
            try:
                async with asyncio.timeout(timeout):
                    if self.waits and not for_people:  # someone else may have resolved them since
                        await self.refresh()
                    await self._watcher.wait_until(_is_terminal if for_people else self._is_terminal_or_waiting)
            except TimeoutError:
                raise StillRunning(
                    f"Task {self.id} is still {self.task.status.state.label}; it was not canceled."
                ) from None
        return self.result()

    def result(self) -> T:
        """Return the result of the task as last received, without a request.

        Raises:
            TaskError: The task has not completed.
            InvalidAgentResponse: The result does not match the `returns` type.
        """
        result: T = get_task_result(self.task, get_result_shape(self._tool), self._returns)
        return result

    def get_accompanying_text(self) -> str:
        """Return the text that the agent sent beside the result and that `result()` leaves out, or "".

        Raises the same errors as `result()`.
        """
        result = self.result()
        value = to_jsonable_python(result, bytes_mode="base64") if self._returns else result
        return get_accompanying_text(self.task, value)

    async def answer(self, value: Any, question: Wait | None = None) -> None:
        """Answer a question.

        Args:
            value: Text, JSON data, a model or a `File`.
            question: One of `waits`; by default, the only question. An external agent's authorization wait works
                too.

        Raises:
            InvalidParams: `value` does not match the question's schema.
            DeputeError: `question` is omitted, and the task has no question or several.
        """
        question = question or await self._get_single_wait("question")
        is_depute_agent = self._watcher.client.is_depute_agent
        options = CallOptions(question_id=question.id) if is_depute_agent and question.kind == "question" else None
        await self._watcher.send(build_answer_message(self.task, value, options), block=False)
        if is_depute_agent:
            self._resolved_wait_ids.add(question.id)

    async def approve(
        self, wait: Wait | None = None, *, arguments: Mapping[str, Any] | None = None, comment: str | None = None
    ) -> Wait | None:
        """Approve an action, for the arguments shown in its wait only.

        It requires the scopes that the skill's `ApprovalPolicy` names, or else an approver's token.

        Args:
            wait: One of `waits`; by default, the only approval.
            arguments: New values for the policy's `editable` fields. An edit voids the earlier approvals.
            comment: Up to 2,000 characters, which are kept with the approval.

        Returns:
            The approval request if it still needs other people, and otherwise None.

        Raises:
            InvalidParams: An edit is invalid or not allowed, or the arguments have changed since `wait` was read.
            ProtocolError: The policy does not allow this person to approve, or the approval has been decided.
            DeputeError: The task has no approval or several, or the wait belongs to an external agent.
        """
        wait = wait or await self._get_single_wait("approval")
        if arguments and not (wait.policy and wait.policy.editable):  # a 0.1.0 agent would approve without the edit
            violation = f"{wait.skill or 'The skill'} has no editable fields"
            raise InvalidParams.from_violations("Nothing was approved", {"arguments": violation})
        edits = to_json_data(arguments, "The edited arguments") if arguments else None
        return await self._send_decision("approve", wait, {"arguments": edits, "comment": comment})

    async def deny(self, wait: Wait | None = None, reason: str | None = None) -> None:
        """Deny an action, with an optional `reason`. `wait` and the exceptions are as for `approve`."""
        await self._send_decision("deny", wait or await self._get_single_wait("approval"), {"reason": reason})

    async def send_signal(self, name: str, value: Any = None, *, key: str | None = None) -> None:
        """Send a signal to this task. It is durable on return, and buffered until the skill waits for it.

        Args:
            name: The name that the skill passes to `wait_for_signal`.
            value: JSON data or a model.
            key: An idempotency key. Another signal with the same name and key is not delivered.

        Raises:
            InvalidParams: `value` does not fit the open wait, or `key` was used with another value.
            ProtocolError: The task has ended.
        """
        client, data = self._watcher.client, to_json_data(value, "The signal's value")
        if not client.is_depute_agent:
            raise DeputeError(f"{client.name} is not a Depute agent, so its tasks take no signals.")
        request = parse_params(SignalRequest, {"name": name, "value": data, "key": key or generate_id()})
        await call_with_retry(lambda: client.post_task_action(self.id, "signal", request), self._watcher.retry_timeout)

    async def cancel(self) -> Task:
        """Request cancellation of the task and its descendants, and return the task, which may have ended first."""
        await self._watcher.close()
        if (
            _is_terminal(self.task) and not self._watcher.client.is_depute_agent
        ):  # it may have responded with a message and stored no task
            return self.task
        try:
            client, retry_timeout = self._watcher.client, self._watcher.retry_timeout
            self._watcher.apply_snapshot(await call_with_retry(lambda: client.cancel_task(self.id), retry_timeout))
        except TaskNotCancelable:
            await self.refresh()
        return self.task

    async def retry(self, *, repeat_unknown: bool = False) -> Handle[T]:
        """Resume a failed or blocked task from its journal, and return the handle to follow.

        A failed task continues as a new task, which is the same one each time this is called. A blocked task, or its
        blocked descendant, is replayed again.

        Args:
            repeat_unknown: Confirm that an effect with an unknown outcome may be repeated. Only an approver may.

        Raises:
            ProtocolError: The task cannot be retried, or not by this caller. The message says why.
        """
        blocked = get_task_info(await self.refresh()).blocked
        task_id = blocked.task_id if blocked else self.id
        client, retry_timeout = await self._find_task_owner(task_id), self._watcher.retry_timeout
        request = TaskRetryRequest(repeat_unknown=repeat_unknown)
        task = await call_with_retry(lambda: client.post_task_action(task_id, "retry", request), retry_timeout)
        watcher = create_task_watcher(self._watcher.client, retry_timeout)
        if task_id != self.id:
            task = await self._wait_until_unblocked(task)
        watcher.apply_snapshot(task)
        return self._create_handle(watcher, self._find_task_owner, self._tool, self._returns)

    def _create_handle(self, *arguments: Any) -> Handle[T]:
        return Handle(*arguments)

    async def _wait_until_unblocked(self, descendant: Task) -> Task:
        """Give this task a moment to show that `descendant` has resumed, and return it."""
        if not get_task_info(descendant).blocked:
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNBLOCK_TIMEOUT):
                    await self._watcher.wait_until(lambda task: not get_task_info(task).blocked)
        return await self.refresh()

    async def _send_decision(self, action: str, wait: Wait, fields: dict[str, Any]) -> Wait | None:
        if wait.digest is None:
            raise DeputeError(f"This wait is not a Depute approval; resolve it as the agent instructs: {wait.text}")
        client = await self._find_task_owner(wait.task_id)
        decision = parse_params(ApprovalDecision, {"digest": wait.digest, **fields})
        task = await call_with_retry(
            lambda: client.post_task_action(wait.task_id, action, decision), self._watcher.retry_timeout
        )
        remaining = next((item for item in get_waits(task) if item.policy and item.task_id == wait.task_id), None)
        if not remaining or remaining.id != wait.id:
            self._resolved_wait_ids.add(wait.id)
        if remaining and task.id == self.id:
            self._watcher.apply_snapshot(task)
        return remaining

    async def _get_single_wait(self, kind: Literal["question", "approval"]) -> Wait:
        await self._watcher.wait_until(self._is_terminal_or_waiting)
        open_waits = [wait for wait in self.waits if wait.kind == kind]
        if not open_waits:
            raise DeputeError(f"Task {self.id} is {self.task.status.state.label}, and has no open {kind}.")
        if len(open_waits) > 1:
            raise DeputeError(f"Task {self.id} has {len(open_waits)} open {kind}s. Pass one of `waits` to select it.")
        return open_waits[0]

    def _is_terminal_or_waiting(self, task: Task) -> bool:
        return _is_terminal(task) or bool(self.waits)


def _is_terminal(task: Task) -> bool:
    return task.status.state in TERMINAL_STATES
