"""The `database` commands."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from pydantic import SecretStr

from depute.auth.data_directory import EXTERNAL_STORE_PREFIX, read_private_file
from depute.auth.keystore import KEYSTORE_FILE, Keystore
from depute.settings import parse_database_url
from depute.storage.copy_marker import write_copy_marker
from depute.storage.data_files import RESTORE_DIRECTORY
from depute.storage.factory import require_postgres
from depute_cli.exit_status import UsageError
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, KeepTokensOption
from depute_cli.terminal import format_count, print_message

_SQLITE_FILE_NAMES = ("tasks.db", "directory.db")

commands = typer.Typer(rich_markup_mode=None)
database_commands = typer.Typer(help="Manage data in PostgreSQL.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(database_commands, name="database")


@database_commands.command("copy")
def copy_database(
    source: Annotated[
        str, typer.Argument(metavar="FROM", help="A data directory, or the subdirectory of one agent or the broker.")
    ],
    target: Annotated[str, typer.Argument(metavar="TO", envvar="DEPUTE_DATABASE", help="A postgresql:// URL.")],
) -> None:
    """Copy the data of stopped servers from SQLite to PostgreSQL."""
    url = _parse_url_argument("TO", target)
    if "://" in source:  # the message omits the value, which may contain a password
        raise UsageError("FROM must be a data directory, not a URL.")
    files = _find_sqlite_files(Path(source).expanduser().resolve())
    names = [_get_store_name(file.parent) for file in files]
    if not files:
        raise UsageError(
            f"There is no {' or '.join(_SQLITE_FILE_NAMES)} in {source}. Pass a server's --data directory."
        )
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise UsageError(f"{source} contains more than one store of {', '.join(duplicates)}. Pass one data directory.")
    require_postgres()
    from depute.server.issuer_keys import KEYS_DOCUMENT
    from depute.storage.postgres.copying import Source, copy_stores

    sources = []
    for name, file in zip(names, files, strict=True):
        keystore = read_private_file(file.with_name(KEYSTORE_FILE), Keystore)
        sources.append(Source(name, file, {KEYS_DOCUMENT: keystore.to_json()} if keystore else {}))
    for name, task_count in zip(names, asyncio.run(copy_stores(sources, url)), strict=True):
        print_message(f"Copied {name}, with {format_count(task_count, 'task')}.")
    for file in files:
        write_copy_marker(file.parent)
    print_message("From now on, start the servers with --database or DEPUTE_DATABASE.")


@database_commands.command("quarantine")
def quarantine_restored_database(
    target: Annotated[str, typer.Argument(metavar="URL", envvar="DEPUTE_DATABASE", help="A postgresql:// URL.")],
    agents: Annotated[
        list[str] | None,
        typer.Option("--agent", metavar="AGENT", help="Only this agent's schema was restored. May be repeated."),
    ] = None,
    keep_tokens: KeepTokensOption = False,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Block the open tasks of a restored database for review, and void its tokens. Run it before any server starts."""
    url = _parse_url_argument("URL", target)
    require_postgres()
    from depute.backup.postgres import quarantine_database
    from depute_cli.commands.backup import get_operator, print_restore_report

    report = asyncio.run(quarantine_database(url, data, get_operator(), agents or [], keep_tokens=keep_tokens))
    print_message(f"Quarantined {', '.join(report.quarantined_counts)}.")
    print_restore_report(report, keep_tokens=keep_tokens)


def _parse_url_argument(name: str, value: str) -> SecretStr:
    try:
        return parse_database_url(SecretStr(value))
    except ValueError as error:
        raise UsageError(f"{name}: {error}.") from None


def _find_sqlite_files(path: Path) -> list[Path]:
    if path.name in _SQLITE_FILE_NAMES and path.is_file():
        return [path]
    files = (file for name in _SQLITE_FILE_NAMES for file in path.rglob(name))
    return sorted(file for file in files if RESTORE_DIRECTORY not in file.relative_to(path).parts)


def _get_store_name(directory: Path) -> str:
    is_external = directory.match(f"{EXTERNAL_STORE_PREFIX}/*")
    return f"{EXTERNAL_STORE_PREFIX}/{directory.name}" if is_external else directory.name
