"""Runs the calls of a planning loop through a `Network`."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, Protocol

from depute.client.handle import Handle
from depute.client.person import Person
from depute.errors import DeputeError
from depute.planning.call_failure import describe_call_failure, is_outcome_unknown
from depute.planning.delegator import CallFailed, ModelTurn, RankedSkill, confirm_call, find_ranked_skills
from depute.planning.text import truncate_text
from depute.protocol.base import Json, compute_digest
from depute.protocol.canonical import compute_canonical_digest
from depute.protocol.choices import RecordChoiceRequest
from depute.protocol.delegation import Step, TaintLabel, get_task_info
from depute.protocol.errors import parse_params
from depute.protocol.models import TERMINAL_STATES, TaskState, generate_id
from depute.protocol.tools import Tool
from depute.remote.directory import AgentDirectory
from depute.remote.errors import NeedsPerson
from depute.remote.messages import to_json_data
from depute.remote.results import ResultWithText, get_result_shape, get_task_result
from depute.remote.sleeping import describe_long_sleep


class SkillCaller(Protocol):
    """The part of `Network` that a delegator uses."""

    async def get_directory(self) -> AgentDirectory:
        """See `Network.get_directory`."""

    async def tool(self, name: str) -> Tool:
        """See `Network.tool`."""

    async def tools(self) -> list[Tool]:
        """See `Network.tools`."""

    async def start(self, skill: str, arguments: Any = None, **options: Any) -> Handle[Any]:
        """See `Network.start`."""


class NetworkDelegator:
    """The `Delegator` for a loop that runs in a client program. Every step is appended to `person.steps`.

    Args:
        network: Finds and starts skills.
        person: Receives progress, questions and waits.
        taint_labels: The taint labels that the conversation already has.
        context: Read-only data for every skill that is called.
        unresolved_keys: The idempotency key and the arguments of each call whose outcome is unknown, by the call's
            canonical digest. The delegators of one `Network` share it.
    """

    def __init__(
        self,
        network: SkillCaller,
        person: Person,
        taint_labels: Iterable[TaintLabel],
        context: Any,
        unresolved_keys: dict[str, tuple[str, Any]],
    ) -> None:
        self.taint_labels = set(taint_labels)
        """The taint labels of all results so far. These calls have no parent task that would track them."""
        self._network = network
        self._person = person
        self._unresolved_keys = unresolved_keys
        self._context = context and to_json_data(context, "The context")

    async def search_skills(self, query: str) -> list[RankedSkill]:
        """Return the skills that match `query`, best first."""
        ranked_skills, step = await find_ranked_skills(
            query, (await self._network.get_directory()).rank_skills, self._network.tool
        )
        self._person.steps.append(step)
        return ranked_skills

    async def record_choice(self, need: str, skill: str) -> None:
        """Record that the user confirmed `skill` for `need`. A failure is reported as progress."""
        if "sensitive" in self.taint_labels:
            return
        try:
            request = parse_params(RecordChoiceRequest, {"need": need, "skill": skill})
            await (await self._network.get_directory()).record_choice(request)
        except DeputeError as error:
            self._person.hear(f"decide    the choice was not recorded: {error}")

    async def request_turn(self, request: Callable[[], Awaitable[ModelTurn]]) -> ModelTurn:
        """Run the model `request`, and return its turn."""
        turn = await request()
        self._person.steps.append(turn.step)
        if turn.untrusted:
            self.taint_labels.add("untrusted")
        return turn

    async def call_skill(
        self,
        tool: Tool,
        arguments: Any,
        key: str | None = None,
        conversation: str | None = None,
        *,
        report_repeat: bool = False,
    ) -> Any:
        """Call `tool` with `arguments`, the idempotency `key` and the `conversation` id, and return its result.

        A repeat of a call whose outcome is unknown joins that call's task, until a person has cleared it. With
        `report_repeat`, the result of a task that an earlier call with `key` started is returned with a notice.

        Raises:
            CallFailed: The call was denied, or failed in a way that the model can handle.
            NeedsPerson: The task waits for input that `person` does not handle.
            DeputeError: The task was started, but its outcome could not be read.
        """
        client, _ = await (await self._network.get_directory()).find_skill(tool.name)
        # Without a broker, nothing else requires approval for a call to an external agent.
        if not client.is_depute_agent and tool.effect != "pure":
            question = f"Send {truncate_text(arguments, 20_000)} to the external skill {tool.name}?"
            if not await confirm_call(self, tool, question):
                raise CallFailed(f"The person denied {tool.name}.")
        step = Step(kind="delegate", name=tool.name, started=datetime.now(UTC), effect=tool.effect)
        self._person.steps.append(step)
        key = (key or generate_id()) if client.is_depute_agent else None
        options = {
            "context": self._context,
            "taint_labels": sorted(self.taint_labels),
            "conversation": conversation,
            "is_picked": True,
            "message_id": (message_id := generate_id()),
        }
        call_digest = compute_digest([compute_canonical_digest(tool, arguments), self._context, conversation])
        # The agent accepts a key again only with the same notation of the arguments.
        (sent_key, sent_arguments), is_unresolved = self._unresolved_keys.get(call_digest, (key, arguments)), True
        try:
            handle = await self._network.start(tool.name, sent_arguments, key=sent_key, **options)
            if sent_key != key and get_task_info(handle.task).cleared_by:
                self._unresolved_keys.pop(call_digest, None)
                sent_key, sent_arguments = key, arguments
                handle = await self._network.start(tool.name, arguments, key=key, **options)
            step.task_id = handle.id
            history = (await client.get_task(handle.id)).history if report_repeat and sent_key else None
            try:
                await self._wait_for_task(handle)
            finally:  # `person` may cancel the task and then raise, which settles the call too
                info = get_task_info(handle.task)
                is_unresolved = handle.task.status.state != TaskState.CANCELED or bool(info.outcome_unknown)
            step.ended, step.state = datetime.now(UTC), handle.task.status.state
            is_unresolved = False
            result = get_task_result(handle.task, get_result_shape(tool), ResultWithText)
            return _add_repeat_notice(result, handle.id) if history and history[0].message_id != message_id else result
        except NeedsPerson:
            is_unresolved = sent_key != key
            raise
        except DeputeError as error:
            if step.task_id and not step.ended:  # the task may still be running, and its taint labels are unknown
                raise
            # If a repeat never reached the earlier task, that task's outcome is still unknown.
            is_unresolved = is_outcome_unknown(error, tool) or (sent_key != key and not step.ended)
            step.ended = datetime.now(UTC)
            raise describe_call_failure(error, tool) from error
        finally:
            if is_unresolved and sent_key and tool.effect != "pure":
                self._unresolved_keys[call_digest] = sent_key, sent_arguments
            elif self._unresolved_keys.get(call_digest) == (sent_key, sent_arguments):
                self._unresolved_keys.pop(call_digest, None)
            if not client.is_depute_agent:
                self.taint_labels.add("untrusted")

    async def ask_user(self, question: str, schema: Json) -> Any:
        """Return the user's answer to `question`, which should match the JSON Schema `schema`."""
        self._person.steps.append(step := Step(kind="ask", name=question, started=datetime.now(UTC)))
        answer = await self._person.answer(question, schema)
        step.ended = datetime.now(UTC)
        return answer

    def report_progress(self, line: str) -> None:
        """Pass one `line` of progress to the user."""
        self._person.hear(line)

    async def _wait_for_task(self, handle: Handle[Any]) -> None:
        seen_wait_ids: set[str] = set()
        reported_blocked = reported_sleep = None

        def has_new_waits() -> bool:
            return any(wait.id not in seen_wait_ids for wait in handle.waits)

        while True:
            self.taint_labels.update(get_task_info(handle.task).taint_labels or ())
            if handle.task.status.state in TERMINAL_STATES:
                return
            if has_new_waits():
                seen_wait_ids.update(wait.id for wait in handle.waits)
                await self._person.attend(handle)
                continue
            async with aclosing(handle.stream(for_people=True)) as updates:
                async for _ in updates:
                    if (blocked := get_task_info(handle.task).blocked) and blocked != reported_blocked:
                        self._person.report_blocked(blocked)
                    if (sleep := describe_long_sleep(handle.task)) and sleep != reported_sleep:
                        self._person.hear(sleep)
                    reported_blocked, reported_sleep = blocked, sleep
                    if has_new_waits():
                        break


def _add_repeat_notice(result: Any, task_id: str) -> ResultWithText:
    notice = (
        f"This call was not run again: this is the result of an identical earlier call, task {task_id}. "
        "Call the tool again only if the person wants it done another time."
    )
    if isinstance(result, ResultWithText):
        return ResultWithText(result.result, f"{notice}\n{result.text}")
    return ResultWithText(result, notice)
