"""Computes the changes to a task since they were last yielded."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from depute.protocol.models import Artifact, Part, TaskStatus


@dataclass(frozen=True, slots=True)
class ArtifactDelta:
    """New parts of an artifact. `append` and `replaces` relate them to earlier parts; `last` marks the end."""

    artifact: Artifact
    append: bool
    replaces: bool
    last: bool


class SnapshotDiffer:
    """Derives updates from snapshots, because an external agent does not replay missed events."""

    def __init__(self) -> None:
        self._yielded_parts: dict[str, list[Part]] = {}
        self._status: TaskStatus | None = None
        self._changed_ids: dict[str, bool] = {}
        """The ids of the changed artifacts, and whether each may have been rewritten rather than appended to."""
        self._complete_ids: set[str] = set()

    def skip_artifacts(self, artifacts: Iterable[Artifact]) -> None:
        """Treat `artifacts` as already yielded."""
        self._yielded_parts |= {artifact.artifact_id: list(artifact.parts) for artifact in artifacts}

    def mark_changed(self, artifact_id: str, *, is_append: bool, last: bool = False) -> None:
        """Record a change to `artifact_id`. `is_append` means parts were only added, and `last` that it is complete."""
        self._changed_ids[artifact_id] = self._changed_ids.get(artifact_id, False) or not is_append
        if last:
            self._complete_ids.add(artifact_id)

    def iter_changes(self, artifacts: dict[str, Artifact], status: TaskStatus) -> Iterator[ArtifactDelta | TaskStatus]:
        """Yield a delta for each changed artifact in `artifacts`, then `status` if it has changed."""
        for artifact_id in list(self._changed_ids):
            artifact, previous_parts = artifacts[artifact_id], self._yielded_parts.get(artifact_id, [])
            has_previous_parts = bool(previous_parts)
            new_parts: list[Part] | None
            if self._changed_ids.pop(artifact_id):
                new_parts, previous_parts = get_appended_parts(previous_parts, artifact.parts), list(artifact.parts)
            else:
                previous_parts += (new_parts := artifact.parts[len(previous_parts) :])
            self._yielded_parts[artifact_id] = previous_parts
            append, replaces = has_previous_parts and new_parts is not None, new_parts is None
            if parts := list(artifact.parts) if new_parts is None else new_parts:
                yield ArtifactDelta(
                    artifact.model_copy(update={"parts": parts}), append, replaces, artifact_id in self._complete_ids
                )
        if self._status is None or (status.state, status.message) != (self._status.state, self._status.message):
            self._status = status
            yield status


def get_appended_parts(previous_parts: list[Part], parts: list[Part]) -> list[Part] | None:
    """Return the parts that follow `previous_parts` in `parts`, or None if `parts` does not start with them."""
    if parts[: len(previous_parts)] == previous_parts:
        return parts[len(previous_parts) :]
    if all(
        part.text is not None for part in (*previous_parts, *parts)
    ):  # some agents store their chunks as one text part
        previous_text, text = ("".join(part.text or "" for part in group) for group in (previous_parts, parts))
        if text.startswith(previous_text):
            return [Part(text=text[len(previous_text) :])] if text != previous_text else []
    return None
