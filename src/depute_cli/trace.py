"""Renders a delegation tree with its states and durations."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.text import Text
from rich.tree import Tree

from depute.protocol.delegation import CompensationReport, Step, get_sleep, get_task_info, get_waits
from depute.protocol.models import INTERRUPTED_STATES, TERMINAL_STATES, Task, TaskState
from depute.remote.task_tree import TaskNode
from depute.times import format_time
from depute_cli.approvals import format_decision
from depute_cli.blocked import describe_blocked, get_blocked
from depute_cli.progress_bar import format_progress
from depute_cli.terminal import build_text, collapse_whitespace


def iter_nodes(node: TaskNode) -> Iterator[TaskNode]:
    """Yield `node` and its descendants in preorder."""
    yield node
    for child in node.children:
        yield from iter_nodes(child)


def format_state(task: Task) -> tuple[str, str]:
    """Return the label for the state of `task`, and the label's style."""
    state, info = task.status.state, get_task_info(task)
    if info.outcome_unknown and info.cleared_by:
        return f"cleared by {collapse_whitespace(info.cleared_by)}", "red"
    if info.outcome_unknown:
        return "OUTCOME UNKNOWN", "bold red"
    if get_blocked(task):  # a task with a blocked child can also wait for input in another branch
        return f"{state.label}, blocked" if state in INTERRUPTED_STATES else "blocked", "bold red"
    if sleep := get_sleep(task):
        prefix = "starts at" if state is TaskState.SUBMITTED else "sleeping until"
        return f"{prefix} {format_time(sleep.until)}" if sleep.until else "sleeping", "blue"
    if state in TERMINAL_STATES:
        return state.label, "green" if state is TaskState.COMPLETED else "red"
    return state.label, "yellow" if state in INTERRUPTED_STATES else "cyan"


def describe_compensation(report: CompensationReport) -> tuple[str, str]:
    """Return one line on how a compensation ended, and the line's style."""
    text = collapse_whitespace(f"{report.summary}. {report.reason or ''}")
    return text, "green" if report.outcome == "completed" else "red"


def format_duration(start: datetime | None, end: datetime | None = None) -> str:
    """Return the time from `start` to `end` (default: now) in the largest unit that fits, or "" without `start`."""
    if start is None:
        return ""
    seconds = max(((end or datetime.now(UTC)) - start).total_seconds(), 0)
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def build_task_tree(node: TaskNode, *, detailed: bool = True, attempt: int | None = None) -> Tree:
    """Return the tree of `node` and its descendants. `detailed` adds task ids and the steps that are not tasks."""
    if (task := node.task) is None:
        reason = collapse_whitespace(node.error or "")
        return Tree(build_text(("gap", "bold red"), "  ", collapse_whitespace(node.id), "\n", reason))
    info, is_terminal = get_task_info(task), task.status.state in TERMINAL_STATES
    duration = format_duration(info.created, task.status.timestamp if is_terminal else None)
    name = collapse_whitespace(info.skill or node.id)
    label = build_text((name, "bold"), "  ", format_state(task), "  ", (duration, "cyan"))
    if attempt:
        label += build_text(f"  attempt {attempt}")
    if info.approval:
        decision = "approved" if info.approval.granted else "denied"
        label += build_text(f"  {decision} by {collapse_whitespace(info.approval.by)}")
    if detailed:
        label += build_text("\n", (collapse_whitespace(task.id), "dim"))
    if info.retried_as:
        label += build_text("\n", f"retried as {collapse_whitespace(info.retried_as)}")
    decisions = (info.approval and info.approval.decisions) or []
    if len(decisions) > 1 or any(item.granted and (item.comment or item.edits) for item in decisions):
        label += build_text(*(f"\n{format_decision(item)}" for item in decisions))
    for answer in (info.answers or ()) if detailed else ():
        label += build_text("\n", collapse_whitespace(f"answered by {answer.by.removeprefix('person:')}"))
    has_own_wait = any(wait.task_id == task.id for wait in get_waits(task))
    if task.status.text and (has_own_wait or (is_terminal and task.status.state is not TaskState.COMPLETED)):
        label += build_text("\n", collapse_whitespace(task.status.text))
    if blocked := get_blocked(task):
        label += build_text("\n", describe_blocked(task, blocked))
    if info.progress:
        label += build_text("\n", format_progress(info.progress))
    for report in info.compensations or ():
        if report.task_id == task.id:
            label += build_text("\n", describe_compensation(report))
    return build_step_tree(label, info.steps or [], node.children, detailed=detailed)


def build_step_tree(label: Text, steps: list[Step], children: list[TaskNode], *, detailed: bool = True) -> Tree:
    """Return a tree with the root `label` and one branch per step. A delegation shows its task from `children`."""
    tree = Tree(label, guide_style="dim")
    children_by_id = {child.id: child for child in children}
    for step in steps:
        if step.task_id in children_by_id:
            branch = build_task_tree(children_by_id.pop(step.task_id), detailed=detailed, attempt=step.attempt)
            tree.children.append(branch)
            if step.operation == "compensation" and isinstance(branch.label, Text):
                branch.label = build_text(("compensation ", "magenta")) + branch.label
        elif detailed:
            tree.add(_format_step(step))
    return tree


def format_candidates(step: Step) -> Text:
    """Return the skill that a `choose` step selected and the other candidates, with their scores."""
    labels = [f"{collapse_whitespace(skill.name)} (score {skill.score:.2f})" for skill in step.candidates or ()]
    selected, *others = labels or ["nothing"]
    return build_text((selected, "cyan"), (f", over {', '.join(others)}" if others else "", "dim"))


def _format_step(step: Step) -> Text:
    duration = format_duration(step.started, step.ended) if step.ended else "not finished"
    name = collapse_whitespace(step.name)
    if step.kind not in ("step", "delegate", "model"):
        name = f'"{name}"'
    label = build_text((step.operation or step.kind, "magenta"), f" {name}  ", (duration, "cyan"))
    if step.due_at:
        label += build_text((f"  due {format_time(step.due_at)}", "dim"))
    if step.sender:
        note = f"\n{collapse_whitespace(step.said)}" if step.said else ""
        return label + build_text(f"  from {collapse_whitespace(step.sender)}", (note, "yellow"))
    if step.attempt:
        label += build_text(f"  attempt {step.attempt}")
    if step.error:
        label += build_text("  ", (collapse_whitespace(step.error), "red"))
    if step.kind == "step" and step.said:
        return label + build_text("\n", collapse_whitespace(step.said))
    if step.kind == "model":
        token_counts = f"  {step.input_tokens or 0:,} tokens in, {step.output_tokens or 0:,} out"
        return label + build_text((token_counts, "dim"), "\n", collapse_whitespace(step.said or ""))
    if step.kind == "search":
        names = ", ".join(collapse_whitespace(skill.name) for skill in step.candidates or ())
        return label + build_text("\n", (names, "dim"))
    return label + build_text("\n") + format_candidates(step) if step.kind == "choose" else label
