"""The `generate` command."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from depute.codegen.output import ClientModule, describe_drift, find_orphaned_files, generate_modules, write_modules
from depute.errors import DeputeError
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import parse_card
from depute_cli.commands.card_sources import load_cards
from depute_cli.commands.cards import is_python_reference, load_directory_entries
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import EXIT_FAILED, UsageError
from depute_cli.terminal import escape_controls, format_count, print_message

commands = typer.Typer(rich_markup_mode=None)


@commands.command("generate")
@add_connection_options
def generate_clients(
    connection: ConnectionOptions,
    output: Annotated[Path, typer.Option(metavar="DIR", help="The directory for the modules.")],
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="AGENT", help="An agent's name, URL, card or Python file, or a DIR/ of such files."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit with status 1 if a module is out of date.")
    ] = False,
) -> None:
    """Write a typed client module for each agent. Default: every agent in the network."""
    output = output.expanduser()
    if output.exists() and not output.is_dir():
        raise UsageError(f"--output {output} is a file. Pass a directory, which gets one module for each agent.")
    with redirect_stdout(sys.stderr):  # an agent file may print during import
        cards = [card for source in sources or [""] for card in _load_source(source.strip(), connection)]
    if not cards:
        raise DeputeError("No agent is registered. Start one, or pass a card or an agent's Python file.")
    modules = generate_modules(cards, output)
    try:
        orphaned_paths = [] if sources else find_orphaned_files(modules, output)
        for path in orphaned_paths:
            print_message(f"{path}: its agent is not in the network. Delete the file if the agent was removed.")
        if check:
            _check_modules(modules, has_orphans=bool(orphaned_paths))
            return
        written_paths = write_modules(modules, output)
    except OSError as error:
        raise DeputeError(f"Cannot use --output {output}: {error}") from None
    for path in written_paths:
        print(path)
    print_message(f"Wrote {format_count(len(written_paths), 'module')}; {len(modules) - len(written_paths)} unchanged.")


def _load_source(source: str, connection: ConnectionOptions) -> list[AgentCard]:
    # A bare word is an agent's name even if a directory has that name, as the agent's own package may.
    is_path = source.endswith(".json") or is_python_reference(source) or Path(source).name != source
    if source and is_path and "://" not in source:
        cards = load_cards(source, connection.data, is_baseline=False)
    else:
        entries = load_directory_entries(source, connection)
        cards = [entry.card.model_copy(update={"name": entry.name}) for entry in entries]
    # Parsing rewrites some schemas, and every source of one card must give the same module.
    return [parse_card(card.to_dict(), f"The card of {card.name}") for card in cards]


def _check_modules(modules: list[ClientModule], *, has_orphans: bool) -> None:
    differences = [f"{module.path}: {difference}" for module in modules for difference in describe_drift(module)]
    for difference in differences:
        print(escape_controls(difference))
    if differences:
        print_message("The clients are out of date. Run the same command without --check.", style="red")
    if differences or has_orphans:
        raise typer.Exit(EXIT_FAILED)
    print_message(f"{format_count(len(modules), 'module')} up to date.")
