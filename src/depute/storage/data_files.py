"""The SQLite stores in a data directory, and the subdirectory in which `depute restore` works."""

from pathlib import Path

from depute.errors import SetupError

RESTORE_DIRECTORY = ".restore"
"""No agent's name begins with a dot."""
_STORE_PATTERNS = ("*/tasks", "broker/directory", "broker/outside/*/tasks")


def find_store_files(data_directory: Path, *, include_missing: bool = False) -> list[Path]:
    """Return the SQLite file of each agent, external agent and broker in `data_directory`.

    Args:
        include_missing: Also return a deleted file whose lock file exists, since a server may still have it open.
    """
    suffixes = (".db", ".lock") if include_missing else (".db",)
    patterns = (pattern + suffix for pattern in _STORE_PATTERNS for suffix in suffixes)
    return sorted({path.with_suffix(".db") for pattern in patterns for path in data_directory.glob(pattern)})


def get_restore_marker_path(data_directory: Path) -> Path:
    """Return the path of the file that exists while a restore exchanges the entries of `data_directory`."""
    return data_directory / RESTORE_DIRECTORY / "incomplete"


def reject_incomplete_restore(data_directory: Path) -> None:
    """Raise SetupError if some of the stores in `data_directory` may be missing because of a restore."""
    if get_restore_marker_path(data_directory).exists():
        raise SetupError(f"A restore into {data_directory} is running or was interrupted. Run `depute restore` again.")
