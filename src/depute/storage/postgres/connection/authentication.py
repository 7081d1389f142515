"""Enforces `channel_binding` and `require_auth`, which asyncpg lacks, before it can send a password."""

import asyncio
import struct
from collections.abc import Callable

from scramp import ScramClient, ScramException

from depute.storage.postgres.connection.parameters import ConnectionRejected, Parameters

# The codes of the Authentication messages
_OK, _GSS_CONTINUE, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 8, 10, 11, 12
_METHODS_BY_CODE = {3: "password", 5: "md5", 7: "gss", 9: "sspi", _SASL: "scram-sha-256"}
_METHODS = frozenset((*_METHODS_BY_CODE.values(), "oauth", "none"))
_SCRAM, _SCRAM_PLUS = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
_HEADER = struct.Struct("!cI")
_MAX_MESSAGE_BYTES = 1024 * 1024


def parse_allowed_methods(parameters: Parameters) -> frozenset[str]:
    """Return the authentication methods that `require_auth` allows. Raises ConnectionRejected if it is invalid."""
    if not (text := parameters.get("require_auth")):
        return _METHODS
    entries = text.split(",")
    is_negated = all(entry.startswith("!") for entry in entries)
    methods = frozenset(entry[is_negated:] for entry in entries)
    if not methods <= _METHODS:
        raise ConnectionRejected(
            f"require_auth={text!r} must list some of {', '.join(sorted(_METHODS))}, all or none of them with a `!`."
        )
    return _METHODS - methods if is_negated else methods


class AuthenticationFilter(asyncio.Protocol):
    """Reads the server's messages until authentication ends, and then gives `transport` to asyncpg's `protocol`.

    On TLS it performs the SCRAM exchange itself, and asyncpg sees only the result.

    Args:
        report_error: Receives the reason for which the filter closed the connection.
    """

    def __init__(
        self,
        transport: asyncio.Transport,
        protocol: asyncio.Protocol,
        parameters: Parameters,
        password: str,
        report_error: Callable[[ConnectionRejected], None],
    ) -> None:
        self._transport, self._protocol, self._report_error = transport, protocol, report_error
        self._parameters, self._password = parameters, password
        self._binding_mode = parameters.get("channel_binding", "prefer")
        self._allowed_methods = parse_allowed_methods(parameters)
        self._buffer = b""
        self._method = "none"
        self._scram: ScramClient | None = None
        self._expected_code: int | None = None
        """The next message of a SCRAM exchange. A server that skips one has not proved that it knows the password."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        try:
            self._read_messages()
        except (ConnectionRejected, ScramException, ValueError) as error:
            is_described = isinstance(error, ConnectionRejected)
            self._report_error(ConnectionRejected(str(error) if is_described else f"SCRAM failed: {error}"))
            self._buffer = b""
            self._transport.abort()

    def _read_messages(self) -> None:
        while len(self._buffer) >= _HEADER.size and not self._transport.is_closing():
            kind, length = _HEADER.unpack_from(self._buffer)
            # Besides Authentication, only ErrorResponse, NoticeResponse and NegotiateProtocolVersion may come first.
            if kind not in b"RENv" or not 4 <= length <= _MAX_MESSAGE_BYTES:
                raise ConnectionRejected("The server did not respond as PostgreSQL does. Check the host and the port.")
            if len(self._buffer) <= length:
                return
            message, self._buffer = self._buffer[: length + 1], self._buffer[length + 1 :]
            code = int.from_bytes(message[5:9]) if kind == b"R" else None
            if code is not None:
                self._check_request(code)
            if code == _OK:
                self._transport.set_protocol(self._protocol)
                self._protocol.data_received(message + self._buffer)
                return
            if code is None or not self._continue_scram(code, message[9:]):
                self._protocol.data_received(message)

    def _check_request(self, code: int) -> None:
        is_scram_step = code in (_SASL_CONTINUE, _SASL_FINAL)
        if (is_scram_step or self._expected_code is not None) and code != self._expected_code:
            raise ConnectionRejected("The server did not complete the SCRAM exchange.")
        self._expected_code = {_SASL: _SASL_CONTINUE, _SASL_CONTINUE: _SASL_FINAL, _SASL_FINAL: _OK}.get(code)
        if not (is_scram_step or code == _OK or (code == _GSS_CONTINUE and self._method in ("gss", "sspi"))):
            self._method = _METHODS_BY_CODE.get(code, f"code {code}")
        if self._binding_mode == "require" and self._method != "scram-sha-256":
            raise ConnectionRejected(
                f"channel_binding=require needs scram-sha-256, but the server uses the method {self._method}."
            )
        if (required := self._parameters.get("require_auth")) and self._method not in self._allowed_methods:
            raise ConnectionRejected(
                f"require_auth={required} does not allow the server's authentication method, {self._method}."
            )
        if self._method in ("password", "md5", "scram-sha-256") and not self._password:
            raise ConnectionRejected("The server requires a password. Put it in the URL, PGPASSWORD or ~/.pgpass.")

    def _continue_scram(self, code: int, payload: bytes) -> bool:
        """Return whether the message was handled here."""
        if code == _SASL:
            self._scram = self._create_scram_client(payload.decode().split("\0"))
        if not (scram := self._scram):
            return False
        if code == _SASL:
            first = scram.get_client_first().encode()
            self._send_response(b"%b\0%b%b" % (scram.mechanism_name.encode(), len(first).to_bytes(4), first))
        elif code == _SASL_CONTINUE:
            scram.set_server_first(payload.decode())
            self._send_response(scram.get_client_final().encode())
        else:
            scram.set_server_final(payload.decode())
        return True

    def _create_scram_client(self, offered_mechanisms: list[str]) -> ScramClient | None:
        tls, is_required = self._transport.get_extra_info("ssl_object"), self._binding_mode == "require"
        if is_required and not (tls and _SCRAM_PLUS in offered_mechanisms):
            cause = f"the server does not offer {_SCRAM_PLUS}" if tls else "the connection does not use TLS"
            raise ConnectionRejected(f"channel_binding=require cannot be met, because {cause}.")
        if not tls or self._binding_mode == "disable":
            return None
        mechanisms = [name for name in offered_mechanisms if name in (_SCRAM, _SCRAM_PLUS)]
        try:  # PostgreSQL ignores the user name here
            return ScramClient(mechanisms, "depute", self._password, ("tls-server-end-point", tls))
        except ScramException, ValueError:  # the error could quote a character of the password
            if not is_required:
                return None
        raise ConnectionRejected(
            "channel_binding=require cannot be met, because the password has a character that SASLprep prohibits, or "
            "the server's certificate has no signature hash."
        )

    def _send_response(self, payload: bytes) -> None:
        self._transport.write(_HEADER.pack(b"p", len(payload) + 4) + payload)
