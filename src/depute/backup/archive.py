"""The backup file: a ZIP archive of a data directory, with a manifest that holds the SHA-256 hash of each file."""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

from pydantic import AfterValidator, AwareDatetime, ValidationError

from depute.errors import SetupError
from depute.protocol.base import Model

FORMAT_VERSION = 1
MANIFEST_NAME = "depute-backup.json"
MEMBER_PREFIX = "data/"
_CHUNK_BYTES = 1024 * 1024


def _validate_relative_path(path: str) -> str:
    if Path(path).anchor or not Path(path).parts or ".." in Path(path).parts:
        raise ValueError(f"{path!r} is outside the data directory")
    return path


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


class _Versioned(Model):
    format: int


class Manifest(_Versioned):
    """The content of a backup. Paths are relative to the data directory, and use forward slashes."""

    created: AwareDatetime
    """The backup holds every commit before this time."""
    directories: list[RelativePath]
    files: dict[RelativePath, str]
    """The SHA-256 hash of each file, in hexadecimal."""


def copy_and_hash(source: IO[bytes], target: IO[bytes]) -> str:
    """Copy `source` to `target`, and return the SHA-256 hash of the content."""
    digest = hashlib.sha256()
    while chunk := source.read(_CHUNK_BYTES):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


@contextmanager
def create_private_file(path: Path) -> Iterator[IO[bytes]]:
    """Create `path` with mode 0600, and flush it to disk when the block ends."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Make the creations and renames in `directory` durable. Windows cannot open a directory."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_backup_file(path: Path) -> bool:
    """Whether `path` is a ZIP archive with a backup's manifest."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return MANIFEST_NAME in archive.namelist()


def extract_archive(path: Path, output_directory: Path) -> Manifest:
    """Verify the backup at `path` while extracting it into `output_directory`, and return its manifest.

    Raises:
        SetupError: The file is no backup, is damaged, or has the format of a later release.
        OSError: A file cannot be read or written.
    """
    member = MANIFEST_NAME
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _parse_manifest(archive.read(member), path)
            for name in sorted(manifest.directories):
                (output_directory / name).mkdir(mode=0o700, parents=True)
            for member, expected_hash in manifest.files.items():
                with (
                    archive.open(MEMBER_PREFIX + member) as source,
                    create_private_file(output_directory / member) as file,
                ):
                    if copy_and_hash(source, file) != expected_hash:
                        raise zipfile.BadZipFile("its SHA-256 hash differs from the manifest's")
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError) as error:
        if member == MANIFEST_NAME and not isinstance(error, ValidationError):
            raise SetupError(f"{path} is truncated or damaged, or was not written by `depute backup`.") from None
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise SetupError(f"The backup {path} is damaged at {member} ({cause}). Use another backup.") from None
    for name in manifest.directories:
        sync_directory(output_directory / name)
    return manifest


def _parse_manifest(data: bytes, path: Path) -> Manifest:
    if (version := _Versioned.model_validate_json(data).format) > FORMAT_VERSION:
        raise SetupError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade Depute.")
    return Manifest.model_validate_json(data)
