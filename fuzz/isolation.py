"""Blocks outbound connections from the fuzzed process."""

import sys
from collections.abc import Container
from typing import Any


def restrict_network(allowed_ports: Container[int] = ()) -> None:
    """Permanently block DNS lookups, and connections other than to `allowed_ports` on 127.0.0.1.

    Fuzzed input contains URLs, which the server must not contact.
    """
    sys.modules["grpc"] = None  # type: ignore[assignment]  # like uvloop's, its native sockets raise no audit events

    def check_socket_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
            raise OSError(f"The DNS lookup of {arguments[0]!r} is blocked during fuzzing.")
        if event == "socket.connect" and not (arguments[1][0] == "127.0.0.1" and arguments[1][1] in allowed_ports):
            raise ConnectionRefusedError(f"The connection to {arguments[1]!r} is blocked during fuzzing.")

    sys.addaudithook(check_socket_event)
