"""Replaces a data directory's content with a backup, whose open tasks are quarantined first."""

import asyncio
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from depute.auth.data_directory import LOCAL_ACCESS_FILE, is_server_running
from depute.backup.archive import extract_archive, sync_directory
from depute.backup.keys import prepare_key_files
from depute.engine.quarantine import quarantine_store
from depute.errors import SetupError
from depute.storage.copy_marker import is_copied_directory
from depute.storage.data_files import RESTORE_DIRECTORY, find_store_files, get_restore_marker_path
from depute.storage.sqlite.audit import copy_later_audit_rows
from depute.storage.sqlite.backend import open_sqlite


@dataclass(slots=True)
class RestoreReport:
    """What a restore did, for the operator."""

    backup_time: datetime | None = None
    quarantined_counts: dict[str, int] = field(default_factory=dict)
    """The number of open tasks in each store."""
    issuer_names: list[str] = field(default_factory=list)
    has_later_audit_records: bool = False
    """The audit logs of the replaced stores were readable, and their later records were kept."""
    replaced_directory: Path | None = None
    """Holds everything that the restore replaced."""


def restore_backup(path: Path, data_directory: Path, operator: str, *, keep_tokens: bool) -> RestoreReport:
    """Restore the backup at `path` into `data_directory`. Subdirectories that the backup lacks are left as they are.

    Args:
        operator: Who restores it, for the audit log.
        keep_tokens: Keep the issuer's keys, and thereby the tokens that they signed.

    Raises:
        SetupError: The backup is damaged, a server uses `data_directory`, or a file cannot be read or written.
    """
    work_directory = data_directory / RESTORE_DIRECTORY
    try:
        path.open("rb").close()  # report a wrong path before any directory is created
        data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        work_directory.mkdir(mode=0o700, exist_ok=True)
        with _lock_data_directory(data_directory):
            shutil.rmtree(staging_directory := work_directory / "staging", ignore_errors=True)
            staging_directory.mkdir(mode=0o700)
            try:
                report = RestoreReport(extract_archive(path, staging_directory).created)
                for store in find_store_files(staging_directory):
                    name = store.parent.relative_to(staging_directory).as_posix()
                    if copy_later_audit_rows(data_directory / name / store.name, store):
                        report.has_later_audit_records = True
                    report.quarantined_counts[name] = asyncio.run(_quarantine_file(store, operator, report))
                report.issuer_names = prepare_key_files(staging_directory, data_directory, keep_tokens=keep_tokens)
                report.replaced_directory = _swap_entries(staging_directory, data_directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        raise SetupError(f"Cannot restore {path} ({error.strerror}: {error.filename or data_directory}).") from None
    return report


async def _quarantine_file(path: Path, operator: str, report: RestoreReport) -> int:
    async with open_sqlite(path) as storage:
        return await quarantine_store(storage, operator, report.backup_time)


@contextmanager
def _lock_data_directory(data_directory: Path) -> Iterator[None]:
    """Hold the lock of every store, which excludes servers, and one that excludes another restore."""
    stores = find_store_files(data_directory, include_missing=True)
    with ExitStack() as stack:
        for path in (data_directory / RESTORE_DIRECTORY / "restore", *stores):
            try:
                stack.enter_context(FileLock(path.with_suffix(".lock"), mode=0o600, blocking=False))
            except Timeout:
                raise _build_in_use_error(path.parent) from None
        # A server on PostgreSQL locks no file.
        sqlite_directories = {store.parent for store in stores if not is_copied_directory(store.parent)}
        for path in data_directory.glob(f"*/{LOCAL_ACCESS_FILE}"):
            with suppress(SetupError):  # a corrupt file is a reason to restore
                if path.parent not in sqlite_directories and is_server_running(path):
                    break
        else:
            yield
            return
        raise _build_in_use_error(path.parent)


def _build_in_use_error(directory: Path) -> SetupError:
    return SetupError(
        f"Another process is using {directory}, so nothing was restored. Stop it, or pass another --data."
    )


def _swap_entries(staging_directory: Path, data_directory: Path) -> Path | None:
    """Rename entries, since the data directory itself may be a mount point. Return where the old ones are."""
    work_directory, marker = staging_directory.parent, get_restore_marker_path(data_directory)
    names = sorted(path.name for path in staging_directory.iterdir())
    marker.touch()
    sync_directory(work_directory)
    replaced_directory = None
    if existing_names := [name for name in names if (data_directory / name).exists(follow_symlinks=False)]:
        prefix = f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
        replaced_directory = work_directory / Path(tempfile.mkdtemp(prefix=prefix, dir=work_directory)).name
        for name in existing_names:
            (data_directory / name).rename(replaced_directory / name)
        sync_directory(replaced_directory)
    for name in names:
        (staging_directory / name).rename(data_directory / name)
    sync_directory(data_directory)
    marker.unlink()
    sync_directory(work_directory)
    return replaced_directory
