"""The `answer`, `approve` and `deny` commands."""

from typing import Annotated

import typer

from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.delegation import Wait, get_task_info
from depute_cli.approvals import parse_edits
from depute_cli.arguments import read_input
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import InputOption, JsonOption, NoWaitOption, OutputOption, TaskIdArgument
from depute_cli.schema import SchemaView
from depute_cli.task_follower import TaskFollower, parse_question_answer
from depute_cli.terminal import collapse_whitespace, is_interactive, print_message
from depute_cli.trace import iter_nodes
from depute_cli.waits import print_response_commands, print_wait, prompt_yes_no

commands = typer.Typer(rich_markup_mode=None)


@commands.command("answer", context_settings={"ignore_unknown_options": True})  # so that -5 is a value
@add_connection_options
def answer_question(
    connection: ConnectionOptions,
    task_id: TaskIdArgument,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="VALUE", help="The answer, or key=value pairs for an object.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="ID", help="The question's id, if several are pending.")
    ] = None,
    source: InputOption = None,
    no_wait: NoWaitOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Answer a task's question, and print its result."""
    if unknown_options := [word for word in words or () if word.startswith("--")]:
        raise UsageError(f"Unknown option {unknown_options[0]}. See `depute answer --help`.")
    if bool(words) == bool(source):
        raise UsageError("Pass the answer either as VALUE, after the task's id, or with --input.")

    async def send_answer(network: Network) -> None:
        follower = TaskFollower(network, connection, await network.attach(task_id), json, output)
        wait = await _select_wait(follower, "question", question)
        value = (
            read_input(source, SchemaView(wait.answer_schema)) if source else parse_question_answer(words or [], wait)
        )
        await follower.handle.answer(value, wait)
        await _follow_after_response(follower, no_wait)

    connection.run_with_network(send_answer)


@commands.command("approve")
@add_connection_options
def approve_task(
    connection: ConnectionOptions,
    task_id: TaskIdArgument,
    pairs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FIELD=VALUE...]", help="New values for the fields that the policy makes editable."),
    ] = None,
    comment: Annotated[str | None, typer.Option(metavar="TEXT", help="A comment to keep with the approval.")] = None,
    no_wait: NoWaitOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Grant a task's pending approval, optionally with edits, and print its result."""

    async def send_approval(network: Network) -> None:
        follower = TaskFollower(network, connection, await network.attach(task_id), json, output)
        approval = await _select_approval(follower, "Approve")
        edits = await parse_edits(network, approval, pairs or [])
        remaining = await follower.handle.approve(approval, arguments=edits, comment=comment)
        if remaining and remaining.policy:
            print_message(f"Recorded your approval. {collapse_whitespace(remaining.policy.describe_progress())}.")
            return follower.print_task_reference() if no_wait else follower.exit_waiting([remaining])
        print_message(f"Approved {collapse_whitespace(approval.skill)}.", style="green")
        return await _follow_after_response(follower, no_wait)

    connection.run_with_network(send_approval)


@commands.command("deny")
@add_connection_options
def deny_task(
    connection: ConnectionOptions,
    task_id: TaskIdArgument,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="The reason, which the caller receives.")] = None,
    json: JsonOption = False,
) -> None:
    """Deny a task's pending approval."""

    async def send_denial(network: Network) -> None:
        follower = TaskFollower(network, connection, await network.attach(task_id), json)
        approval = await _select_approval(follower, "Deny")
        await follower.handle.deny(approval, reason)
        print_message(f"Denied {collapse_whitespace(approval.skill)}.")
        await _follow_after_response(follower, no_wait=True)

    connection.run_with_network(send_denial)


async def _select_wait(follower: TaskFollower, kind: str, wait_id: str | None = None) -> Wait:
    """Return the only pending wait that matches `kind` and `wait_id`, or print the alternatives and raise."""
    handle, waits = follower.handle, await follower.wait_for_pending_waits()
    # An external agent's authorization request has no digest, and is resolved by a message, like a question.
    matches = [
        wait
        for wait in waits
        if (wait.kind == kind or (kind == "question" and not wait.digest)) and wait_id in (None, wait.id)
    ]
    if len(matches) == 1:
        return matches[0]
    print_response_commands(matches or waits, handle.id, follower.connection)
    if matches:
        raise UsageError(f"Task {handle.id} has {len(matches)} pending {kind}s. Run one of the commands above.")
    description = f"{kind} {wait_id}" if wait_id else kind
    raise DeputeError(f"Task {handle.id} is {handle.task.status.state.label}, and has no pending {description}.")


async def _select_approval(follower: TaskFollower, verb: str) -> Wait:
    """Return the pending approval. An ancestor's id matches successive approvals, so it may need confirmation."""
    approval, task_id = await _select_wait(follower, "approval"), follower.handle.id
    is_descendant = approval.task_id != task_id
    if is_descendant and not is_interactive() and await _may_have_earlier_decision(follower.network, task_id):
        print_message("This may be a later approval than the one you reviewed. Review it, and pass its own task id.")
        follower.exit_waiting([approval])
    print_wait(approval)
    if is_descendant and is_interactive() and not prompt_yes_no(f"{verb} this?"):
        follower.exit_waiting([approval])
    return approval


async def _may_have_earlier_decision(network: Network, task_id: str) -> bool:
    """Return whether any task in the tree has an approval decision or cannot be read."""
    return any(
        node.task is None or get_task_info(node.task).approval for node in iter_nodes(await network.tree(task_id))
    )


async def _follow_after_response(follower: TaskFollower, no_wait: bool) -> None:
    if no_wait:
        await follower.handle.refresh()
        return follower.print_task_reference()
    await follower.follow_to_result()
    if parent_id := get_task_info(follower.handle.task).parent:
        print_message(f"To follow the parent task: {follower.connection.format_command('result', parent_id)}")
    return None
