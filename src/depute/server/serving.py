"""Serving an application on a port, and running the server as a process's main coroutine."""

import asyncio
import atexit
import errno
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI

from depute.errors import SetupError
from depute.server.lifecycle import run_service
from depute.server.multiplex import MultiplexServer
from depute.server.process_limits import limit_retained_memory, raise_descriptor_limit
from depute.server.service import ListenerUrls, Service
from depute.server.tls import load_certificate
from depute.server.uvicorn_server import SHUTDOWN_GRACE_SECONDS, get_loop_factory, serve_http
from depute.settings import Settings
from depute.transport.multiplex.in_process import InProcessServer

logger = logging.getLogger("depute.server")

DEFAULT_PORT = 8000
_FORCED_EXIT_SECONDS = 1.0
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LOOPBACK_NAMES = ("localhost", *_LOOPBACK_BY_WILDCARD.values())


class Listener:
    """A listening socket. It is bound before anything else starts, so that a port conflict is reported first.

    Args:
        host: The address to bind.
        port: The port to bind, or 0 for a free one.
        descriptor: An inherited socket that is already bound to `host`, to use instead.
        settings: With `tls_cert`, the socket serves TLS, and its URLs have a host that the certificate covers.

    Raises:
        SetupError: The address cannot be bound, or the certificate or its key is unusable.
    """

    def __init__(self, host: str, port: int, descriptor: int | None = None, settings: Settings | None = None) -> None:
        certificate = load_certificate(settings) if settings else None
        self.tls_context = certificate.context if certificate else None
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.socket = (
                socket.create_server((host, port), family=family, backlog=2048)
                if descriptor is None
                else socket.socket(fileno=descriptor)
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"Port {port} is in use. Stop the process that uses it, or change --port.") from None
            raise SetupError(f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port.") from None
        # Accepted sockets inherit this. Without it, a response in two writes takes 40 ms on asyncio's event loop.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self.socket.getsockname()[1]
        local_host, bind_host = _LOOPBACK_BY_WILDCARD.get(host, host), host
        if certificate and settings:
            public_host = urlsplit(settings.public_url or "").hostname
            names = [public_host] if public_host else []
            aliases = ["localhost"] if local_host in _LOOPBACK_BY_WILDCARD.values() else []
            local_host = certificate.select_host([local_host, *aliases, *names]) or local_host
            if host in _LOOPBACK_BY_WILDCARD:  # other machines need a name that is not loopback
                names += [name for name in certificate.host_names if name not in _LOOPBACK_NAMES and "*" not in name]
                bind_host = certificate.select_host(names) or host
            else:
                bind_host = local_host
        self.url = self._format_url(local_host)
        """The URL for clients on the same host."""
        self.urls = ListenerUrls(self._format_url(bind_host), self.url)
        self.in_process = InProcessServer(self.url)

    def _format_url(self, host: str) -> str:
        scheme = "https" if self.tls_context else "http"
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"


@asynccontextmanager
async def serve_app(app: FastAPI, listener: Listener) -> AsyncIterator[Service]:
    """Serve an agent's or the broker's `app` for the duration of the block, yield its service, and close `listener`."""
    service: Service = app.state.service
    with listener.socket:
        async with run_service(service, _accept_requests(app, service, listener)):
            yield service


@asynccontextmanager
async def _accept_requests(app: FastAPI, service: Service, listener: Listener) -> AsyncIterator[ListenerUrls]:
    multiplex = MultiplexServer(app, service)
    async with (
        serve_http(multiplex, listener.socket, listener.urls, service.settings, listener.tls_context) as urls,
        multiplex.serve(SHUTDOWN_GRACE_SECONDS),  # uvicorn would close a WebSocket before its calls have responded
        listener.in_process.serve(app, SHUTDOWN_GRACE_SECONDS),
    ):
        yield urls


def run_until_signal(main: Coroutine[Any, Any, None], stop_descriptor: int | None = None) -> None:
    """Run `main`, on uvloop if it is installed. SIGTERM or SIGINT cancels it, and a second signal kills the process.

    Args:
        stop_descriptor: Its end of file cancels `main` too, and does not count as a signal.
    """

    async def supervise_main() -> None:
        task, loop = asyncio.ensure_future(main), asyncio.get_running_loop()
        is_stopping = asyncio.Event()

        def cancel_once() -> None:
            if stop_descriptor is not None:
                loop.remove_reader(stop_descriptor)
            if not is_stopping.is_set():
                is_stopping.set()
                task.cancel()

        def handle_signal(*_: object) -> None:
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, signal.SIG_DFL)
            loop.call_soon_threadsafe(cancel_once)

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, handle_signal)
        if stop_descriptor is not None:
            loop.add_reader(stop_descriptor, cancel_once)
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
        return _schedule_forced_exit()

    raise_descriptor_limit()
    limit_retained_memory()
    tune_garbage_collector()
    with asyncio.Runner(loop_factory=get_loop_factory()) as runner:
        runner.run(supervise_main())


def tune_garbage_collector() -> None:
    """Collect rarely: the objects that exist by now are permanent, and a task's objects are short-lived."""
    gc.freeze()
    gc.set_threshold(20_000, 2, 40)


def _schedule_forced_exit() -> None:
    """Python waits for every thread and canceled task, and a skill's may never end. Storage is already closed."""

    def force_exit() -> None:
        logger.warning("A function is still running %g s after shutdown. Forcing the exit.", _FORCED_EXIT_SECONDS)
        os._exit(0)

    timer = threading.Timer(_FORCED_EXIT_SECONDS, force_exit)
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)  # runs once the threads have ended, so other exit handlers have no time limit
