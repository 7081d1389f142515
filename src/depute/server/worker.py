"""A worker process of `--workers`: what it inherits from its supervisor, and how it stops with it."""

import os
import selectors
import shutil
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from depute.protocol.base import Model

WORKER_VARIABLE = "_DEPUTE_WORKER"
EXIT_GRACE_SECONDS = 5.0
"""How long a worker may take to exit after its drain timeout."""


class Worker(Model):
    """The supervisor passes it in the environment variable `WORKER_VARIABLE`."""

    index: int
    count: int
    is_first_start: bool
    """No worker has been ready before."""
    listener_descriptor: int
    control_descriptor: int
    """A socket to the supervisor. Its end of file, which a killed supervisor causes too, tells the worker to stop."""
    grpc_port: int | None
    socket_directory: Path
    """Only its owner can enter it."""

    @classmethod
    def from_environment(cls) -> Worker | None:
        """Return this process's description, or None if it is no worker. A skill's subprocess inherits none of it."""
        if (text := os.environ.pop(WORKER_VARIABLE, None)) is None:
            return None
        worker = cls.model_validate_json(text)
        for descriptor in (worker.listener_descriptor, worker.control_descriptor):
            os.set_inheritable(descriptor, False)
        return worker

    def get_metrics_path(self, index: int) -> Path:
        """Return the Unix socket at which the worker `index` serves its own metrics."""
        return self.socket_directory / f"{index}.sock"

    def report_ready(self, banner: str) -> None:
        """Tell the supervisor that this worker serves requests, and what to print once all of them do."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.control_descriptor)) as control:
            control.sendall(banner.encode())
            control.shutdown(socket.SHUT_WR)

    def start_watchdog(self, drain_seconds: float) -> None:
        """Exit once the supervisor has been gone for longer than a drain, even if the event loop is blocked."""

        def exit_after_supervisor() -> None:
            with selectors.DefaultSelector() as selector:  # the event loop makes the socket non-blocking
                selector.register(self.control_descriptor, selectors.EVENT_READ)
                selector.select()
            shutil.rmtree(self.socket_directory, ignore_errors=True)  # a killed supervisor cannot
            time.sleep(drain_seconds + EXIT_GRACE_SECONDS)
            os._exit(1)

        threading.Thread(target=exit_after_supervisor, name="depute-watchdog", daemon=True).start()
