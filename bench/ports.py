"""TCP port reservation for servers that run in other processes."""

import socket


class PortReservation:
    """Holds an ephemeral `port` until `close` is called.

    The socket is bound with SO_REUSEADDR but does not listen. A server can therefore bind the port, and the kernel does
    not assign it to another socket while that server is down.
    """

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("", 0))
        self.port: int = self._socket.getsockname()[1]

    def close(self) -> None:
        self._socket.close()
