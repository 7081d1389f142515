"""The `retry` command."""

from typing import Annotated

import typer

from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.delegation import get_task_info
from depute.protocol.models import Task, TaskState
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.options import JsonOption, NoWaitOption, OutputOption, TaskIdArgument
from depute_cli.task_follower import TaskFollower, print_effects
from depute_cli.terminal import collapse_whitespace, is_interactive, print_message
from depute_cli.waits import prompt_yes_no

commands = typer.Typer(rich_markup_mode=None)


@commands.command("retry")
@add_connection_options
def retry_task(
    connection: ConnectionOptions,
    task_id: TaskIdArgument,
    repeat_unknown: Annotated[
        bool, typer.Option("--repeat-unknown", help="Confirm that an effect with an unknown outcome may be repeated.")
    ] = False,
    no_wait: NoWaitOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Resume a failed or blocked task from its journal, and print its result."""

    async def send_retry(network: Network) -> None:
        failed = await network.attach(task_id)
        handle = await failed.retry(repeat_unknown=repeat_unknown or _confirm_unknown_outcome(failed.task))
        if get_task_info(handle.task).retry_of == failed.id:
            print_message(collapse_whitespace(f"Task {failed.id} continues as {handle.id}."))
        follower = TaskFollower(network, connection, handle, json, output)
        if no_wait:
            return follower.print_task_reference()
        await follower.wait_for_pending_waits()  # it raises if the task is blocked again
        return await follower.follow_to_result()

    connection.run_with_network(send_retry)


def _confirm_unknown_outcome(task: Task) -> bool:
    """Ask whether to repeat the unknown outcome of `task`. Without a terminal, the agent refuses and names the flag."""
    info = get_task_info(task)
    if task.status.state is not TaskState.FAILED or not info.outcome_unknown or info.retried_as or info.parent:
        return False
    print_message(collapse_whitespace(task.status.text), style="red")
    print_effects(task)
    if is_interactive() and not prompt_yes_no("The effect may already have happened. Run it again?"):
        raise DeputeError(f"Task {task.id} was not retried.")
    return is_interactive()
