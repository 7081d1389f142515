"""Installs and starts the peers that are not among the project's dependencies: @a2a-js/sdk and Restate."""

import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

import httpx
import psutil  # type: ignore[import-untyped]

from bench.cli import REPOSITORY_ROOT
from bench.launchers import SERVERS_DIRECTORY
from bench.model import BenchmarkError, Endpoint
from bench.ports import PortReservation
from bench.process import ServerProcess

NPM_VERSIONS = {"@a2a-js/sdk": "1.3.0", "@restatedev/restate-server": "1.8.1"}
PYTHON_VERSIONS = {"restate-sdk": "1.5.5", "granian": "3.0.0", "hypercorn": "0.19.2"}

_INSTALL_DIRECTORY = REPOSITORY_ROOT / ".cache/bench-peers"
_RESTATE_ENVIRONMENT = {
    # By default, Restate listens on every address and reports its usage.
    "RESTATE_BIND_IP": "127.0.0.1",
    "RESTATE_ADVERTISED_HOST": "127.0.0.1",
    "RESTATE_LISTEN_MODE": "tcp",
    "RESTATE_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    # One node commits larger batches with one partition than with the default of 24.
    "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
    "RESTATE_DISABLE_PROMETHEUS": "true",
    "RESTATE_LOG_FILTER": "warn",
}

AsgiServer = Literal["granian", "hypercorn"]


def install_peers() -> None:
    """Install the pinned versions into an untracked directory, unless they are there already."""
    stamp_file, stamp = _INSTALL_DIRECTORY / "versions", repr([NPM_VERSIONS, PYTHON_VERSIONS, sys.version])
    if stamp_file.exists() and stamp_file.read_text() == stamp:
        return
    if not shutil.which("npm"):
        raise BenchmarkError("npm is not installed: the JavaScript SDK and Restate need Node.js 26 or later")
    shutil.rmtree(_INSTALL_DIRECTORY, ignore_errors=True)
    _INSTALL_DIRECTORY.mkdir(parents=True)
    # The install script of a dependency of Restate reports the installation.
    npm_command = ["npm", "install", "--prefix=.", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
    npm_command += [f"{name}@{version}" for name, version in NPM_VERSIONS.items()]
    pip_command = [sys.executable, "-m", "uv", "pip", "install", f"--python={sys.executable}", "--target=python"]
    pip_command += ["--compile-bytecode", *(f"{name}=={version}" for name, version in PYTHON_VERSIONS.items())]
    for command in (npm_command, pip_command):
        result = subprocess.run(command, cwd=_INSTALL_DIRECTORY, capture_output=True, text=True)
        if result.returncode:
            raise BenchmarkError(f"{' '.join(command)} exited with status {result.returncode}: {result.stderr}")
    stamp_file.write_text(stamp)


def isolate_network() -> None:
    """Restart this program in a network namespace that has only loopback, unless it is in one.

    At every start, Restate asks GitHub for its latest release, and no setting disables that.
    """
    if _is_network_isolated():
        return
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise BenchmarkError("Restate runs only in a Linux network namespace: run `apt install util-linux iproute2`")
    user_options = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    shell_command = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
    os.execvp("unshare", ["unshare", "--net", *user_options, *shell_command])


def _is_network_isolated() -> bool:
    return [name for name, statistics in psutil.net_if_stats().items() if statistics.isup] == ["lo"]


@contextmanager
def run_javascript_sdk(directory: Path) -> Iterator[Endpoint]:
    script = shutil.copy(SERVERS_DIRECTORY / "a2a_js_adder.mjs", _INSTALL_DIRECTORY)  # beside its node_modules
    with ServerProcess("a2a-js", [str(script)], directory, "/", program=["node"]) as server:
        server.wait_until_ready()
        yield Endpoint(server.url)


@contextmanager
def run_restate(asgi_server: AsgiServer, directory: Path) -> Iterator[Endpoint]:
    """Yield the ingress URL of the service `front`, which `asgi_server` serves. Restate fsyncs its log by default."""
    if not _is_network_isolated():
        raise BenchmarkError("Restate was not started: this process has a network interface other than loopback")
    [binary] = _INSTALL_DIRECTORY.glob("node_modules/@restatedev/restate-server-*/bin/restate-server")
    services = _create_service_process(asgi_server, directory)
    server = ServerProcess("restate", [], directory, "/restate/health", program=[str(binary)], port_argument=None)
    with closing(PortReservation()) as admin, closing(PortReservation()) as node:
        server.environment = {name: value for name, value in server.environment.items() if "RESTATE_" not in name}
        server.environment |= _RESTATE_ENVIRONMENT | {
            "RESTATE_INGRESS__BIND_PORT": str(server.port),
            "RESTATE_ADMIN__BIND_PORT": str(admin.port),
            "RESTATE_BIND_PORT": str(node.port),
        }
        _check_restate_configuration(binary, server.environment)
        with services, server, httpx.Client(trust_env=False, timeout=30) as http:
            server.wait_until_ready()
            registration_url, body = f"http://127.0.0.1:{admin.port}/deployments", {"uri": services.url}
            server.wait_until(lambda: http.post(registration_url, json=body).is_success)
            url = f"{server.url}/front"
            server.wait_until(lambda: http.post(f"{url}/add", json={"id": "", "a": 0, "b": 0}).is_success)
            yield Endpoint(url)


def _create_service_process(asgi_server: AsgiServer, directory: Path) -> ServerProcess:
    options, port_argument = {
        "granian": (["--interface=asgi", "--http=2", "--loop=uvloop", "--host=127.0.0.1"], "--port={}"),
        "hypercorn": (["--worker-class=uvloop", "--workers=0", f"--config={directory}/h.toml"], "--bind=127.0.0.1:{}"),
    }[asgi_server]
    # Hypercorn would close a connection after 1,000 requests.
    (directory / "h.toml").write_text("h2_max_concurrent_streams = 1000\nkeep_alive_max_requests = 1000000000\n")
    command = [asgi_server, *options, "restate_adder:app"]
    process = ServerProcess("services", command, directory, port_argument=port_argument)
    process.environment["PYTHONPATH"] = os.pathsep.join([str(_INSTALL_DIRECTORY / "python"), str(SERVERS_DIRECTORY)])
    return process


def _check_restate_configuration(binary: Path, environment: dict[str, str]) -> None:
    """Restate ignores an unknown variable, so its effective configuration is read before it starts."""
    result = subprocess.run([binary, "--dump-config"], env=environment, capture_output=True, text=True, check=True)
    configuration = tomllib.loads(result.stdout)
    addresses = {
        section.get("bind-ip") for section in (configuration, configuration["admin"], configuration["ingress"])
    }
    if addresses != {"127.0.0.1"} or configuration.get("disable-telemetry") is not True:
        raise BenchmarkError(f"Restate was not started: it would bind {addresses}, or its telemetry is enabled")
