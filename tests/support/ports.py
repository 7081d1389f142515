"""TCP port reservation."""

import socket

from bench.ports import PortReservation

_reservations = []


def reserve_port():
    """Return a port that a server can bind, and that the kernel assigns to no other socket until this process exits."""
    _reservations.append(reservation := PortReservation())
    return reservation.port


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
