"""Marks SQLite files that were copied to PostgreSQL, because a server on them would repeat their open tasks."""

from pathlib import Path

from depute.errors import SetupError

_MARKER_FILE = "moved-to-postgresql"


def write_copy_marker(directory: Path) -> None:
    """Mark `directory` as copied to PostgreSQL. Raises SetupError if the marker file cannot be written."""
    try:
        (directory / _MARKER_FILE).touch()
    except OSError as error:
        raise SetupError(
            f"The data is copied, but {directory} cannot be marked ({error.strerror}). Start no server on it without"
            " --database, or its open tasks will run a second time."
        ) from None


def is_copied_directory(directory: Path) -> bool:
    """Whether `directory` has been marked as copied to PostgreSQL."""
    return (directory / _MARKER_FILE).exists()


def reject_copied_directory(directory: Path) -> None:
    """Raise SetupError if `directory` has been marked as copied to PostgreSQL."""
    if (marker := directory / _MARKER_FILE).exists():
        raise SetupError(
            "This data has moved to PostgreSQL: give --database, or set DEPUTE_DATABASE. To go back to the SQLite"
            f" files, and run their open tasks a second time, delete {marker}"
        )
