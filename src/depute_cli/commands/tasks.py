"""The `tasks`, `trace`, `cancel` and `clear` commands."""

import asyncio
import shlex
from datetime import UTC, datetime
from heapq import merge
from typing import Annotated

import typer
from rich.table import Table

from depute.client.network import Network
from depute.errors import DeputeError, suggest_names
from depute.protocol.base import Json
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import InvalidParams
from depute.protocol.models import INTERRUPTED_STATES, TERMINAL_STATES, Task, TaskState
from depute.remote.task_tree import TaskNode, fetch_task_node
from depute.search.requests import parse_search_request
from depute_cli.ask_trace import AskTrace
from depute_cli.blocked import get_blocked, summarize_blocked
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import EXIT_FAILED, UsageError
from depute_cli.options import JsonOption, TaskIdArgument
from depute_cli.task_follower import print_effects
from depute_cli.terminal import build_text, collapse_whitespace, format_json, get_console, print_message, print_table
from depute_cli.trace import build_step_tree, build_task_tree, format_duration, format_state

_STATES_BY_FILTER = {state.label: {state} for state in TaskState if state is not TaskState.UNSPECIFIED} | {
    "waiting": INTERRUPTED_STATES,
    "blocked": {TaskState.WORKING, *INTERRUPTED_STATES},
}
_MIN_TIMESTAMP = datetime.min.replace(tzinfo=UTC)

commands = typer.Typer(rich_markup_mode=None)


@commands.command("tasks")
@add_connection_options
def list_tasks(
    connection: ConnectionOptions,
    agent: Annotated[str | None, typer.Argument(metavar="AGENT", help="List only this agent's tasks.")] = None,
    state: Annotated[
        str | None, typer.Option("--state", metavar="STATE", help=f"One of {', '.join(_STATES_BY_FILTER)}.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Words in the task's id, skill, idempotency key or arguments.")
    ] = None,
    skill: Annotated[str | None, typer.Option(metavar="NAME", help="AGENT.SKILL, or a skill of any agent.")] = None,
    caller: Annotated[str | None, typer.Option(metavar="NAME", help="The person or agent that sent the call.")] = None,
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="The idempotency key.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Last updated since: 2h, yesterday, 14:30, 2027-01-31.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Last updated before this time. A day is included.")
    ] = None,
    roots: Annotated[bool, typer.Option("--roots", help="Leave out the tasks that another task delegated.")] = False,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The maximum number of tasks.")] = 50,
    json: JsonOption = False,
) -> None:
    """List the newest tasks, and every task whose outcome is unknown."""
    if state is not None and state not in _STATES_BY_FILTER:
        raise UsageError(f"Unknown --state {state!r}. {suggest_names(state, _STATES_BY_FILTER)}")
    filters: Json = {"search": search, "skill": skill, "caller": caller, "key": key, "since": since, "until": until}
    given_options = [f"--{name} {shlex.quote(value)}" for name, value in filters.items() if value] + ["--roots"] * roots
    filters |= {"roots_only": roots, "blocked_only": state == "blocked"}
    try:
        parse_search_request(filters)
    except InvalidParams as error:
        raise UsageError(" ".join(f"Invalid --{name}: {text}." for name, text in error.violations.items())) from None

    async def fetch_tasks(network: Network) -> tuple[list[Task], list[Task], dict[str, DeputeError]]:
        task_states = _STATES_BY_FILTER[state] if state else [None]
        requests = [network.tasks(agent, state=task_state, limit=limit, **filters) for task_state in task_states]
        (unknown_outcomes, errors), *responses = await asyncio.gather(network.unknown_outcomes(agent), *requests)
        task_lists = (tasks for tasks, _ in responses)
        newest_first = merge(*task_lists, key=lambda task: task.status.timestamp or _MIN_TIMESTAMP, reverse=True)
        for _, response_errors in responses:
            errors |= response_errors
        return list(newest_first)[:limit], unknown_outcomes, errors

    tasks, unknown_outcomes, errors_by_agent = connection.run_with_network(fetch_tasks)
    if state in (None, "failed") and not given_options:
        tasks = list({task.id: task for task in [*tasks, *unknown_outcomes]}.values())
    if json:
        print(format_json([task.to_dict() for task in tasks]))
    elif tasks:
        _print_task_table(tasks)
    elif not errors_by_agent:
        options = " ".join([f"--state {state}"] * bool(state) + given_options)
        print_message(f"No task matches {options}." if options else "There are no tasks yet.")
    for task in unknown_outcomes:
        task_id, clear_command = collapse_whitespace(task.id), connection.format_command("clear", task.id)
        print_message(f"Outcome unknown: check what {task_id} did, and then run: {clear_command}", style="red")
    for reason in dict.fromkeys(map(str, errors_by_agent.values())):
        names = ", ".join(sorted(name for name, error in errors_by_agent.items() if str(error) == reason))
        print_message(f"The tasks of {names} may be missing or out of date: {reason}", style="yellow")
    if errors_by_agent and not tasks:
        raise typer.Exit(EXIT_FAILED)


@commands.command("trace")
@add_connection_options
def trace_task(connection: ConnectionOptions, task_id: TaskIdArgument, json: JsonOption = False) -> None:
    """Show a task's delegation tree, with its steps and durations."""
    if ask_trace := AskTrace.load(connection.data, task_id):
        return _print_ask_trace(ask_trace, connection, json=json)
    root = connection.run_with_network(lambda network: network.tree(task_id))
    if json:
        print(format_json(_serialize_node(root)))
    else:
        get_console().print(build_task_tree(root))
    if root.task and (parent_id := get_task_info(root.task).parent):
        print_message(f"This task was delegated by {collapse_whitespace(parent_id)}.")
    return None


def _print_ask_trace(trace: AskTrace, connection: ConnectionOptions, *, json: bool) -> None:
    async def fetch_children(network: Network) -> list[TaskNode]:
        directory = await network.get_directory()
        return await asyncio.gather(*(fetch_task_node(directory, step.task_id) for step in trace.steps if step.task_id))

    children = connection.run_with_network(fetch_children)
    if json:
        print(format_json(trace.to_dict() | {"children": [_serialize_node(child) for child in children]}))
    else:
        summary = f'  {trace.outcome}  "{collapse_whitespace(trace.request)}"\n'
        label = build_text(("depute ask", "bold"), summary, (trace.id, "dim"))
        get_console().print(build_step_tree(label, trace.steps, children))


@commands.command("cancel")
@add_connection_options
def cancel_task(connection: ConnectionOptions, task_id: TaskIdArgument, json: JsonOption = False) -> None:
    """Cancel a task and its descendants."""

    async def request_cancellation(network: Network) -> Task:
        return await (await network.attach(task_id)).cancel()

    task = connection.run_with_network(request_cancellation)
    state = task.status.state
    if json:
        print(format_json(task.to_dict()))
    print_effects(task)
    if state in TERMINAL_STATES and state is not TaskState.CANCELED:
        raise DeputeError(f"Task {task.id} was not canceled: it has ended as {state.label}.")
    print_message(f"Task {task.id} is canceled." if state in TERMINAL_STATES else f"Task {task.id} is being canceled.")


@commands.command("clear")
@add_connection_options
def clear_unknown_outcome(connection: ConnectionOptions, task_id: TaskIdArgument, json: JsonOption = False) -> None:
    """Record that you have investigated a task's unknown outcome."""
    task = connection.run_with_network(lambda network: network.clear(task_id))
    if json:
        print(format_json(task.to_dict()))
    print_message(collapse_whitespace(f"Task {task.id} was cleared by {get_task_info(task).cleared_by or ''}."))


def _print_task_table(tasks: list[Task]) -> None:
    table = Table("TASK", "SKILL", "STATE", "AGE", box=None, pad_edge=False)
    if any(map(get_blocked, tasks)):
        table.add_column("BLOCKED AT")
    for task in tasks:
        info = get_task_info(task)
        skill = collapse_whitespace((info.skill or "").partition(".")[2])
        cells: list[str | tuple[str, str]] = [
            collapse_whitespace(task.id),
            skill,
            format_state(task),
            format_duration(info.created),
        ]
        blocked_cells = [summarize_blocked(task, blocked)] if (blocked := get_blocked(task)) else []
        table.add_row(*(build_text(cell) for cell in [*cells, *blocked_cells]))
    print_table(table)


def _serialize_node(node: TaskNode) -> Json:
    content: Json = {"task": node.task.to_dict()} if node.task else {"gap": node.error}
    return {"id": node.id, **content, "children": [_serialize_node(child) for child in node.children]}
