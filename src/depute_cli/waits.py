"""Fetches and prints a task's pending questions and approvals, and prompts for responses."""

import asyncio
import signal
import textwrap
from typing import Any

from depute.client.handle import Handle
from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.delegation import Wait
from depute_cli.approvals import format_decision
from depute_cli.connection import ConnectionOptions
from depute_cli.results import list_review_files
from depute_cli.schema import SchemaView, format_answer_syntax
from depute_cli.terminal import collapse_whitespace, format_json, print_message

_MAX_POLLS = 50
_POLL_INTERVAL_SECONDS = 0.1


async def fetch_pending_waits(network: Network, handle: Handle[Any]) -> list[Wait]:
    """Return the pending waits of the task and its descendants.

    An approval is read from the agent that will execute it, because an ancestor could misreport its arguments.

    Raises:
        DeputeError: The task keeps reporting an approval that the executing agent does not have.
    """
    for _ in range(_MAX_POLLS):
        waits: list[Wait] = []
        for wait in handle.waits:
            if wait.kind == "question" or wait.task_id == handle.id:
                waits.append(wait)
            else:
                descendant = await network.attach(wait.task_id)
                waits += [own for own in descendant.waits if own.kind == "approval" and own.task_id == wait.task_id]
        if waits or not handle.waits:
            return waits
        # Another client resolved the approval, and the status has not propagated to this task yet.
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        await handle.refresh()
    raise DeputeError(
        f"Task {handle.id} reports an approval that is not pending at the executing agent. See `depute trace`."
    )


def print_wait(wait: Wait) -> None:
    """Print the question or the arguments to approve, with the delegation chain and task id."""
    skill = collapse_whitespace(wait.skill) or "The agent"
    print_message()
    print_message(f"{skill} needs approval." if wait.kind == "approval" else f"{skill} asks:", style="yellow")
    if wait.digest is None:
        print_message(textwrap.indent(wait.text, "  "))
    else:
        print_message(textwrap.indent(f"arguments  {format_json(wait.arguments)}", "  "))
    if policy := wait.policy:
        print_message(f"  policy     {collapse_whitespace(policy.describe())}")
        for decision in policy.decisions:
            print_message(f"  decision   {format_decision(decision)}")
        print_message(f"  status     {collapse_whitespace(policy.describe_progress())}")
    if wait.answer_schema:
        print_message(f"  answer     {format_answer_syntax(SchemaView(wait.answer_schema))}")
    if wait.chain:
        print_message(f"  chain      {collapse_whitespace(' > '.join([*wait.chain, skill]))}")
    print_message(f"  task       {collapse_whitespace(wait.task_id)}")


def print_response_commands(waits: list[Wait], task_id: str, connection: ConnectionOptions) -> None:
    """Print each wait with its commands. A command identifies one wait, so a repeat cannot resolve a later one."""
    for wait in waits:
        print_wait(wait)
        if wait.kind == "question":
            print_message(
                f"To answer:   {connection.format_command('answer', task_id, 'VALUE', '--question', wait.id)}"
            )
        elif wait.digest:
            if list_review_files(wait):
                print_message(f"Its files:   {connection.format_command('result', wait.task_id, '--output', 'DIR')}")
            print_message(f"To approve:  {connection.format_command('approve', wait.task_id)}")
            print_message(f"To deny:     {connection.format_command('deny', wait.task_id)}")
        else:
            print_message("An external agent requires this authorization. Follow its instructions.")


def prompt_line(question: str) -> str | None:
    """Print `question`, and return a line from stdin, or None at end of file."""
    # asyncio's SIGINT handler only cancels the main task, which would not interrupt `input`.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        print_message(f"{question} ", end="")
        return input()
    except EOFError:
        print_message()
        return None
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def prompt_yes_no(question: str) -> bool | None:
    """Repeat `question` until the answer is yes or no. Return None for an empty line."""
    while answer := (prompt_line(f"{question} [yes, no, or Enter to decide later]") or "").strip().lower():
        if answer in ("y", "yes", "n", "no"):
            return answer.startswith("y")
    return None
