"""Selects a server, and opens its socket and TLS session for asyncpg."""

import asyncio
import random
import socket
import ssl
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import asyncpg

from depute.storage.postgres.connection.authentication import AuthenticationFilter, parse_allowed_methods
from depute.storage.postgres.connection.parameters import (
    STRICT_SSL_MODES,
    ConnectionRejected,
    Parameters,
    Server,
    find_password,
    list_servers,
    resolve_parameters,
)
from depute.storage.postgres.connection.tls import create_tls_context, describe_certificate_error

_DEFAULT_TIMEOUT_SECONDS = 10
_SSL_REQUEST = struct.pack("!II", 8, 80877103)
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


class Connector:
    """Connects to the database at `url`. Raises ConnectionRejected if a parameter is invalid."""

    def __init__(self, url: str) -> None:
        self._parameters = resolve_parameters(url)
        self._servers = list_servers(self._parameters)
        self._failed_servers: set[Server] = set()
        """They are tried last, since a statement's timeout may expire before `connect_timeout` does."""
        parse_allowed_methods(self._parameters)

    async def connect(self, settings: Mapping[str, str], application_name: str, **options: Any) -> asyncpg.Connection:
        """Return a connection to the first server that accepts one and has the `target_session_attrs`.

        Args:
            settings: Server settings for the startup message. They take precedence over the URL's `options`.
            application_name: The name to report unless a parameter gives one.
            options: Further arguments for `asyncpg.connect`.
        """
        parameters, servers = self._parameters, list(self._servers)
        name = parameters.get("application_name") or parameters.get("fallback_application_name") or application_name
        options["server_settings"] = {**settings, "application_name": name}
        if "options" in parameters:
            options["server_settings"]["options"] = parameters["options"]
        if parameters.get("load_balance_hosts") == "random":
            random.shuffle(servers)
        servers.sort(key=self._failed_servers.__contains__)
        target = parameters.get("target_session_attrs", "any")
        timeout = int(parameters.get("connect_timeout", _DEFAULT_TIMEOUT_SECONDS))
        errors: list[Exception] = []
        for attributes in ("standby", "any") if target == "prefer-standby" else (target,):
            for server in servers:
                try:
                    async with asyncio.timeout(timeout if timeout > 0 else None):
                        connection = await self._connect_server(server, target_session_attrs=attributes, **options)
                except (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched) as error:
                    self._failed_servers.add(server)
                    errors.append(error)
                except asyncio.CancelledError:
                    self._failed_servers.add(server)
                    raise
                else:
                    self._failed_servers.discard(server)
                    return connection
        if isinstance(errors[-1], asyncpg.TargetServerAttributeNotMatched):
            raise ConnectionRejected(f"No reachable server has target_session_attrs={target}.")
        raise errors[-1]

    async def _connect_server(self, server: Server, **options: Any) -> asyncpg.Connection:
        """Apply `sslmode`: `allow` and `prefer` try the other kind of connection if the server rejects the first."""
        ssl_mode = "disable" if server.is_unix_socket else self._parameters["sslmode"]
        attempt = _Attempt(self._parameters, server, requests_tls=ssl_mode not in ("disable", "allow"))
        try:
            return await attempt.connect(**options)
        except (ssl.SSLError, asyncpg.PostgresError) as error:
            is_transport_rejected = isinstance(error, ssl.SSLError) or getattr(error, "sqlstate", None) == "28000"
            if not (ssl_mode == "allow" or (ssl_mode == "prefer" and attempt.uses_tls and is_transport_rejected)):
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise ConnectionRejected(describe_certificate_error(error, self._parameters)) from None
                raise
            first_error = error
        try:
            return await _Attempt(self._parameters, server, requests_tls=ssl_mode == "allow").connect(**options)
        except (ssl.SSLError, asyncpg.PostgresError) as error:
            raise ConnectionRejected(
                f"{first_error}; and {'with' if ssl_mode == 'allow' else 'without'} TLS: {error}"
            ) from None


class _Attempt:
    """One connection. asyncpg receives this object as its event loop, which is its only hook for a custom socket."""

    def __init__(self, parameters: Parameters, server: Server, *, requests_tls: bool) -> None:
        self.uses_tls = False
        self._loop = asyncio.get_running_loop()
        self._parameters, self._server, self._password = parameters, server, find_password(parameters, server)
        self._tls_context = create_tls_context(parameters) if requests_tls else None
        self._rejection: ConnectionRejected | None = None

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := getattr(self._loop, name))  # later calls cost no more than on the loop itself
        return method

    async def connect(self, **options: Any) -> asyncpg.Connection:
        parameters = self._parameters
        try:
            connection: asyncpg.Connection = await asyncpg.connect(
                host=self._server.host,
                port=self._server.port,
                user=parameters["user"],
                password=self._password,
                database=parameters["dbname"],
                krbsrvname=parameters.get("krbsrvname"),
                gsslib=cast(Any, parameters.get("gsslib")),
                ssl=False,
                direct_tls=False,
                timeout=cast(Any, None),
                loop=cast(asyncio.AbstractEventLoop, self),
                **options,
            )
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
            raise self._rejection or error from None
        return connection

    async def create_connection(
        self, create_protocol: Callable[[], asyncio.Protocol], *_: object
    ) -> tuple[asyncio.Transport, asyncio.Protocol]:
        """Replaces the event loop's method. asyncpg also calls it to cancel a statement."""
        transport = await self._open_transport()
        protocol = create_protocol()
        transport.set_protocol(
            AuthenticationFilter(transport, protocol, self._parameters, self._password, self._record_rejection)
        )
        protocol.connection_made(transport)
        return transport, protocol

    create_unix_connection = create_connection

    def _record_rejection(self, error: ConnectionRejected) -> None:
        self._rejection = error

    async def _open_transport(self) -> asyncio.Transport:
        server, parameters, negotiation = self._server, self._parameters, _TlsNegotiation()
        transport: asyncio.Transport
        if server.is_unix_socket:
            transport, _ = await self._loop.create_unix_connection(lambda: negotiation, server.address)
        else:
            transport, _ = await self._loop.create_connection(lambda: negotiation, server.address, server.port)
        try:
            (_check_peer_user if server.is_unix_socket else _set_tcp_options)(
                transport.get_extra_info("socket"), parameters
            )
            if self._tls_context and await self._negotiate_tls(transport, negotiation):
                self.uses_tls, name = True, "" if parameters.get("sslsni") == "0" else server.host
                secured = await self._loop.start_tls(transport, negotiation, self._tls_context, server_hostname=name)
                transport = secured or transport
            if negotiation.is_closed or transport.is_closing():
                raise ConnectionResetError("The server closed the connection.")
        except BaseException:
            transport.abort()
            raise
        return transport

    async def _negotiate_tls(self, transport: asyncio.Transport, negotiation: _TlsNegotiation) -> bool:
        if self._parameters.get("sslnegotiation") == "direct":
            return True
        transport.write(_SSL_REQUEST)
        await negotiation.has_responded.wait()
        # Bytes after the first were not encrypted, and must not be read as part of the session.
        if negotiation.response not in (b"S", b"N"):
            raise ConnectionError("The server closed the connection, or did not respond as PostgreSQL does.")
        if negotiation.response == b"N" and (ssl_mode := self._parameters["sslmode"]) in STRICT_SSL_MODES:
            raise ConnectionRejected(f"The server does not support TLS, which sslmode={ssl_mode} requires.")
        return negotiation.response == b"S"


class _TlsNegotiation(asyncio.Protocol):
    def __init__(self) -> None:
        self.response, self.is_closed, self.has_responded = b"", False, asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.response += data
        self.has_responded.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        self.has_responded.set()


def _set_tcp_options(connection: socket.socket, parameters: Parameters) -> None:
    """As in libpq, an option that the operating system lacks has no effect."""
    if int(parameters.get("keepalives", 1)):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, constant in _TCP_OPTIONS.items():
        if (value := int(parameters.get(name, 0))) > 0 and hasattr(socket, constant):
            try:
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, constant), value)
            except OSError as error:
                raise ConnectionRejected(f"The system rejects {name}={value} ({error.strerror}).") from None


def _check_peer_user(connection: socket.socket, parameters: Parameters) -> None:
    if not (expected_name := parameters.get("requirepeer")):
        return
    if sys.platform != "linux":
        raise ConnectionRejected("requirepeer is supported only on Linux.")
    import pwd

    _, user_id, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        name = pwd.getpwuid(user_id).pw_name
    except KeyError:
        name = f"the user id {user_id}"
    if name != expected_name:
        raise ConnectionRejected(f"The server runs as {name}, not as requirepeer={expected_name}.")
