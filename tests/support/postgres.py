"""The temporary PostgreSQL server of the benchmarks, with the SQL access that tests need."""

import os
import secrets
import subprocess
from contextlib import contextmanager

from bench.postgres import USER_OPTIONS, PostgresServer

from support.ports import is_listening, reserve_port
from support.waiting import wait_until


class Postgres(PostgresServer):
    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        self.run_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def write_file(self, name, content):
        """Write a file in the data directory that only the server's user can read."""
        (path := self._data_directory / name).write_bytes(content)
        path.chmod(0o600)
        os.chown(path, (status := self._data_directory.stat()).st_uid, status.st_gid)

    def run_sql(self, statement, url=None):
        """Run `statement` in the database at `url`. Returns one line per row, with `|` between columns."""
        options = ["-XqAt", "-v", "ON_ERROR_STOP=1"]
        return self._run_program("psql", url or self.get_url(), *options, "-c", statement).strip()


@contextmanager
def run_pgbouncer(postgres, pool_mode, pool_size=20):
    """Yield the port of a PgBouncer for every database of `postgres`. Its pooling options are the defaults."""
    port = reserve_port()
    (users_path := postgres.directory / "users.txt").write_text(f'"depute" "{postgres.password}"\n')
    (path := postgres.directory / f"pgbouncer-{port}.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {users_path}\npool_mode = {pool_mode}\n"
        f"default_pool_size = {pool_size}\n"
        "server_round_robin = 1\n"  # consecutive transactions get different sessions
        "server_idle_timeout = 5\n"  # each test has its own database, and so its own pool
    )
    with subprocess.Popen(["pgbouncer", "--quiet", path], **USER_OPTIONS) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield port
        finally:
            process.kill()
