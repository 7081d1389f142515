"""A temporary PostgreSQL server on loopback, for benchmarks and tests. Requires the Debian package `postgresql`."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Literal, Self

from bench.ports import PortReservation

ShutdownMode = Literal["immediate", "fast"]
"""`immediate` simulates a crash, with recovery at the next start. `fast` is a clean shutdown."""

# PostgreSQL refuses to run as root.
USER_OPTIONS: dict[str, Any] = (
    {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
)


def find_binary_directory() -> Path | None:
    """Return the `bin` directory of the newest installed PostgreSQL, or None if there is none."""
    paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in paths), key=lambda directory: float(directory.parent.name), default=None)


class PostgresServer:
    """A context manager that creates and starts a database cluster, and deletes it on exit.

    Args:
        settings: Entries for postgresql.conf.

    Raises:
        RuntimeError: PostgreSQL is not installed, or one of its programs failed.
    """

    def __init__(self, **settings: object) -> None:
        if (binary_directory := find_binary_directory()) is None:
            raise RuntimeError("PostgreSQL is not installed: run `apt install postgresql`")
        self._binary_directory = binary_directory
        self._reservation = PortReservation()
        self.port = self._reservation.port
        self.password = secrets.token_hex(12)
        defaults = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "max_connections": 300}
        self._settings = {**defaults, "port": self.port, **settings}

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="depute-postgres-"))
        self._data_directory = self.directory / "data"
        (self.directory / "password").write_text(self.password)
        if USER_OPTIONS:
            shutil.chown(self.directory, "postgres", "postgres")
        login = ["--username=depute", "--pwfile=password", "--auth=password"]
        self._run_program("initdb", "-D", self._data_directory, "--no-sync", "--encoding=UTF8", "--locale=C", *login)
        with (self._data_directory / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in self._settings.items())
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if (self._data_directory / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.directory)
        self._reservation.close()

    def start(self) -> None:
        self._run_program("pg_ctl", "start", "--wait", "-D", self._data_directory, "--log", self.directory / "log")

    def stop(self, mode: ShutdownMode = "immediate") -> None:
        self._run_program("pg_ctl", "stop", "--wait", "-D", self._data_directory, "--mode", mode)

    def restart(self, mode: ShutdownMode = "immediate") -> None:
        self.stop(mode)
        self.start()

    def get_url(self, database: str = "postgres") -> str:
        return f"postgresql://depute:{self.password}@127.0.0.1:{self.port}/{database}"

    def _run_program(self, program: str, *arguments: str | Path) -> str:
        command = [self._binary_directory / program, *arguments]
        result = subprocess.run(command, cwd=self.directory, env={}, capture_output=True, text=True, **USER_OPTIONS)
        if result.returncode:
            raise RuntimeError(f"{program} exited with status {result.returncode}: {result.stderr}")
        return str(result.stdout)
