"""A server subprocess on loopback, which can be killed and restarted on the same port."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
import psutil  # type: ignore[import-untyped]

from bench.model import BenchmarkError
from bench.ports import PortReservation

_STARTUP_TIMEOUT_SECONDS = 60


def build_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would affect a measurement."""
    excluded_prefixes = ("DEPUTE_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}


class ServerProcess:
    """A context manager that runs `python -m COMMAND --port=PORT`, and kills it and its descendants on exit.

    Args:
        name: Used in error messages. The output is appended to NAME.log in `working_directory`.
        readiness_path: The path that returns a 2xx status once the server is ready.
        database_url: Passed as DEPUTE_DATABASE.
        program: Replaces `python -m`.
        port_argument: The format of the last argument, or None to pass no port.
    """

    def __init__(
        self,
        name: str,
        command: list[str],
        working_directory: Path,
        readiness_path: str = "/healthz",
        database_url: str | None = None,
        *,
        program: Sequence[str] = (sys.executable, "-m"),
        port_argument: str | None = "--port={}",
    ) -> None:
        self._reservation = PortReservation()
        self.port = self._reservation.port
        self.name = name
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = command
        self._program = program
        self._port_arguments = [port_argument.format(self.port)] if port_argument else []
        self.environment = build_environment()
        if database_url:
            self.environment["DEPUTE_DATABASE"] = database_url
        self._working_directory = working_directory
        self._log_path = working_directory / f"{name}.log"
        self._readiness_url = self.url + readiness_path
        self._client = httpx.Client(trust_env=False, verify=False)  # plain HTTP: skips loading the CA bundle

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        descendants = psutil.Process(self.pid).children(recursive=True) if self._process.poll() is None else []
        self.kill()  # the data is discarded, so no graceful shutdown is needed
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        self._client.close()
        self._reservation.close()
        if isinstance(error, BenchmarkError):
            error.add_note(f"Tail of {self._log_path.name}:\n{self._log_path.read_text(errors='replace')[-3000:]}")

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self) -> None:
        command = [*self._program, *self.command, *self._port_arguments]
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self._working_directory, env=self.environment, stdout=log, stderr=log
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def restart(self) -> None:
        """Kill the process with SIGKILL and start a new one, without waiting until it is ready."""
        self.kill()
        self.start()

    def wait_until_ready(self) -> None:
        """Poll `readiness_path`. Raises BenchmarkError if the process exits or the startup timeout expires."""
        self.wait_until(lambda: self._client.get(self._readiness_url).is_success)

    def wait_for_output(self, text: str) -> None:
        """Poll the log for `text`. Raises BenchmarkError if the process exits or the startup timeout expires."""
        self.wait_until(lambda: text.encode() in self._log_path.read_bytes())

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Poll `is_ready`. Raises BenchmarkError if the process exits or the startup timeout expires."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if self._process.poll() is not None:
                raise BenchmarkError(f"{self.name} exited unexpectedly with status {self._process.returncode}")
            with suppress(httpx.TransportError):
                if is_ready():
                    return
            time.sleep(0.02)
        raise BenchmarkError(f"{self.name} was not ready within {_STARTUP_TIMEOUT_SECONDS} s")
