"""The `audit` commands."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import typer

from depute.audit.export import iter_audit_records, list_audited_agents
from depute.audit.files import ExportFormat, ExportWriter, InvalidExport
from depute.audit.verification import VerifiedChain, verify_export
from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.audit import AuditQuery
from depute.protocol.errors import Forbidden, Unauthenticated
from depute.search.times import parse_time_bound
from depute.times import format_time
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.terminal import collapse_whitespace, escape_controls, format_count, print_message

commands = typer.Typer(rich_markup_mode=None)
audit_commands = typer.Typer(help="Export and verify the audit log.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(audit_commands, name="audit")


@audit_commands.command("export")
@add_connection_options
def export_audit_log(
    connection: ConnectionOptions,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="AGENT", help="Only this agent. May be repeated.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="From this time: 2h, yesterday, 2027-01-31 14:30.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Before this time. A date includes its whole day.")
    ] = None,
    export_format: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", case_sensitive=False, help="Default: csv for a .csv file, and otherwise jsonl."),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write this file. Default: stdout.")] = None,
) -> None:
    """Write the audit log as JSON Lines or CSV. It needs an approver's token."""
    query = AuditQuery(since=_parse_limit("since", since), until=_parse_limit("until", until))
    if query.since and query.until and query.since >= query.until:
        raise UsageError(f"--since {since} is not before --until {until}, so no record can match.")
    selected_format: ExportFormat = export_format or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
    errors: dict[str, DeputeError] = {}

    async def write_records(network: Network) -> int:
        clients = await list_audited_agents(await network.get_directory(), agents or [])
        with _open_output(output and output.expanduser()) as file:
            writer = ExportWriter(file, selected_format)
            for client in clients:
                try:
                    async for record in iter_audit_records(client, query):
                        writer.write_record(record)
                except Forbidden, Unauthenticated:
                    raise
                except DeputeError as error:
                    errors[client.name] = error
            selection = query.to_dict() | {"agents": agents, "incomplete": sorted(errors)}
            writer.write_end(format_time(datetime.now(UTC)), {key: value for key, value in selection.items() if value})
        return writer.record_count

    print_message(f"Exported {format_count(connection.run_with_network(write_records), 'record')}.")
    if errors:
        raise DeputeError("\n".join(f"Records of {name} are missing: {error}" for name, error in errors.items()))


@audit_commands.command("verify")
@add_connection_options
def verify_audit_export(
    connection: ConnectionOptions,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `depute audit export` wrote.")],
    online: Annotated[
        bool, typer.Option("--online", help="Also compare each agent's last record with that agent's own log.")
    ] = False,
) -> None:
    """Check that no record in an export was changed, removed, reordered or inserted."""
    try:
        chains, details = verify_export(file.expanduser())
        if online:
            connection.run_with_network(lambda network: _compare_with_agents(network, chains))
    except InvalidExport as error:
        raise DeputeError(collapse_whitespace(f"{file} failed verification. {error}")) from None
    for agent, chain in chains.items():
        erased = f" ({chain.erased_count:,} with erased arguments)" if chain.erased_count else ""
        print(escape_controls(f"{agent}: records {chain.first} to {chain.last}{erased}, last hash {chain.last_hash}"))
    if incomplete := details.get("incomplete"):
        raise DeputeError(f"{file} is unchanged but incomplete: the export could not read {', '.join(incomplete)}.")
    record_count = sum(chain.last - chain.first + 1 for chain in chains.values())
    print_message(f"{file} is intact: {format_count(record_count, 'record')}{_describe_selection(details)}.")


async def _compare_with_agents(network: Network, chains: dict[str, VerifiedChain]) -> None:
    """A hash covers all earlier records, so one comparison finds a chain that was recomputed on either side."""
    directory = await network.get_directory()
    for agent, chain in chains.items():
        records = iter_audit_records(await directory.find_agent(agent), AuditQuery(first=chain.last, last=chain.last))
        if not (hashes := [record.hash async for record in records]):
            raise InvalidExport(f"Record {chain.last} of {agent} is not in its log: it has expired, or was deleted.")
        if hashes != [chain.last_hash]:
            raise InvalidExport(
                f"Record {chain.last} of {agent} has another hash in its log, so a chain was rewritten."
            )


def _describe_selection(details: dict[str, Any]) -> str:
    return "".join(f", {key} {details[key]}" for key in ("since", "until") if key in details)


def _parse_limit(name: str, text: str | None) -> datetime | None:
    try:
        return None if text is None else parse_time_bound(text, is_end=name == "until")
    except ValueError as error:
        raise UsageError(f"--{name}: {error}.") from None


@contextmanager
def _open_output(path: Path | None) -> Iterator[IO[str]]:
    """A file is private, and appears only when it is complete."""
    if path is None:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(newline="")
        yield sys.stdout
        return
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
            (temporary_path := Path(directory, "export")).touch(mode=0o600)
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                yield file
            temporary_path.replace(path)
    except OSError as error:
        raise DeputeError(f"Cannot write {path} ({error.strerror}). Pass another --output.") from None
