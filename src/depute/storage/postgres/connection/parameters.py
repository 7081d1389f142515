"""libpq's connection parameters: from the URL, then the service file, then the PG* environment variables."""

import configparser
import getpass
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import asyncpg

from depute.errors import suggest_names

type Parameters = Mapping[str, str]

_CHOICES = {
    "channel_binding": ("disable", "prefer", "require"),
    "load_balance_hosts": ("disable", "random"),
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "sslnegotiation": ("postgres", "direct"),
    "sslsni": ("0", "1"),
    "target_session_attrs": ("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
    **dict.fromkeys(
        ("ssl_min_protocol_version", "ssl_max_protocol_version"), ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
    ),
    # libpq has further values for these, which cannot be honored.
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("disable", "allow"),
}
_INTEGERS = (
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
)
_TEXTS = (
    *("host", "hostaddr", "port", "dbname", "user", "password", "passfile", "service", "options"),
    *("application_name", "fallback_application_name", "require_auth", "requirepeer", "krbsrvname", "gsslib"),
    *("sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslcrldir", "sslkeylogfile"),
)
_WITHOUT_EFFECT = (
    *("client_encoding", "max_protocol_version", "sslcompression"),
    *("pgbouncer", "supa", "connection_limit", "pool_timeout"),  # in the URLs that Supabase and Neon give for Prisma
)
_NAMES = frozenset((*_CHOICES, *_INTEGERS, *_TEXTS, *_WITHOUT_EFFECT))
_VARIABLES = {
    **{
        name: f"PG{name.replace('_', '').upper()}"
        for name in (*_CHOICES, *_TEXTS)
        if name not in ("replication", "fallback_application_name", "sslpassword", "sslkeylogfile")
    },
    "dbname": "PGDATABASE",
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}
_ALIASES = {
    ("ssl", "true"): ("sslmode", "require"),
    ("requiressl", "1"): ("sslmode", "require"),
    ("requiressl", "0"): ("sslmode", "prefer"),
}
_URL = re.compile(r"postgres(?:ql)?://(?:([^:@/?]*)(?::([^@/?]*))?@)?([^/?]*)(?:/([^?]*))?(?:\?(.*))?", re.DOTALL)
_HOST = re.compile(r"(?:\[([^]]*)\]|([^:]*))(?::(.*))?", re.DOTALL)
_SOCKET_DIRECTORIES = ("/run/postgresql", "/tmp")
_DEFAULT_PORT = 5432
STRICT_SSL_MODES = ("require", "verify-ca", "verify-full")


class ConnectionRejected(asyncpg.InterfaceError):
    """The connection's parameters are invalid, or the server does not meet them. The message has no password."""


class Server(NamedTuple):
    """One of the URL's servers. `host` is the name to verify, and `address` is the name, address or socket to open."""

    host: str
    address: str
    port: int

    @property
    def is_unix_socket(self) -> bool:
        return self.address.startswith("/")


def resolve_parameters(url: str) -> Parameters:
    """Return the nonempty parameters for `url`, always with `user`, `dbname` and `sslmode`.

    Raises:
        ConnectionRejected: A parameter is unknown, or its value is invalid or not supported.
    """
    explicit = _parse_url(url)
    environment = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    service_name = explicit.get("service") or environment.get("service")
    parameters = environment | (_read_service(service_name) if service_name else {}) | explicit
    uses_system_roots = parameters.get("sslrootcert") == "system"
    ssl_mode = parameters.setdefault("sslmode", "verify-full" if uses_system_roots else "prefer")
    parameters["user"] = parameters.get("user") or getpass.getuser()
    parameters.setdefault("dbname", parameters["user"])
    for name, value in parameters.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ConnectionRejected(f"{name}={value!r} is not supported. Use {' or '.join(_CHOICES[name])}.")
        if name in _INTEGERS and not re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value):
            raise ConnectionRejected(f"{name}={value!r} must be an integer.")
    if uses_system_roots and ssl_mode != "verify-full":
        raise ConnectionRejected(f"sslrootcert=system requires sslmode=verify-full, not sslmode={ssl_mode}.")
    if parameters.get("sslnegotiation") == "direct" and ssl_mode not in STRICT_SSL_MODES:
        raise ConnectionRejected(f"sslnegotiation=direct requires at least sslmode=require, not sslmode={ssl_mode}.")
    if parameters.get("sslsni") == "0" and ssl_mode == "verify-full":
        raise ConnectionRejected("sslsni=0 is not supported with sslmode=verify-full. Remove sslsni.")
    return parameters


def list_servers(parameters: Parameters) -> list[Server]:
    """Return the servers in the order of the parameters. Raises ConnectionRejected if their lists do not match."""
    hosts, addresses, ports = (parameters.get(name, "").split(",") for name in ("host", "hostaddr", "port"))
    count = max(len(hosts), len(addresses))
    hosts, addresses = (values * count if values == [""] else values for values in (hosts, addresses))
    ports *= count if len(ports) == 1 else 1
    if not len(hosts) == len(addresses) == len(ports):
        raise ConnectionRejected("host, hostaddr and port must have the same number of entries.")
    servers = []
    for host, address, port_text in zip(hosts, addresses, ports, strict=True):
        # A port is not quoted, because it may be a misplaced part of the password.
        if not re.fullmatch(r"[0-9]{0,5}", port_text) or not 0 < (port := int(port_text or _DEFAULT_PORT)) < 65536:
            raise ConnectionRejected("The port must be a number from 1 to 65535.")
        address = address or host or _find_default_host(port)
        if address.startswith("/") and ".s.PGSQL." not in address:
            address = f"{address}/.s.PGSQL.{port}"
        servers.append(Server(host or address, address, port))
    return servers


def find_password(parameters: Parameters, server: Server) -> str:
    """Return the `password` parameter, or else the first match in the password file, or else an empty string."""
    if password := parameters.get("password"):
        return password
    path = Path(parameters.get("passfile") or os.path.expanduser("~/.pgpass"))  # noqa: PTH111 (there may be no home)
    try:
        # As in libpq, a file that others can read is ignored.
        lines = [] if os.name == "posix" and path.stat().st_mode & 0o077 else path.read_text().splitlines()
    except OSError:
        return ""
    hosts = (server.host, "localhost") if server.is_unix_socket else (server.host,)
    expected_values = (hosts, (str(server.port),), (parameters["dbname"],), (parameters["user"],))
    for line in lines:
        fields = re.findall(r"((?:\\.|[^:\\])*)(?::|$)", line)
        values = [re.sub(r"\\(.)", r"\1", field) for field in fields]
        if len(fields) > 4 and all(
            field == "*" or value in expected
            for field, value, expected in zip(fields, values, expected_values, strict=False)
        ):
            return values[4]
    return ""


def _parse_url(url: str) -> dict[str, str]:
    if not (match := _URL.fullmatch(url)):
        raise ConnectionRejected("The URL must have the form postgresql://USER:PASSWORD@HOST/NAME.")
    user, password, host_list, database, query = match.groups("")
    entries = [entry.groups("") for text in host_list.split(",") if (entry := _HOST.fullmatch(text))]
    parameters = {
        "user": unquote(user),
        "password": unquote(password),
        "host": unquote(",".join(ipv6 or name for ipv6, name, _ in entries)),
        "port": unquote(",".join(port for _, _, port in entries)),
        "dbname": unquote(database),
    }
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        # libpq keeps a plus sign, but it cannot separate `options`, where some providers write it for a space.
        name, value = unquote(name), unquote(re.sub(r"(?<=-c)\+|\+(?=-)", " ", value) if name == "options" else value)
        name, value = _ALIASES.get((name, value), (name, value))
        if name not in _NAMES:
            if "password=" in query:
                raise ConnectionRejected("The URL has an unknown parameter. Percent-encode any & in a password.")
            raise _build_unknown_parameter_error(name)
        parameters[name] = value
    return {name: value for name, value in parameters.items() if value}


def _build_unknown_parameter_error(name: str) -> ConnectionRejected:
    return ConnectionRejected(
        f"The parameter {name!r} is not supported. {suggest_names(name, _NAMES)} "
        "A server setting goes in options=-c%20NAME%3DVALUE."
    )


def _read_service(name: str) -> dict[str, str]:
    paths = [os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]  # noqa: PTH111
    paths.append(f"{os.environ.get('PGSYSCONFDIR') or '/etc/postgresql-common'}/pg_service.conf")
    for path in paths:
        try:
            (services := configparser.ConfigParser(interpolation=None, delimiters="=", strict=False)).read(path)
        except configparser.Error:  # its text quotes the line
            raise ConnectionRejected(f"The service file {path} has a syntax error.") from None
        if services.has_section(name):
            if unknown_names := services[name].keys() - _NAMES:
                raise _build_unknown_parameter_error(min(unknown_names))
            return {key: value for key, value in services[name].items() if value}
    raise ConnectionRejected(f"service={name!r} is not defined in {' or '.join(paths)}.")


def _find_default_host(port: int) -> str:
    return next((path for path in _SOCKET_DIRECTORIES if Path(path, f".s.PGSQL.{port}").exists()), "localhost")
