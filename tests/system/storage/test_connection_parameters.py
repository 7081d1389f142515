"""libpq's connection parameters against a real server, with psycopg's libpq as the reference."""

import asyncio
import os
import socket
import ssl
import struct
import traceback
from contextlib import asynccontextmanager

import psycopg
import pytest
import trustme
import uvloop
from pydantic import SecretStr

from depute.errors import SetupError
from depute.settings import load_settings
from depute.storage.postgres.database import PostgresDatabase
from support.ports import reserve_port
from support.postgres import Postgres

pytestmark = pytest.mark.system

PASSWORD = "hunter2+é"
ACCESS_RULES = b"""
    local     all all             trust
    host      all depute          127.0.0.1/32 password
    hostssl   all scram,"a@b"     127.0.0.1/32 scram-sha-256
    host      all cleartext       127.0.0.1/32 password
    host      all trusted         127.0.0.1/32 trust
    hostssl   all holder          127.0.0.1/32 cert
    hostnossl all unencrypted     127.0.0.1/32 scram-sha-256
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with TLS. `files` has its CA, another CA and a client certificate."""
    authority, files = trustme.CA(), tmp_path_factory.mktemp("certificates")
    authority.cert_pem.write_to_path(files / "ca.pem")
    trustme.CA().cert_pem.write_to_path(files / "other.pem")
    authority.issue_cert("holder", common_name="holder").private_key_and_cert_chain_pem.write_to_path(files / "id.pem")
    (files / "id.pem").chmod(0o600)
    with Postgres(fsync="off") as server:
        server.files = files
        roles = ("scram", "a@b", "cleartext", "trusted", "holder", "unencrypted")
        server.run_sql(";".join(f"CREATE ROLE \"{role}\" LOGIN PASSWORD '{PASSWORD}'" for role in roles))
        server.write_file("server.pem", authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes())
        server.write_file("ca.pem", authority.cert_pem.bytes())
        server.write_file("pg_hba.conf", ACCESS_RULES)
        settings = "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\nssl_ca_file = 'ca.pem'\n"
        server.write_file("postgresql.auto.conf", f"{settings}unix_socket_directories = '{server.directory}'".encode())
        server.restart("fast")
        yield server


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path, server):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(server.files / "ca.pem"))
    monkeypatch.chdir(server.files)


def build_url(server, query, password=PASSWORD):
    query = query.format(port=server.port, closed_port=reserve_port(), directory=server.directory)
    return f"postgresql://scram:{password}@localhost:{server.port}/postgres?{query}"


@asynccontextmanager
async def connect(url):
    connection = await PostgresDatabase(load_settings(database=url).database, "bank").connect_at_startup()
    try:
        yield connection
    finally:
        connection.terminate()


async def fetch_row(url, sql):
    async with connect(url) as connection:
        return tuple(await connection.fetchrow(sql))


@pytest.mark.parametrize(
    "query",
    [
        "",
        "sslmode=require&channel_binding=require",
        "sslmode=require&channel_binding=disable&require_auth=scram-sha-256",
        "sslmode=verify-full&sslrootcert=ca.pem",
        "sslmode=verify-ca&sslrootcert=ca.pem&host=127.0.0.1&sslsni=0",
        "sslrootcert=system&hostaddr=127.0.0.1",
        "sslmode=allow",
        "ssl=true&user=a@b",
        "user=unencrypted",
        "user=cleartext&require_auth=!md5,!none",
        "user=trusted&sslmode=disable&require_auth=none",
        "user=holder&sslcert=id.pem&sslkey=id.pem",
        "host={directory}&sslmode=verify-full",
        "host=127.0.0.1,localhost&port={closed_port},{port}&target_session_attrs=read-write",
        "target_session_attrs=prefer-standby&load_balance_hosts=random&gssencmode=disable&connect_timeout=0",
        "ssl_max_protocol_version=TLSv1.2&ssl_min_protocol_version=TLSv1.2",
        "application_name=a+b&options=-c%20work_mem%3D7MB",
    ],
)
async def test_connection_matches_libpq(server, query):
    sql = """
        SELECT current_user::text, ssl, version, client_dn, current_setting('work_mem'),
            replace(current_setting('application_name'), 'depute_bank', '')
        FROM pg_stat_ssl WHERE pid = pg_backend_pid()
    """
    with psycopg.connect(url := build_url(server, query)) as reference:
        assert await fetch_row(url, sql) == reference.execute(sql).fetchone()


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ("sslmode=verify-full", r"needs a root certificate.*sslrootcert=system"),
        ("sslmode=verify-full&sslrootcert=absent.pem", r"sslrootcert=absent.pem \(No such file"),
        ("sslmode=require&sslrootcert=other.pem", "certificate was rejected.*sslrootcert=other.pem"),
        ("sslrootcert=system&host=127.0.0.1", "mismatch"),
        ("sslrootcert=system&sslmode=require", "requires sslmode=verify-full"),
        ("sslrootcert=ca.pem&sslmode=require&sslcrldir=.", "CRL"),
        ("channel_binding=require&user=cleartext", "uses the method password"),
        ("channel_binding=require&user=trusted", "uses the method none"),
        ("channel_binding=require&user=unencrypted&sslmode=disable", "does not use TLS"),
        ("require_auth=scram-sha-256&user=cleartext", "does not allow .* password"),
        ("require_auth=!none&user=trusted", "does not allow .* none"),
        ("require_auth=md5,!none", "all or none"),
        ("password=hunter2", "password authentication failed"),
        ("sslmode=disable", "no pg_hba.conf entry"),
        ("user=holder&sslcert=id.pem&sslkey=id.pem&sslcertmode=disable", "valid client certificate"),
        ("host={directory}&requirepeer=nobody", "not as requirepeer=nobody"),
        ("target_session_attrs=standby", "target_session_attrs=standby"),
        ("gssencmode=require", "gssencmode='require' is not supported"),
        ("sslmod=require", "Did you mean sslmode"),
        ("password=x&hunter2", "unknown parameter"),
        ("port=hunter2", "port must be a number"),
        ("connect_timeout=soon", "must be an integer"),
    ],
)
async def test_rejection_matches_libpq_and_names_the_cause(server, query, expected_message):
    with pytest.raises(psycopg.Error):
        psycopg.connect(url := build_url(server, query))
    with pytest.raises(SetupError, match=expected_message) as rejection:
        await fetch_row(url, "SELECT 1")
    assert "hunter2" not in "".join(traceback.format_exception(rejection.value))


def test_channel_binding_and_tcp_options_work_on_uvloop(server):
    async def read_options():
        query = (
            "channel_binding=require&keepalives_idle=31&keepalives_interval=7&keepalives_count=4&tcp_user_timeout=900"
        )
        async with connect(build_url(server, query)) as connection:
            client = connection._transport.get_extra_info("socket")
            options = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
            assert client.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            with pytest.raises(TimeoutError):  # the cancellation uses a second connection
                await connection.execute("SELECT pg_sleep(9)", timeout=0.05)
            assert await connection.fetchval("SELECT 1") == 1
            return [client.getsockopt(socket.IPPROTO_TCP, option) for option in options]

    assert uvloop.run(read_options()) == [31, 7, 4, 900]


async def test_environment_service_file_and_password_file_apply(server, tmp_path, monkeypatch):
    (tmp_path / ".pg_service.conf").write_text(f"[bank]\nhost=localhost\nport={server.port}\nuser=cleartext\n")
    (tmp_path / ".pgpass").write_text(f"other:*:*:*:wrong\nlocalhost:*:postgres:cleartext:{PASSWORD}\n")
    (tmp_path / ".pgpass").chmod(0o600)
    monkeypatch.setenv("PGUSER", "overridden")
    url = "postgresql:///postgres?service=bank"
    assert await fetch_row(url, "SELECT current_user") == ("cleartext",)
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(SetupError, match="channel_binding=require"):
        await fetch_row(url, "SELECT 1")


async def test_url_cannot_weaken_durability(server):
    url = build_url(server, "pgbouncer=true&options=-c+synchronous_commit%3Doff")
    assert await fetch_row(url, "SHOW synchronous_commit") == ("on",)


async def test_connect_timeout_applies_to_each_host(server):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        query = f"host=127.0.0.1,localhost&port={silent_server.getsockname()[1]},{{port}}&connect_timeout=2"
        query += "&user=trusted&sslmode=disable"  # under load, TLS and SCRAM could exceed the timeout too
        database = PostgresDatabase(SecretStr(build_url(server, query)), "bank")
        assert [tuple(row) for row in await database.fetch_rows("SELECT 1")] == [(1,)]  # its own timeout is 10 s
        database.close()


async def test_channel_binding_detects_a_proxy_that_terminates_tls(server):
    async def copy_bytes(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def forward_connection(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", server.port)
        upstream_writer.write(await reader.readexactly(8))
        response = await upstream_reader.readexactly(1)
        await upstream_writer.start_tls(ssl.create_default_context(), server_hostname="localhost")
        writer.write(response)
        await writer.start_tls(context)
        copies = copy_bytes(reader, upstream_writer), copy_bytes(upstream_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    trustme.CA().issue_cert("localhost").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    async with await asyncio.start_server(forward_connection, "127.0.0.1", 0) as proxy:
        url = build_url(server, f"port={proxy.sockets[0].getsockname()[1]}&sslmode=require&channel_binding=")
        assert await fetch_row(f"{url}disable", "SELECT 1") == (1,)
        with pytest.raises(SetupError, match="channel binding check failed"):
            await fetch_row(f"{url}require", "SELECT 1")


@pytest.mark.parametrize(
    ("query", "responses", "expected_message"),
    [
        ("sslmode=require", [b"N"], "does not support TLS"),
        ("sslmode=disable", [b"Z\0\0\0\5I"], "did not respond as PostgreSQL"),
        (
            "sslmode=disable&require_auth=scram-sha-256",
            [struct.pack("!cII15s", b"R", 23, 10, b"SCRAM-SHA-256"), struct.pack("!cII", b"R", 8, 0)],
            "did not complete the SCRAM exchange",
        ),
    ],
)
async def test_server_that_skips_a_required_step_is_rejected(server, query, responses, expected_message):
    async def send_responses(reader, writer):
        for response in responses:
            await reader.read(65536)
            writer.write(response)
        writer.close()

    async with await asyncio.start_server(send_responses, "127.0.0.1", 0) as fake:
        with pytest.raises(SetupError, match=expected_message):
            await fetch_row(build_url(server, f"port={fake.sockets[0].getsockname()[1]}&{query}"), "SELECT 1")
