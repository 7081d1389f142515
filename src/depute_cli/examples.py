"""Locates the example agents, and provides the packages of the `demo` extra that they import."""

import re
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions, requires
from pathlib import Path
from tempfile import TemporaryDirectory

from depute.errors import SetupError
from depute_cli.terminal import print_message

INSTALL_COMMAND = "pip install 'depute[demo]'"

_DEMO_REQUIREMENT = re.compile(r"""(?P<requirement>(?P<name>[\w.-]+)[^;]*); extra == ['"]demo['"]""")


def get_examples_directory() -> Path:
    """Return the example agents' directory: package data in a wheel, or `agents/` in an editable install."""
    package = Path(__file__).parent
    return package / "example_agents" if (package / "example_agents").is_dir() else package.parent.parent / "agents"


def find_missing_requirements() -> dict[str, str]:
    """Return the requirement specifiers of the `demo` extra that are not installed, by package name."""
    matches = filter(None, map(_DEMO_REQUIREMENT.fullmatch, requires("depute") or ()))
    return {match["name"]: match["requirement"] for match in matches if not any(distributions(name=match["name"]))}


def require_demo_extra() -> None:
    """Raise `SetupError` unless the `demo` extra is installed."""
    if missing := find_missing_requirements():
        raise SetupError(f"--demo requires the extra `demo` (missing: {', '.join(missing)}). Run: {INSTALL_COMMAND}")


@contextmanager
def provide_demo_extra() -> Iterator[None]:
    """Make the `demo` extra importable inside the block, without changing the user's environment.

    Missing packages are installed in a temporary directory, which is deleted on exit.

    Raises:
        SetupError: The packages cannot be installed, for example because the package index is unreachable.
    """
    if not (missing := find_missing_requirements()):
        yield
        return
    print_message(f"The example agents require {', '.join(missing)}.")
    print_message(f"Installing them in a temporary environment. To skip this step, run: {INSTALL_COMMAND}")
    # Windows cannot delete an extension module that is loaded.
    with TemporaryDirectory(prefix="depute-demo-packages-", ignore_cleanup_errors=True) as directory:
        package_directory = _install_packages(Path(directory), list(missing.values()))
        sys.path.append(package_directory)  # last, so that it shadows no installed package
        try:
            yield
        finally:
            sys.path.remove(package_directory)


def _install_packages(directory: Path, requirements: list[str]) -> str:
    """Install `requirements` under `directory`, and return the path to add to `sys.path`."""
    scripts = sysconfig.get_path("scripts", "venv", vars={"base": str(directory)})
    target = str(directory / "packages")
    # --no-user and --target override any pip configuration that would install elsewhere.
    options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--no-user", "--target", target]
    try:
        venv.create(directory, with_pip=True, symlinks=sys.platform != "win32")  # the user's may have no pip
        command = [str(Path(scripts, "python")), "-I", "-m", "pip", "install", *options, *requirements]
        subprocess.run(command, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error.strerror if isinstance(error, OSError) else f"pip exited with status {error.returncode}"
        raise SetupError(f"Cannot install {', '.join(requirements)} ({reason}). Run: {INSTALL_COMMAND}") from None
    return target
