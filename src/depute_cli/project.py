"""Checks that a command runs in the project's root directory."""

import os
import shlex
from pathlib import Path

from depute_cli.exit_status import UsageError

AGENTS_DIRECTORY = Path("agents")


def reject_project_subdirectory(path: Path) -> None:
    """Raise `UsageError` if `path` exists only relative to an ancestor of the working directory.

    The ancestor is not used automatically, because it may belong to another user.
    """
    if not path.exists() and (
        root := next((parent for parent in Path.cwd().parents if (parent / path).is_dir()), None)
    ):
        relative_root = shlex.quote(os.path.relpath(root))
        raise UsageError(f"{path} is in {root}, not in the working directory. First run: cd {relative_root}")


def require_agents_directory(directory: Path) -> None:
    """Raise `UsageError` unless `directory` is an existing directory."""
    if directory.is_file():
        command = f"depute serve {shlex.quote(str(directory))}"
        raise UsageError(f"{directory} is a file. Pass its directory, or run: {command}")
    reject_project_subdirectory(directory)
    if not directory.is_dir():
        raise UsageError(f"There is no directory {directory}. Run `depute init`, or try `depute up --demo`.")
