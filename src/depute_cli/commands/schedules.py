"""The `schedules` command."""

from typing import Annotated
from zoneinfo import ZoneInfo

import typer
from rich.table import Table

from depute.client.network import Network
from depute.errors import suggest_names
from depute.protocol.schedules import ScheduleInfo
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import EXIT_FAILED, UsageError
from depute_cli.options import JsonOption
from depute_cli.terminal import build_text, collapse_whitespace, format_count, format_json, print_message, print_table

_ACTIONS = ("list", "pause", "resume", "trigger")

commands = typer.Typer(rich_markup_mode=None)


@commands.command("schedules")
@add_connection_options
def manage_schedules(
    connection: ConnectionOptions,
    action: Annotated[str, typer.Argument(metavar="ACTION", help=f"One of {', '.join(_ACTIONS)}.")] = "list",
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The schedule, as AGENT.NAME. For `list`, an agent.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """List, pause, resume or trigger schedules. It needs an approver's token."""
    if action not in _ACTIONS:
        raise UsageError(f"Unknown action {action!r}. {suggest_names(action, _ACTIONS)}")
    if action == "list":
        return _list_schedules(connection, name, json=json)
    if name is None:
        raise UsageError(f"Name the schedule: depute schedules {action} AGENT.NAME")
    if action == "trigger":
        handle = connection.run_with_network(lambda network: network.trigger_schedule(name))
        print(format_json(handle.task.to_dict()) if json else collapse_whitespace(handle.id))
        return print_message(f"Follow it with: {connection.format_command('result', handle.id)}")
    operation = Network.pause_schedule if action == "pause" else Network.resume_schedule
    schedule = connection.run_with_network(lambda network: operation(network, name))
    if json:
        print(format_json(schedule.to_dict()))
    return print_message(collapse_whitespace(f"Next tick of {schedule.name}: {_format_next_tick(schedule)}."))


def _list_schedules(connection: ConnectionOptions, agent: str | None, *, json: bool) -> None:
    schedules, errors_by_agent = connection.run_with_network(lambda network: network.schedules(agent))
    if json:
        print(format_json([schedule.to_dict() for schedule in schedules]))
    elif schedules:
        table = Table("SCHEDULE", "CRON", "TIME ZONE", "NEXT TICK", "LAST TASK", box=None, pad_edge=False)
        for schedule in schedules:
            cells = schedule.name, schedule.cron, schedule.timezone, _format_next_tick(schedule), schedule.last_task_id
            table.add_row(*(build_text(collapse_whitespace(cell or "")) for cell in cells))
        print_table(table)
    elif not errors_by_agent:
        print_message("There are no schedules. Add one with `agent.add_schedule`.")
    for schedule in schedules:
        if schedule.skipped_count:
            ticks = format_count(schedule.skipped_count, "tick")
            print_message(f"{schedule.name} has skipped {ticks} while its last task was open.", style="yellow")
        if schedule.last_error:
            print_message(f"The last tick of {schedule.name} was rejected: {schedule.last_error}", style="red")
    for agent_name, error in sorted(errors_by_agent.items()):
        print_message(f"The schedules of {agent_name} are missing: {error}", style="yellow")
    if errors_by_agent and not schedules:
        raise typer.Exit(EXIT_FAILED)


def _format_next_tick(schedule: ScheduleInfo) -> str:
    if schedule.next_tick is None:
        return f"paused by {schedule.paused_by}"
    try:
        return schedule.next_tick.astimezone(ZoneInfo(schedule.timezone)).isoformat(" ")
    except KeyError, ValueError:  # the server's time zone database may be newer
        return schedule.next_tick.isoformat(" ")
