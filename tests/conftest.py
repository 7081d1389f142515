"""Configuration and fixtures for all tests."""

import gc
import os
import signal
from contextlib import ExitStack

import pytest
import trustme
from hypothesis import settings

from depute import Limits, SyncNetwork
from depute.transport.outbound import get_tls_context
from support.databases import Databases
from support.postgres import Postgres, run_pgbouncer

# These files start first, in this order, so that no worker is left with a long file at the end of the run.
SLOWEST_FILES = [
    # make test-system only
    "test_released_interop",
    "test_install",
    "test_replicas",
    "test_leases",
    "test_compose_postgres",
    "test_compose",
    "test_bench",
    "test_console_forms",
    "test_console_approvals",
    "test_console",
    # make test, and some of them on PostgreSQL too
    "test_durability_crashes",
    "test_chaos",
    "test_cli_servers",
    "test_ask_providers",
    "test_telemetry",
    "test_docs",
    "test_limits",
    "test_external_calls",
    "test_semantic_ranking",
    "test_mcp_agents",
    "test_broker_replicas",
    "test_eviction",
    "test_auth",
    "test_register",
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("DEPUTE_")]:
    del os.environ[name]
os.environ["DEPUTE_EMBEDDINGS"] = "off"  # only the ranking tests load the embedding model
os.environ["CURRENCY_RATES_URL"] = "off"  # the example agent must not download the ECB's rates

# A shell starts a background job with SIGINT ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_addoption(parser):
    parser.addoption(
        "--postgres", action="store_true", help="run the both_stores modules on PostgreSQL, as system tests"
    )
    parser.addoption("--pgbouncer", choices=["session", "transaction"], help="connect to PostgreSQL through PgBouncer")


def uses_postgres(node):
    """Whether --postgres is set and the module of `node` has `pytestmark = pytest.mark.both_stores`."""
    return node.config.option.postgres and node.get_closest_marker("both_stores") is not None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported libraries from garbage collection: each full collection would traverse all of them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    ranks = {stem: index for index, stem in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))
    for item in items:
        if uses_postgres(item) and not item.get_closest_marker("sqlite_only"):
            item.add_marker("system")


@pytest.fixture(scope="session")
def postgres(pytestconfig):
    with Postgres() as server, ExitStack() as stack:
        if pool_mode := pytestconfig.option.pgbouncer:
            server.port = stack.enter_context(run_pgbouncer(server, pool_mode))
        yield server


@pytest.fixture(scope="module", autouse=True)
def _select_database(request):
    Databases.server = request.getfixturevalue("postgres") if uses_postgres(request.node) else None


@pytest.fixture
def connect():
    """A function that returns a `SyncNetwork` for a `Server`. The clients are closed when the test ends."""
    with ExitStack() as stack:
        yield lambda server, token=None, **limits: stack.enter_context(
            SyncNetwork(server.url, token=token or server.local_token, limits=Limits(**limits))
        )


@pytest.fixture
def certificate_authority(tmp_path, monkeypatch):
    """A private CA that this process and its children trust."""
    (certificate_authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    get_tls_context.cache_clear()
    yield certificate_authority
    get_tls_context.cache_clear()
