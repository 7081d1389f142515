"""The data directory (`--data`), with one owner-only subdirectory for the broker and one for each agent."""

import os
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, ValidationError

from depute.errors import SetupError
from depute.protocol.base import Model

BROKER_NAME = "broker"
"""The name of the broker and of its subdirectory, which is therefore not a valid agent name."""
EXTERNAL_STORE_PREFIX = f"{BROKER_NAME}/outside"
"""The namespace of external agents' stores, which keeps them apart from a later native agent of the same name."""
LOCAL_ACCESS_FILE = "local.json"


def write_private_file(path: Path, content: Model, *, replace: bool = True) -> None:
    """Atomically write `content` as JSON to `path`, with mode 0600. With `replace=False`, keep an existing file.

    Raises:
        SetupError: The file cannot be written.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            with os.fdopen(os.open(temporary_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(content.to_json())
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(temporary_path, path)
    except FileExistsError:
        if replace or not path.is_file():
            raise SetupError(f"{path.parent} is not a directory. Set --data to a writable directory.") from None
    except OSError as error:
        raise SetupError(f"Cannot write {path} ({error.strerror}). Set --data to a writable directory.") from None


def read_private_file[M: Model](path: Path, model: type[M]) -> M | None:
    """Parse the JSON file at `path` as `model`, or return None if it does not exist.

    Raises:
        SetupError: The file is unreadable or corrupt.
    """
    try:
        return model.model_validate_json(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise SetupError(f"Cannot read {path} ({error.strerror}). Check its owner and permissions.") from None
    except ValidationError:
        raise SetupError(f"{path} is corrupt. Restore it from a backup, or delete it to generate a new one.") from None


class WatchedFile:
    """Detects by polling that another process has replaced the file at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fingerprint = self._read_fingerprint()

    def has_changed(self) -> bool:
        """Return whether the file has changed since the previous call."""
        previous_fingerprint, self._fingerprint = self._fingerprint, self._read_fingerprint()
        return previous_fingerprint != self._fingerprint

    def _read_fingerprint(self) -> tuple[int, ...]:
        try:
            # Open the file, so that an unreadable one counts as changed again when it becomes readable.
            with self.path.open("rb") as file:
                stat_result = os.fstat(file.fileno())
        except OSError:
            return ()
        return stat_result.st_ino, stat_result.st_mtime_ns, stat_result.st_size


class LocalAccess(Model):
    """The URL and token that a server writes to its subdirectory, as defaults for clients run by the same user."""

    url: str
    token: str = Field(repr=False)

    def write_to_directory(self, directory: Path) -> None:
        """Write the local access file in `directory`. Raises SetupError if it cannot be written."""
        write_private_file(directory / LOCAL_ACCESS_FILE, self)


def find_local_access(data_directory: Path, *, url: str | None = None) -> LocalAccess | None:
    """Return the credentials in `data_directory` for the server at `url`, or None if there are none.

    Without `url`, prefer a running broker, then a running agent, then the server that started last.
    """
    paths = sorted(
        data_directory.glob(f"*/{LOCAL_ACCESS_FILE}"), key=lambda path: path.stat().st_mtime_ns, reverse=True
    )
    if url is None and len(paths) > 1:  # a standalone agent that started later must not shadow the broker
        paths.sort(
            key=lambda path: (False, path.parent.name != BROKER_NAME) if is_server_running(path) else (True, True)
        )
    for path in paths:
        access = read_private_file(path, LocalAccess)
        if access and (url is None or _normalize_url(url).startswith(_normalize_url(access.url))):
            return access
    return None


def _normalize_url(url: str) -> str:
    return f"{url.replace('//localhost:', '//127.0.0.1:')}/"


def is_server_running(access_path: Path) -> bool:
    """Whether the address in the local access file at `access_path` accepts connections."""
    address = urlsplit(access.url if (access := read_private_file(access_path, LocalAccess)) else "")
    try:
        socket.create_connection(
            (address.hostname, address.port or (443 if address.scheme == "https" else 80)), timeout=0.2
        ).close()
    except OSError:
        return False
    return True
