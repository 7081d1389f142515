"""The `cards` and `choose` commands."""

import os
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from depute.client.network import Network
from depute.errors import suggest_names
from depute.protocol.card_reader import parse_card
from depute.protocol.directory import DirectoryEntry
from depute.protocol.tools import extract_tools
from depute.ranking.selection import select_best_match
from depute.skills.export import Format, export
from depute_cli.arguments import describe_source, read_arguments, read_document
from depute_cli.card_table import print_card
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import InputOption, JsonOption
from depute_cli.terminal import build_text, collapse_whitespace, format_json, get_console, print_message

_FORMATS = ("table", "a2a", *get_args(Format))

commands = typer.Typer(rich_markup_mode=None)


@commands.command("cards")
@add_connection_options
def show_cards(
    connection: ConnectionOptions,
    source: Annotated[
        str | None,
        typer.Argument(metavar="NAME|URL|FILE", help="An agent, a URL, a card's JSON file or an agent's Python file."),
    ] = None,
    format: Annotated[str, typer.Option("--format", metavar="FORMAT", help=f"One of {', '.join(_FORMATS)}.")] = "table",
    json: JsonOption = False,
) -> None:
    """Show the agents' skills as tools."""
    if format not in _FORMATS:
        raise UsageError(f"Unknown --format {format!r}. {suggest_names(format, _FORMATS)}")
    entries = load_directory_entries(source and source.strip(), connection)
    if format == "a2a" or (json and format == "table"):
        cards = [entry.card.to_dict() for entry in entries]
        print(format_json(cards[0] if source and len(cards) == 1 else cards))
    elif format != "table":
        tools = [tool for entry in entries for tool in extract_tools(entry.card, entry.name)]
        print(format_json(export(tools, cast(Format, format))))
    else:
        for entry in entries:
            print_card(entry)
    if not entries:
        print_message("No agent is registered. Add one with `depute serve FILE --broker URL`.")


@commands.command("choose")
@add_connection_options
def rank_skills(
    connection: ConnectionOptions,
    words: Annotated[list[str], typer.Argument(metavar="TEXT", help="The query, in natural language.")],
    source: InputOption = None,
    limit: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="The maximum number of skills.")] = 5,
    min_confidence: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Exit with status 1 below this confidence. Default: 0.8."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Rank the skills for a query, with explanations. With --input, rank only those that accept these arguments."""
    query = " ".join(words)
    arguments = read_arguments(source) if source else None
    matches = connection.run_with_network(
        lambda network: network.rank(query, arguments=arguments, limit=limit, min_confidence=min_confidence)
    )
    if json:
        print(format_json([match.to_dict() for match in matches]))
    for match in [] if json else [match for match in matches if match.fits or match.score]:
        fit_label = ("fits", "green") if match.fits else ("does not fit", "dim")
        name = collapse_whitespace(match.name)
        confidence = "" if match.confidence is None else f"  confidence {match.confidence:.0%}"
        get_console().print(build_text((name, "bold cyan"), f"  {match.score:.2f}  ", fit_label, confidence))
        get_console().print(build_text("  ", collapse_whitespace(match.why)))
    if reason := select_best_match(query, matches, with_arguments=arguments is not None).words_alone:
        print_message(f"Lexical ranking only: {reason}.")


def is_python_reference(source: str) -> bool:
    """Return whether `source` has the form FILE.py or FILE.py:NAME."""
    return source.endswith(".py") or source.rpartition(":")[0].endswith(".py")


def load_directory_entries(source: str | None, connection: ConnectionOptions) -> list[DirectoryEntry]:
    """Return the agents at `source`: a URL, a Python file, a card file, an agent's name, or None for all agents."""
    if not source:
        return connection.run_with_network(Network.agents)
    if "://" in source:  # cards are public, and the token is not meant for this URL
        os.environ.pop("DEPUTE_TOKEN", None)
        return ConnectionOptions(source, None, connection.data).run_with_network(Network.agents)
    if is_python_reference(source):
        from depute_cli.loading import export_data_directory, load_agent_from_file

        export_data_directory(connection.data)
        card = load_agent_from_file(source).card()
    elif source == "-" or source.endswith(".json") or "/" in source or Path(source).is_file():
        card = parse_card(read_document(source), describe_source(source))
    else:

        async def fetch_entry(network: Network) -> DirectoryEntry:
            return (await (await network.get_directory()).find_agent(source)).endpoint.listing

        return [connection.run_with_network(fetch_entry)]
    return [DirectoryEntry(name=card.name, card=card, up=True)]
