"""Factories of module-scoped server fixtures. A fixture takes the name of the variable that it is assigned to."""

import pytest

from support.servers import serve_agent, serve_network

# The data directory is discarded after the module, so shutdown need not wait for running tasks.
_DEFAULT_SETTINGS = {"drain": 0.01}


def create_agent_fixture(agent, **settings):
    """Return a fixture that serves `agent` without a broker, on a new data directory."""

    @pytest.fixture(scope="module")
    def start_server(tmp_path_factory):
        with serve_agent(agent, tmp_path_factory.mktemp("data"), **_DEFAULT_SETTINGS | settings) as server:
            yield server

    return start_server


def create_network_fixture(agents, **settings):
    """Return a fixture that serves a broker with `agents`, on a new data directory.

    `agents` is a list, or a function that loads one. The loaded agents find the data directory in DEPUTE_DATA.
    """

    @pytest.fixture(scope="module")
    def start_server(tmp_path_factory):
        data_directory = tmp_path_factory.mktemp("data")
        with pytest.MonkeyPatch.context() as patch:
            if callable(agents):
                patch.setenv("DEPUTE_DATA", str(data_directory))
            with serve_network(
                agents() if callable(agents) else agents, data_directory, **_DEFAULT_SETTINGS | settings
            ) as server:
                yield server

    return start_server
