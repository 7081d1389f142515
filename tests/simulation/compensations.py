"""The invariants of compensations, which are checked when a simulated task has ended."""

from depute.engine.log.codec import decode_events, decode_head
from depute.engine.log.events import Compensation
from depute.protocol.models import TaskState

RESERVATION_SUFFIX = ".reserved"
UNDO_PREFIX = "undo "


def list_compensation_faults(program, records, payment_labels):
    """`payment_labels` are in the order of the payments. The provider itself detects one that is made twice."""
    head = decode_head(records[-1].head)
    undone = [label.removeprefix(UNDO_PREFIX) for label in payment_labels if label.startswith(UNDO_PREFIX)]
    if head.status.state is TaskState.COMPLETED:
        return [f"the completed task has undone {undone}"] if undone else []
    faults, metadata = [], head.metadata
    reports = (metadata and metadata.compensations) or []
    events = [event for record in records for event in decode_events(record.entries) if type(event) is Compensation]
    added = [event for event in events if event.outcome is None]
    outcomes = [report.outcome for report in reports if report.outcome != "missing"]
    if outcomes != ["completed"] * len(added) or len(undone) != len(added):
        faults.append(f"{len(added)} compensations were added, {undone} were undone, and the reports are {reports}")
    reserved = [label for label in payment_labels if label.endswith(RESERVATION_SUFFIX) and UNDO_PREFIX not in label]
    if program.root.kind == "sequence" and undone != [label for label in reversed(reserved) if label in undone]:
        faults.append(f"{reserved} were undone in the order {undone}")
    is_reported = metadata and (metadata.outcome_unknown or len(metadata.effects or ()) > count_undo_children(added))
    if (remaining := [label for label in reserved if label not in undone]) and not (program.cancel_at and is_reported):
        faults.append(f"{remaining} were neither undone nor reported")
    return faults


def count_undo_children(compensations):
    """A compensating skill and the delegation that it undoes are both listed as effects."""
    return 2 * sum(compensation.arguments is not None for compensation in compensations)
