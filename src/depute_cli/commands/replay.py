"""The `replay` command."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import typer

from depute.agent import Agent
from depute.engine.replay_check import ReplayChecker, ReplayCheckResult
from depute.errors import SetupError
from depute.server.lifespan import enter_lifespan
from depute.settings import Settings, load_settings
from depute.storage.read_only import open_task_reader
from depute_cli.exit_status import EXIT_FAILED, UsageError
from depute_cli.loading import export_data_directory, load_agent_from_file, load_directory, load_file
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, JsonOption
from depute_cli.project import AGENTS_DIRECTORY
from depute_cli.terminal import collapse_whitespace, escape_controls, format_count, format_json, print_message

commands = typer.Typer(rich_markup_mode=None)


@commands.command("replay")
def check_replay(
    source: Annotated[
        str, typer.Argument(metavar="FILE or DIR", help="The agent file, or the directory of agent files, to deploy.")
    ] = str(AGENTS_DIRECTORY),
    check: Annotated[bool, typer.Option("--check", help="Run no step, and send and write nothing. Required.")] = False,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
    database: Annotated[str | None, typer.Option(metavar="URL", help="The servers' postgresql:// URL.")] = None,
    json: JsonOption = False,
) -> None:
    """List the open tasks that this code would block, and exit with 1 if there are any."""
    if not check:
        raise UsageError("Pass --check to test this code against the open tasks. `depute retry ID` resumes a task.")
    settings, path = load_settings(data=data, database=database), Path(source).expanduser()
    export_data_directory(settings.data)
    agents = load_directory(path) if path.is_dir() else load_file(path) if path.is_file() else None
    results = asyncio.run(_check_agents(agents or [load_agent_from_file(source)], settings))
    reported = [result for result in results if result.reason]
    if json:
        print(format_json([result._asdict() for result in reported]))
    for result in () if json else reported:
        location = f" at {result.entry}" if result.entry else f": {result.reason}"
        print(escape_controls(collapse_whitespace(f"{result.task_id} ({result.skill}) {result.status}{location}")))
    statuses = [result.status for result in results]
    unchecked = f", and {statuses.count('unchecked')} could not be checked" if "unchecked" in statuses else ""
    print_message(
        f"Of {format_count(len(results), 'open task')}, {statuses.count('blocked')} would be blocked{unchecked}."
    )
    if set(statuses) - {"fits"}:
        raise typer.Exit(EXIT_FAILED)


async def _check_agents(agents: list[Agent], settings: Settings) -> list[ReplayCheckResult]:
    results_by_agent = {agent.name: await _check_agent(agent, settings) for agent in agents}
    new_names = [name for name, results in results_by_agent.items() if results is None]
    if len(new_names) == len(agents):  # a wrong path must not pass the check
        location = "The database" if settings.database else settings.data
        raise SetupError(f"{location} has no store of {', '.join(new_names)}. Pass the servers' --data or --database.")
    if new_names:
        print_message(f"There is no store of {', '.join(new_names)} yet.")
    return [result for results in results_by_agent.values() for result in results or ()]


async def _check_agent(agent: Agent, settings: Settings) -> list[ReplayCheckResult] | None:
    """Return the result on each open task of `agent`, or None if it has no store."""
    results: list[ReplayCheckResult] = []
    async with AsyncExitStack() as stack:
        if (reader := await stack.enter_async_context(open_task_reader(settings, agent.name))) is None:
            return None
        checker = None
        async for tasks in reader.iter_batches():
            if checker is None:  # a step is identified by the resources that it receives
                resources = await stack.enter_async_context(enter_lifespan(agent.name, agent.lifespan))
                checker = ReplayChecker(agent.name, agent.skills, agent.config, settings, resources)
            results += await asyncio.gather(*(checker.check_task(*item) for item in tasks.items()))
    return results
