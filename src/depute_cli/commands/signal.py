"""The `signal` command."""

from typing import Annotated

import typer

from depute.client.network import Network
from depute.protocol.delegation import get_task_info
from depute.protocol.models import Task
from depute_cli.arguments import parse_answer, read_input
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import InputOption, TaskIdArgument
from depute_cli.schema import SchemaView
from depute_cli.terminal import collapse_whitespace, print_message

commands = typer.Typer(rich_markup_mode=None)


@commands.command("signal", context_settings={"ignore_unknown_options": True})  # so that -5 is a value
@add_connection_options
def send_signal(
    connection: ConnectionOptions,
    task_id: TaskIdArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that the skill passes to wait_for_signal.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="VALUE", help="The value, or key=value pairs for an object. Defaults to null."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="TEXT", help="An idempotency key. A repeat with it is not delivered again.")
    ] = None,
    source: InputOption = None,
) -> None:
    """Send a signal to a task."""
    if unknown_options := [word for word in [name, *(words or ())] if word.startswith("--")]:
        raise UsageError(f"Unknown option {unknown_options[0]}. See `depute signal --help`.")
    if words and source:
        raise UsageError("Pass the value either as VALUE or with --input, not both.")

    async def send_value(network: Network) -> None:
        handle = await network.attach(task_id)
        schemas = _get_awaited_schemas(handle.task)
        schema = schemas.get(name, SchemaView({}))
        value = read_input(source, schema) if source else parse_answer(words, schema, "The value") if words else None
        await handle.send_signal(name, value, key=key)
        if name in schemas:
            print_message(collapse_whitespace(f"Sent {name}."), style="green")
        else:
            awaited = f" It waits for: {', '.join(schemas)}." if schemas else ""
            message = f"Sent {name}. The task does not wait for it now, so it is buffered.{awaited}"
            print_message(collapse_whitespace(message), style="yellow")

    connection.run_with_network(send_value)


def _get_awaited_schemas(task: Task) -> dict[str, SchemaView]:
    """Return the schema of each signal that `task` waits for, by name."""
    steps = get_task_info(task).steps or ()
    return {step.name: SchemaView(step.value_schema) for step in steps if step.value_schema is not None}
