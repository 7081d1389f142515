"""Loads cards from a URL, from card files or agent files, or from a directory of either."""

from pathlib import Path

from depute.agent_modules import isolate_agent_modules
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import parse_card
from depute_cli.arguments import describe_source, read_document
from depute_cli.commands.cards import is_python_reference, load_directory_entries
from depute_cli.connection import ConnectionOptions
from depute_cli.exit_status import UsageError
from depute_cli.loading import export_data_directory, load_agent_from_file, load_directory, load_file


def load_cards(source: str, data_directory: Path, *, is_baseline: bool) -> list[AgentCard]:
    """Return the cards at `source`. With `is_baseline`, those of agent files require authentication."""
    if "://" in source:
        entries = load_directory_entries(source, ConnectionOptions(None, None, data_directory))
        if not entries:
            raise UsageError(f"No agent is registered at {source}. Start one, or pass an agent file.")
        return [entry.card.model_copy(update={"name": entry.name}) for entry in entries]
    export_data_directory(data_directory)
    path = Path(source).expanduser()
    if path.is_dir() and not any(path.glob("*.py")) and (files := sorted(path.glob("*.json"))):
        return [card for file in files for card in _read_card_file(str(file))]
    with isolate_agent_modules():  # the baseline and the current version of a file have the same module name
        if path.is_dir():
            agents = load_directory(path)
        elif source.endswith(".py"):
            agents = load_file(path)
        elif is_python_reference(source):
            agents = [load_agent_from_file(source)]
        else:
            return _read_card_file(source)
    # Authentication is a server setting, not a property of the file, so it must not count as a breaking change.
    return [agent.card(anonymous=not is_baseline) for agent in agents]


def _read_card_file(source: str) -> list[AgentCard]:
    """Read one card, or a list of cards as `depute cards --json` prints it."""
    document = read_document(source)
    documents = document if isinstance(document, list) and document else [document]
    return [parse_card(card_document, describe_source(source)) for card_document in documents]
