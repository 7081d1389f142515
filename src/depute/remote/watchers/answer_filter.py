"""Reduces an external agent's artifacts and status messages to the answer of the current turn."""

from collections.abc import Container

from depute.protocol.base import compute_digest
from depute.protocol.compat.frameworks import (
    get_interrupt_parts,
    is_reasoning,
    is_user_event,
    select_answer_parts,
    select_fallback_parts,
)
from depute.protocol.models import (
    SETTLED_STATES,
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
)
from depute.remote.result_parts import FALLBACK_METADATA, get_artifact_parts
from depute.remote.watchers.snapshot_differ import get_appended_parts


class AnswerFilter:
    """Holds what was filtered out of one task, since it may turn out to be the only answer or question."""

    def __init__(self) -> None:
        self._request: Message | None = None
        self._last_message: Message | None = None
        self._interrupt: Message | None = None
        self._tool_events: dict[str, list[Part]] = {}
        self._duplicates: dict[str, Artifact] = {}

    def start_turn(self, request: Message) -> None:
        """Discard what the agent said before `request`, so that it cannot pass for the response to it."""
        self._request, self._last_message, self._interrupt = request, None, None

    def is_echo(self, message: Message) -> bool:
        """Whether `message` is the caller's own. Some agents give their responses the user role too."""
        if self._request is None:
            return message.role is Role.USER
        contents = [[(part.text, part.data) for part in item.parts] for item in (message, self._request)]
        return message.role is Role.USER and contents[0] == contents[1]

    def record_message(self, message: Message) -> None:
        """Remember the latest message with content. Microsoft's Agent Framework answers in a working status."""
        if not self.is_echo(message) and any(part.text != "" for part in select_answer_parts(message.parts)):
            self._last_message = message

    def filter_chunk(
        self, chunk: TaskArtifactUpdateEvent, artifacts: dict[str, Artifact]
    ) -> TaskArtifactUpdateEvent | None:
        """Return the part of `chunk` that belongs to the answer. `artifacts` is the answer so far, by id."""
        artifact, append = chunk.artifact, bool(chunk.append)
        if (prefix := self._duplicates.pop(artifact.artifact_id, None)) and append:  # it only began like another
            artifact, append = prefix.model_copy(update={"parts": prefix.parts + artifact.parts}), False
        filtered = self._filter_artifact(artifact, () if append else artifacts)
        if filtered and not append and _is_full_copy(filtered, artifacts):
            self._duplicates[filtered.artifact_id] = filtered
            return None
        return chunk.model_copy(update={"artifact": filtered, "append": append}) if filtered else None

    def filter_snapshot(self, task: Task, artifacts: dict[str, Artifact]) -> dict[str, Artifact]:
        """Return the answer's artifacts in `task`, by id. `artifacts` is the answer so far."""
        stored_ids = {artifact.artifact_id for artifact in task.artifacts or ()}
        unmatched = [artifact for artifact in artifacts.values() if artifact.artifact_id not in stored_ids]
        selected: dict[str, Artifact] = {}
        for stored in task.artifacts or ():
            if not (artifact := self._filter_artifact(stored, artifacts)):
                continue
            if artifact.artifact_id not in artifacts:
                if _is_full_copy(artifact, selected):
                    self._duplicates[artifact.artifact_id] = artifact
                    continue
                # LangGraph gives an artifact a new id at each read.
                if previous := next((item for item in unmatched if _is_continuation(item, artifact)), None):
                    unmatched.remove(previous)
                    artifact = artifact.model_copy(update={"artifact_id": previous.artifact_id})
            selected[artifact.artifact_id] = artifact
        for message in _get_current_turn(task):
            self.record_message(message)
        return selected

    def filter_status(self, status: TaskStatus, task: Task, previous: TaskStatus | None) -> TaskStatus:
        """Return `status` with the answer, question or reason as its message. `task` has the filtered artifacts."""
        message = None if status.message and self.is_echo(status.message) else status.message
        if status.state not in SETTLED_STATES:
            if message:
                self.record_message(message)
        elif status.state is TaskState.COMPLETED:
            message = self._select_answer(message, has_artifacts=bool(get_artifact_parts(task)))
        else:
            message = message and _replace_parts(message, [part for part in message.parts if not is_reasoning(part)])
            if status.state is TaskState.INPUT_REQUIRED and (interrupt := self._interrupt):
                if previous and previous.message and previous.message.message_id == interrupt.message_id:
                    return previous  # the same question, so its wait keeps its id
                message = _replace_parts(interrupt, [*(message.parts if message else ()), *interrupt.parts])
            elif status.state is TaskState.INPUT_REQUIRED and not message:
                message = self._select_answer(None, has_artifacts=False)
        return status.model_copy(update={"message": message})

    def _select_answer(self, message: Message | None, *, has_artifacts: bool) -> Message | None:
        answer = message and _replace_parts(message, select_answer_parts(message.parts))
        if answer or has_artifacts:
            return answer
        if parts := select_fallback_parts([*self._tool_events.values(), message.parts if message else []]):
            return _create_message(parts)
        return self._last_message and _replace_parts(self._last_message, select_answer_parts(self._last_message.parts))

    def _filter_artifact(self, artifact: Artifact, replaced_ids: Container[str]) -> Artifact | None:
        if (questions := get_interrupt_parts(artifact)) is not None:
            self._interrupt = _create_message(questions, compute_digest(artifact.parts)) if questions else None
            return None
        parts = [] if is_user_event(artifact) else select_answer_parts(artifact.parts)
        if len(parts) == len(artifact.parts):
            return artifact
        self._tool_events[artifact.artifact_id] = artifact.parts
        if not parts and artifact.artifact_id in replaced_ids:  # A2A cannot delete an artifact that was streamed
            parts = [Part(text="", metadata=FALLBACK_METADATA)]
        return artifact.model_copy(update={"parts": parts}) if parts else None


def _get_current_turn(task: Task) -> list[Message]:
    """Return the messages after the user's last. LangGraph's history holds the context's other tasks too."""
    messages: list[Message] = []
    for message in reversed(task.history or ()):
        if (message.task_id or task.id) == task.id:
            if message.role is Role.USER:
                break
            messages.append(message)
    return messages[::-1]


def _is_continuation(previous: Artifact, artifact: Artifact) -> bool:
    return previous.name == artifact.name and get_appended_parts(previous.parts, artifact.parts) is not None


def _is_full_copy(artifact: Artifact, artifacts: dict[str, Artifact]) -> bool:
    """Whether `artifact` repeats, in one part and under a new id, the last of `artifacts`, which came in chunks."""
    if len(artifact.parts) != 1 or not artifacts or artifact.artifact_id in artifacts:
        return False
    previous = next(reversed(artifacts.values()))
    return len(previous.parts) > 1 and get_appended_parts(previous.parts, artifact.parts) == []


def _replace_parts(message: Message, parts: list[Part]) -> Message | None:
    parts = [part for part in parts if part.text != ""] or parts
    return message.model_copy(update={"parts": parts}) if parts else None


def _create_message(parts: list[Part], message_id: str | None = None) -> Message:
    return Message(message_id=message_id or compute_digest(parts), role=Role.AGENT, parts=parts)
