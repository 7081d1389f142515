"""The `backup` and `restore` commands. They use the data directory, and send no request."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

from depute.backup.restore import RestoreReport, restore_backup
from depute.backup.snapshot import create_backup
from depute.storage.copy_marker import is_copied_directory
from depute.storage.data_files import find_store_files
from depute.times import format_time
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, KeepTokensOption
from depute_cli.terminal import format_count, print_message

commands = typer.Typer(rich_markup_mode=None)


@commands.command("backup")
def back_up_data(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write. An earlier backup is replaced.")],
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Write the data directory to one file, while its servers run."""
    manifest = create_backup(data, file.expanduser())
    print_message(f"Wrote {file}, with {format_count(len(manifest.files), 'file')}. It holds private keys.")
    if all(is_copied_directory(store.parent) for store in find_store_files(data)):
        print_message("It holds no current tasks. Back up a PostgreSQL database with pg_dump.", style="yellow")


@commands.command("restore")
def restore_data(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `depute backup` wrote.")],
    keep_tokens: KeepTokensOption = False,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Restore a backup. Its open tasks are blocked until an approver has reviewed them."""
    report = restore_backup(file.expanduser(), data, get_operator(), keep_tokens=keep_tokens)
    print_message(f"Restored {file} into {data}.")
    print_restore_report(report, keep_tokens=keep_tokens)


def get_operator() -> str:
    """Return the operating system's user as the actor of an audit record."""
    try:
        return f"operator:{getpass.getuser()}"
    except OSError:  # a container may run under an id that has no name
        return "operator:unknown"


def print_restore_report(report: RestoreReport, *, keep_tokens: bool) -> None:
    """Tell the operator what a restore has done, and what is left to check."""
    time = format_time(report.backup_time) if report.backup_time else "the backup"
    if report.replaced_directory:
        print_message(f"What it replaced is in {report.replaced_directory}. Delete that when you no longer need it.")
    if report.has_later_audit_records:
        print_message(f"The audit log keeps what happened afterward: depute audit export --since {time}")
    if counts := {name: count for name, count in report.quarantined_counts.items() if count}:
        print_message(
            f"Blocked for review: {format_count(sum(counts.values()), 'open task')} "
            f"({', '.join(f'{name}: {count:,}' for name, count in counts.items())}). Start the servers, find them with "
            "`depute tasks --state blocked`, check their effects, and run `depute retry ID` or `depute cancel ID`.",
            style="yellow",
        )
    if not report.issuer_names:
        print_message("Tokens are unchanged, because the keys that sign them were not restored.")
    elif keep_tokens:
        print_message(f"Earlier tokens are valid. Compare `depute keys list` with your revocations since {time}.")
    else:
        print_message("Earlier tokens are void. Issue new ones with `depute token NAME`.")
    print_message(
        f"Idempotency keys that were first used after {time} are unknown, so a call that is sent again with such a key "
        "runs again. Schedules skip the ticks up to now.",
        style="yellow",
    )
