"""The `choices` command."""

from typing import Annotated

import typer
from rich.table import Table

from depute.client.network import Network
from depute.errors import DeputeError, suggest_names
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import JsonOption
from depute_cli.terminal import build_text, collapse_whitespace, format_count, format_json, print_message, print_table

_USAGE_BY_ACTION = {
    "list": "list",
    "record": "record AGENT.SKILL TEXT",
    "delete": "delete ID",
    "clear": "clear [CALLER]",
}

commands = typer.Typer(rich_markup_mode=None)


@commands.command("choices")
@add_connection_options
def manage_choices(
    connection: ConnectionOptions,
    action: Annotated[
        str, typer.Argument(metavar="ACTION", help=f"One of: {', '.join(_USAGE_BY_ACTION.values())}.")
    ] = "list",
    words: Annotated[list[str] | None, typer.Argument(metavar="ARGUMENTS", help="The action's arguments.")] = None,
    json: JsonOption = False,
) -> None:
    """List, record or delete the choices from which the chooser learns your needs."""
    match [action, *(words or ())]:
        case ["list"]:
            _list_choices(connection, json=json)
        case ["record", skill, *need_words] if need_words:
            choice = connection.run_with_network(lambda network: network.record_choice(" ".join(need_words), skill))
            print(format_json(choice.to_dict()) if json else collapse_whitespace(choice.id))
        case ["delete", choice_id]:
            if not (count := connection.run_with_network(lambda network: network.delete_choices(choice_id))):
                raise DeputeError(f"You have no recorded choice {choice_id}. List them with `depute choices`.")
            _print_deleted_count(count, json=json)
        case ["clear", *callers] if len(callers) <= 1:
            caller = callers[0] if callers else None
            count = connection.run_with_network(lambda network: network.delete_choices(caller=caller))
            _print_deleted_count(count, json=json)
        case _ if action in _USAGE_BY_ACTION:
            raise UsageError(f"Wrong number of arguments. Usage: depute choices {_USAGE_BY_ACTION[action]}")
        case _:
            raise UsageError(f"Unknown action {action!r}. {suggest_names(action, _USAGE_BY_ACTION)}")


def _list_choices(connection: ConnectionOptions, *, json: bool) -> None:
    choices = connection.run_with_network(Network.list_choices)
    if json:
        print(format_json([choice.to_dict() for choice in choices]))
    elif choices:
        table = Table("ID", "SKILL", "CHOSEN IN", "NEED", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for choice in choices:
            cells = choice.id, choice.skill, choice.agent or "", choice.need
            table.add_row(*(build_text(collapse_whitespace(cell)) for cell in cells))
        print_table(table)
    else:
        print_message("You have no recorded choices. Add one with `depute choices record AGENT.SKILL TEXT`.")


def _print_deleted_count(count: int, *, json: bool) -> None:
    if json:
        print(format_json({"count": count}))
    print_message(f"Deleted {format_count(count, 'choice')}.")
