"""Prints approval decisions and edits, and parses the edits of `depute approve`."""

from typing import Any

from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.approvals import DecisionRecord
from depute.protocol.delegation import Wait, get_edited_arguments, get_task_info
from depute.protocol.models import Task
from depute_cli.arguments import parse_pairs
from depute_cli.schema import SchemaView
from depute_cli.terminal import collapse_whitespace, format_json, print_message


def format_decision(decision: DecisionRecord) -> str:
    """Return one line with the person, the outcome, the edits and the comment of `decision`."""
    text = f"{decision.by} {'approved' if decision.granted else 'denied'}"
    for edit in decision.edits or ():
        text += f", {edit.field} {format_json(edit.old, indent=None)} -> {format_json(edit.new, indent=None)}"
    if decision.voided:
        text += " (void)"
    return collapse_whitespace(f"{text}: {decision.comment}" if decision.comment else text)


async def parse_edits(network: Network, wait: Wait, pairs: list[str]) -> dict[str, Any] | None:
    """Return the arguments of `wait` with the `FIELD=VALUE` `pairs` applied, without the unchanged fields."""
    if not pairs:
        return None
    current = wait.arguments if isinstance(wait.arguments, dict) else {}
    edited = parse_pairs(pairs, SchemaView((await network.tool(wait.skill)).input_schema), current)
    return {name: value for name, value in edited.items() if name not in current or value is not current[name]}


async def print_descendant_edits(network: Network, task: Task) -> None:
    """Print the arguments of each descendant of `task` that an approver edited."""
    for effect in get_task_info(task).effects or ():
        if not effect.edited:
            continue
        text = f"An approver edited {effect.skill} (task {effect.task_id})."
        try:
            arguments = get_edited_arguments((await network.attach(effect.task_id)).task)
        except DeputeError as error:
            text += f" Its arguments cannot be read: {error}"
        else:
            text += f" It ran with these arguments: {format_json(arguments, indent=None)}"
        print_message(collapse_whitespace(text), style="yellow")
