"""The parent process of `--workers`. It owns the listening socket, and keeps the workers running."""

import asyncio
import logging
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from depute.errors import SetupError
from depute.retry import RetryPolicy
from depute.server.serving import Listener
from depute.server.worker import EXIT_GRACE_SECONDS, WORKER_VARIABLE, Worker
from depute.settings import Settings

logger = logging.getLogger("depute.server")

_RESTART_POLICY = RetryPolicy(max_attempts=None, initial_interval=0.1, max_interval=10.0)
_STABLE_SECONDS = 30.0
"""A worker that has run this long is restarted after the shortest delay again."""


def check_workers_supported(count: int, settings: Settings) -> None:
    """Raise SetupError unless `count` processes can serve with `settings`."""
    if not settings.database:
        raise SetupError(
            f"--workers {count} requires PostgreSQL, because only one process can use a SQLite file. "
            "Set --database or DEPUTE_DATABASE, or remove --workers."
        )
    if sys.platform == "win32":
        raise SetupError(f"--workers {count} requires Linux or macOS. Run replicas on separate ports instead.")


class Supervisor:
    """Runs `command` in `count` processes that accept connections from `listener`."""

    def __init__(self, command: Sequence[str], count: int, listener: Listener, settings: Settings) -> None:
        self._command, self._count, self._listener = command, count, listener
        self._stop_timeout = settings.drain + 2 * EXIT_GRACE_SECONDS
        self._grpc_port = None if settings.grpc_port is None else _select_grpc_port(settings.host, settings.grpc_port)
        self._ready_events = [asyncio.Event() for _ in range(count)]
        self._banner = ""

    async def run(self, print_banner: Callable[[str], None]) -> None:
        """Supervise the workers until canceled, then let them drain. Raises SetupError if the first cannot start."""
        with tempfile.TemporaryDirectory(prefix="depute-workers-") as directory:
            try:
                async with asyncio.TaskGroup() as group:
                    for index in range(self._count):
                        group.create_task(self._supervise_worker(index, Path(directory)))
                        # The first worker alone creates the keys and schemas, and reports a faulty configuration.
                        await self._ready_events[0].wait()
                    for event in self._ready_events:
                        await event.wait()
                    print_banner(self._banner)
            except* SetupError as errors:
                raise errors.exceptions[0] from None

    async def _supervise_worker(self, index: int, directory: Path) -> None:
        failure_count = 0
        while True:
            started_at = time.monotonic()
            status = await self._run_worker(index, directory)
            if not self._ready_events[0].is_set():
                raise SetupError(f"The first worker exited with status {status} before it was ready.")
            failure_count = 1 if time.monotonic() - started_at > _STABLE_SECONDS else failure_count + 1
            delay = _RESTART_POLICY.compute_delay(failure_count)
            logger.warning("Worker %d exited with status %d. Restarting it in %.1f s.", index, status, delay)
            await asyncio.sleep(delay)

    async def _run_worker(self, index: int, directory: Path) -> int:
        control, worker_control = socket.socketpair()
        with control:
            with worker_control:
                worker = Worker(
                    index=index,
                    count=self._count,
                    is_first_start=not self._ready_events[0].is_set(),
                    listener_descriptor=self._listener.socket.fileno(),
                    control_descriptor=worker_control.fileno(),
                    grpc_port=self._grpc_port,
                    socket_directory=directory,
                )
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    env=os.environ | {WORKER_VARIABLE: worker.to_json().decode()},
                    pass_fds=(worker.listener_descriptor, worker.control_descriptor),
                )
            reader, writer = await asyncio.open_connection(sock=control.dup())
            readiness = asyncio.create_task(self._wait_until_ready(index, reader))
            try:
                return await process.wait()
            finally:
                readiness.cancel()
                writer.close()
                # No signal: Ctrl-C or a service manager sends one to the workers too, and a second ends their drain.
                with suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
                await self._wait_for_exit(process)

    async def _wait_until_ready(self, index: int, reader: asyncio.StreamReader) -> None:
        if banner := await reader.read():
            self._banner = self._banner or banner.decode()
            self._ready_events[index].set()

    async def _wait_for_exit(self, process: asyncio.subprocess.Process) -> None:
        try:
            await asyncio.wait_for(process.wait(), self._stop_timeout)
        except TimeoutError:
            logger.error("Worker process %d has not exited within %g s. Killing it.", process.pid, self._stop_timeout)
            process.kill()
            await process.wait()


def _select_grpc_port(host: str, port: int) -> int:
    """The workers bind with SO_REUSEPORT, which would not report another server's workers on the same port."""
    try:
        with (listener := Listener(host, port)).socket:
            return listener.port
    except SetupError:
        raise SetupError(f"Cannot listen on {host}:{port}. Change --grpc-port.") from None
