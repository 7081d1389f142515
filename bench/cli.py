"""Options and helpers shared by the benchmark commands."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Any

import typer

from bench.model import BenchmarkError

REPOSITORY_ROOT = Path(__file__).parent.parent
DEFAULT_DATA_DIRECTORY = REPOSITORY_ROOT / ".depute"

DataDirectoryOption = Annotated[
    Path, typer.Option("--data", file_okay=False, resolve_path=True, help="Directory for server data, on a disk.")
]
JsonFileOption = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Output file for a JSON report.")]


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a BenchmarkError or OSError with its notes, and exit with status 1."""
    try:
        yield
    except (BenchmarkError, OSError) as error:
        typer.echo("\n".join([str(error), *getattr(error, "__notes__", [])]), err=True)
        raise typer.Exit(1) from error


@contextmanager
def create_run_directory(parent: Path, *, keep: bool = False) -> Iterator[Path]:
    """Yield an empty directory in `parent`, and delete it on exit unless `keep` is set."""
    parent.mkdir(parents=True, exist_ok=True)
    directory = Path(mkdtemp(prefix="bench-", dir=parent))
    try:
        yield directory
    finally:
        if keep:
            typer.echo(f"Kept {directory}", err=True)
        else:
            shutil.rmtree(directory)


def write_json(path: Path | None, report: Any) -> None:
    if path:
        path.write_text(json.dumps(report, indent=2) + "\n")
