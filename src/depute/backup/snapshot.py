"""Writes a backup of a data directory while its servers run."""

import sqlite3
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from depute.auth.agent_identity import CREDENTIALS_FILE
from depute.auth.data_directory import BROKER_NAME, LOCAL_ACCESS_FILE
from depute.auth.keystore import KEYSTORE_FILE
from depute.backup.archive import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    MEMBER_PREFIX,
    Manifest,
    copy_and_hash,
    create_private_file,
    is_backup_file,
    sync_directory,
)
from depute.errors import SetupError
from depute.storage.blobs.object_store import DIRECTORY_NAME as BLOB_DIRECTORY
from depute.storage.data_files import RESTORE_DIRECTORY, find_store_files, reject_incomplete_restore
from depute.storage.sqlite.file import find_damage, get_damage_marker_path, open_existing_file

_REBUILT_PATTERNS = (f"*/{LOCAL_ACCESS_FILE}", f"{BROKER_NAME}/task-index.*")
"""A server writes these files again from the others."""
_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_SIDE_SUFFIXES = ("-wal", "-shm", "-journal")


def create_backup(data_directory: Path, path: Path) -> Manifest:
    """Write a backup of `data_directory` to `path` atomically, with mode 0600, and return its manifest.

    Raises:
        SetupError: There is nothing to back up, a database is damaged, or a file cannot be read or written.
    """
    try:
        _check_paths(data_directory, path)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as name:
            with (
                create_private_file(temporary_path := Path(name, "backup")) as file,
                zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            ):
                manifest = _ArchiveWriter(data_directory, archive, Path(name, "database")).write_directory()
            temporary_path.replace(path)
        sync_directory(path.parent)
    except OSError as error:
        raise SetupError(f"Cannot write the backup {path} ({error.strerror}: {error.filename or path}).") from None
    return manifest


def _check_paths(data_directory: Path, path: Path) -> None:
    reject_incomplete_restore(data_directory)
    has_keys = any(any(data_directory.glob(f"*/{name}")) for name in (KEYSTORE_FILE, CREDENTIALS_FILE))
    if not (has_keys or find_store_files(data_directory)):
        raise SetupError(f"There are no tasks or keys in {data_directory}. Pass a server's data directory as --data.")
    if not path.parent.is_dir():
        raise SetupError(f"Cannot write the backup {path}, because the directory {path.parent} does not exist.")
    if path.resolve().is_relative_to(data_directory.resolve()):
        raise SetupError(f"The backup {path} would be inside the data directory {data_directory}. Pass another path.")
    if path.exists() and not is_backup_file(path):
        raise SetupError(f"{path} exists and is not a backup, so it is not replaced. Pass another file name.")


@contextmanager
def _report_database_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise SetupError(f"Cannot back up the database {path}: {error}. No backup was written.") from None


class _ArchiveWriter:
    """`scratch_path` holds the copy of one database at a time."""

    def __init__(self, data_directory: Path, archive: zipfile.ZipFile, scratch_path: Path) -> None:
        self._data_directory, self._archive, self._scratch_path = data_directory, archive, scratch_path
        self._manifest = Manifest(format=FORMAT_VERSION, created=datetime.now(UTC), directories=[], files={})

    def write_directory(self) -> Manifest:
        self._add_databases(stores := find_store_files(self._data_directory))
        # Blobs are immutable and precede the commit that refers to them, so a later listing misses none.
        excluded = {file for store in stores for file in _list_store_files(store)}
        for directory, subdirectories, file_names in self._data_directory.walk(
            on_error=_raise_unless_deleted, follow_symlinks=True
        ):
            if directory == self._data_directory:
                subdirectories[:] = set(subdirectories) - {RESTORE_DIRECTORY}
            else:
                self._manifest.directories.append(self._get_relative_name(directory))
            for path in (directory / name for name in sorted(file_names)):  # a database precedes its side files
                if path not in excluded and path.is_file():
                    with suppress(FileNotFoundError):
                        excluded.update(self._add_other_file(path))
        self._archive.writestr(MANIFEST_NAME, self._manifest.to_json())
        return self._manifest

    def _add_other_file(self, path: Path) -> list[Path]:
        """Return the files that the copy of `path` makes redundant."""
        if any(map(path.relative_to(self._data_directory).full_match, _REBUILT_PATTERNS)):
            return []
        with path.open("rb") as file:
            is_database = file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
        # A blob must keep its bytes, even if it is an uploaded database.
        if is_database and BLOB_DIRECTORY not in path.relative_to(self._data_directory).parts[1:]:
            self._add_databases([path])
            return _list_side_files(path)
        self._add_file(path, path)
        return []

    def _add_databases(self, paths: list[Path]) -> None:
        """Begin all read transactions before the first copy, so that the snapshots are only milliseconds apart."""
        with ExitStack() as stack:
            connections = []
            for path in paths:
                with _report_database_errors(path):
                    connections.append(stack.enter_context(closing(open_existing_file(path))))
            for path, connection in zip(paths, connections, strict=True):
                with _report_database_errors(path):
                    connection.execute("BEGIN")
                    connection.execute("SELECT 1 FROM sqlite_schema LIMIT 1").fetchall()  # the first read fixes it
            for path, connection in zip(paths, connections, strict=True):
                with _report_database_errors(path), closing(sqlite3.connect(self._scratch_path)) as copy:
                    copy.execute("PRAGMA synchronous = OFF")
                    connection.backup(copy)
                    connection.close()  # the server cannot reset its WAL during the read transaction
                    if reason := find_damage(copy):
                        raise sqlite3.DatabaseError(f"it is damaged ({reason})")
                self._add_file(self._scratch_path, path)
                self._scratch_path.unlink()

    def _add_file(self, content_path: Path, original_path: Path) -> None:
        name = self._get_relative_name(original_path)
        with content_path.open("rb") as file, self._archive.open(MEMBER_PREFIX + name, "w", force_zip64=True) as member:
            self._manifest.files[name] = copy_and_hash(file, member)

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self._data_directory).as_posix()


def _list_side_files(database: Path) -> list[Path]:
    return [database.with_name(database.name + suffix) for suffix in _SQLITE_SIDE_SUFFIXES]


def _list_store_files(store: Path) -> list[Path]:
    return [store, store.with_suffix(".lock"), get_damage_marker_path(store), *_list_side_files(store)]


def _raise_unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
