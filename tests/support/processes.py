"""Subprocesses of the `depute` command."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support.databases import Databases
from support.servers import is_healthy
from support.waiting import wait_until


def build_environment(**variables):
    """Return this process's environment without its DEPUTE_ variables, with embeddings off, plus `variables`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DEPUTE_")}
    return inherited | {"DEPUTE_EMBEDDINGS": "off"} | variables


def build_cli_command(*arguments):
    # -P keeps the working directory off sys.path, as it is for the installed command.
    return [sys.executable, "-P", "-m", "depute_cli", *map(str, arguments)]


def start_cli(*arguments, env=None, **popen_options):
    """Start `depute` with the additional environment variables `env`. Returns a `Popen` in text mode."""
    return subprocess.Popen(
        build_cli_command(*arguments), env=build_environment(**env or {}), text=True, **popen_options
    )


@contextmanager
def run_server_process(*arguments, port, **options):
    """Start a `depute` server command on `port`, yield its `Popen` once it is healthy, and kill it on exit."""
    if Databases.server and "--database" not in arguments:
        data_directory = arguments[arguments.index("--data") + 1] if "--data" in arguments else ".depute"
        arguments += ("--database", Databases.get_url(Path(options.get("cwd", "."), data_directory)))
    with start_cli(*arguments, "--port", port, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_healthy(f"http://127.0.0.1:{port}"))
            assert process.poll() is None, f"{process.args} exited with status {process.returncode}"
            yield process
        finally:
            process.kill()
