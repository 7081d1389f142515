"""The `call` and `result` commands."""

import re
from typing import Annotated

import typer

from depute.client.network import Network
from depute.errors import UnknownSkill, suggest_names
from depute.protocol.errors import InvalidParams
from depute.protocol.tools import Tool
from depute_cli.arguments import parse_context, parse_pairs, read_arguments
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import ContextOption, InputOption, JsonOption, NoWaitOption, OutputOption, TaskIdArgument
from depute_cli.results import save_review_files
from depute_cli.schema import SchemaView, format_usage
from depute_cli.start_time import parse_start_time
from depute_cli.task_follower import TaskFollower
from depute_cli.waits import fetch_pending_waits

commands = typer.Typer(rich_markup_mode=None)


# Unknown options reach the function, so that its error can explain the KEY=VALUE syntax.
@commands.command("call", context_settings={"ignore_unknown_options": True})
@add_connection_options
def call_skill(
    connection: ConnectionOptions,
    skill: Annotated[str, typer.Argument(metavar="AGENT.SKILL", help="The skill to call.")],
    pairs: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Arguments. They override those of --input.")
    ] = None,
    source: InputOption = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="An idempotency key: calls with it share one task.")
    ] = None,
    context: ContextOption = None,
    conversation: Annotated[
        str | None, typer.Option(metavar="ID", help="Calls with the same id share conversation state.")
    ] = None,
    start_at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start after a delay such as 2h, or at an ISO 8601 time.")
    ] = None,
    no_wait: NoWaitOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Delegate a task to a skill, and print its result."""
    if option := next((word.partition("=")[0] for word in [skill, *(pairs or ())] if word.startswith("--")), None):
        raise UsageError(f"Unknown option {option}. Write a skill's argument as {option[2:]}=VALUE, or see --help.")

    start_time = None if start_at is None else parse_start_time(start_at)

    async def start_task(network: Network) -> None:
        tool = await _find_tool(network, skill.strip(), pairs or [])
        schema = SchemaView(tool.input_schema)
        arguments = parse_pairs(pairs or (), schema, read_arguments(source, schema) if source else {})
        call_options = {"key": key, "context": parse_context(context or []), "conversation": conversation}
        try:
            handle = await network.start(tool.name, arguments, start_at=start_time, **call_options)
        except InvalidParams as error:
            if not any(re.split(r"\W", field)[0] in {*schema.field_names, *arguments} for field in error.violations):
                raise
            raise UsageError(f"{str(error).rstrip('.')}. Usage: {format_usage(tool.name, schema)}") from None
        follower = TaskFollower(network, connection, handle, json, output)
        if no_wait:
            follower.print_task_reference()
        else:
            await follower.follow_to_result(tool)

    connection.run_with_network(start_task)


async def _find_tool(network: Network, name: str, arguments: list[str]) -> Tool:
    """Return the tool `name`. If it names an agent, suggest its skills, preferring the one in `arguments[0]`."""
    try:
        return await network.tool(name)
    except UnknownSkill:
        skills = [tool.name for tool in (await network.get_directory()).list_tools() if tool.agent == name]
        if not skills:
            raise
    matches = [skill for skill in skills if arguments and skill == f"{name}.{arguments[0]}"]
    hint = suggest_names(matches[0] if matches else "", matches or skills)
    raise UsageError(f"{name} is an agent. Pass one of its skills as AGENT.SKILL. {hint}")


@commands.command("result")
@add_connection_options
def follow_task(
    connection: ConnectionOptions, task_id: TaskIdArgument, output: OutputOption = None, json: JsonOption = False
) -> None:
    """Follow an existing task, and print its result. --output also saves the files that wait for approval."""

    async def attach_and_follow(network: Network) -> None:
        handle = await network.attach(task_id)
        if output:
            await save_review_files(network, await fetch_pending_waits(network, handle), output)
        await TaskFollower(network, connection, handle, json, output).follow_to_result()

    connection.run_with_network(attach_and_follow)
