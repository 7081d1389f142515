"""Selects the journal entries that a retry of a whole task executes again."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from depute.engine.log.events import JournalEntry
from depute.protocol.models import TaskState


def list_failed_keys(journal: Iterable[JournalEntry], *, has_ended: bool) -> list[str]:
    """Return the keys of the calls that failed or were interrupted, and to which no later call may have reacted.

    A failure that the skill has handled stays in the journal, because the entries after it depend on it.

    Args:
        has_ended: The task has ended, so its open questions and children cannot be resumed.
    """
    entries_by_scope: dict[str, list[JournalEntry]] = {}
    for entry in journal:
        if entry.is_sequenced:
            entries_by_scope.setdefault(entry.key.rpartition("/")[0], []).append(entry)
    settled_keys = {entry.key for entries in entries_by_scope.values() for entry in entries if entry.is_settled}
    failed_keys: set[str] = set()
    for scope in sorted(entries_by_scope, key=len):  # an enclosing step is decided before the calls inside it
        if scope not in settled_keys or scope in failed_keys:
            failed_keys.update(_iter_failed_keys(entries_by_scope[scope], has_ended=has_ended))
    return sorted(failed_keys)


def _iter_failed_keys(entries: list[JournalEntry], *, has_ended: bool) -> Iterator[str]:
    first_starts: dict[str, datetime] = {}
    last_starts: dict[str, datetime] = {}
    for entry in sorted(entries, key=lambda entry: entry.step.started):
        if not (entry.timers or entry.abandoned or _is_interrupted(entry, has_ended=has_ended)):
            last_starts[entry.branch] = entry.step.started
            if entry.is_settled:
                first_starts.setdefault(entry.branch, entry.step.started)
    # The root branch, and any branch that began after a failure, may have received that failure.
    shared_time = max(filter(None, (last_starts.get(""), *first_starts.values())), default=None)
    is_trailing = True
    for entry in reversed(entries):
        failed_at = entry.step.ended or entry.step.started
        is_handled = any(
            time and time != entry.step.started and time >= failed_at
            for time in (shared_time, last_starts.get(entry.branch))
        )
        if entry.timers:
            if is_trailing:  # or the timeout that canceled a call would cancel it again
                yield entry.key
        elif _is_interrupted(entry, has_ended=has_ended) or (_has_failed(entry) and not is_handled):
            yield entry.key
        else:
            is_trailing = False


def _is_interrupted(entry: JournalEntry, *, has_ended: bool) -> bool:
    """Whether the end of the task left the call without a result. A timer keeps its due time."""
    if not has_ended or entry.raised or entry.abandoned or entry.step.operation == "timer":
        return False
    return not entry.is_settled or (entry.step.kind == "delegate" and entry.value is None)


def _has_failed(entry: JournalEntry) -> bool:
    """A rejection, such as a denied approval, is a decision and stands."""
    return entry.raised or entry.abandoned or entry.step.state in (TaskState.FAILED, TaskState.CANCELED)
