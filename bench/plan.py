"""The servers and cases of the speed benchmark. To add a measurement, add a case, and a target in targets.py."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from bench import clients, large_directory, launchers, payloads, peers, startup, wrk
from bench.model import Endpoint, Launcher, LoadProfile, Measurement, Workload

SDK_CONFIGURATIONS = ("default", "tuned", "legacy")
RESTATE_SERVERS = ("restate-granian", "restate-hypercorn")
_JIT_WARMUP_SECONDS = 3
_PAYLOAD_BYTES = {"1KB": 1000, "100KB": 100_000, "8MB": 8_000_000}
_AGENT_COUNTS = (10, 1000)
ECHO_VARIANTS = [
    (shape, size) for shape in ("text", "rows") for size in _PAYLOAD_BYTES if (shape, size) != ("rows", "1KB")
]

SERVERS: dict[str, Launcher] = {
    "depute": launchers.run_adder,
    "depute-postgres": partial(launchers.run_adder, store="postgres"),
    **{
        f"a2a-sdk-{store}-{configuration}": partial(
            launchers.run_peer,
            f"a2a_sdk_adder:create_{store}_{configuration}_app",
            store="postgres" if store == "postgres" else "sqlite",
        )
        for store in ("memory", "sqlite", "postgres")
        for configuration in SDK_CONFIGURATIONS
    },
    "fasta2a": partial(launchers.run_peer, "fasta2a_adder:create_app"),
    "depute-grpc": partial(launchers.run_adder, options=["--grpc-port=0"]),
    "depute-gateway": launchers.run_gateway,
    "depute-delegation": launchers.run_delegation_chain,
    "depute-up": partial(launchers.run_single_process_network, "adder"),
    "depute-up-delegation": partial(launchers.run_single_process_network, "front"),
    "depute-demo": launchers.run_demo,
    **{f"depute-{count}-agents": partial(large_directory.run_broker, count) for count in _AGENT_COUNTS},
    "a2a-sdk-delegation": launchers.run_sdk_delegation_chain,
    "a2a-sdk-memory-payloads": partial(launchers.run_peer, "a2a_sdk_skills:create_memory_payload_app"),
    "a2a-sdk-sqlite-payloads": partial(launchers.run_peer, "a2a_sdk_skills:create_sqlite_payload_app"),
    "dbos": partial(launchers.run_peer, "dbos_adder:create_app"),
    "a2a-js": peers.run_javascript_sdk,
    **{name: partial(peers.run_restate, name.removeprefix("restate-")) for name in RESTATE_SERVERS},
}
_DELEGATION_SERVERS = ("depute-delegation", "a2a-sdk-delegation")
REUSED_SERVERS = {"depute-demo", "a2a-sdk-sqlite-payloads", *(f"depute-{count}-agents" for count in _AGENT_COUNTS)}
REUSED_SERVERS |= {*_DELEGATION_SERVERS, *RESTATE_SERVERS}
"""These are started once per round. Any other server is started once per trial."""

_SEND_SERVERS = ["depute", "depute-postgres", *(name for name in SERVERS if name.endswith(SDK_CONFIGURATIONS))]
_DIRECTORY_WORKLOADS = {
    "directory": large_directory.measure_directory_listing,
    "exports": large_directory.measure_tool_export,
    "mcp-list": large_directory.measure_mcp_listing,
    "mcp-call": large_directory.measure_mcp_call,
}
_COMMANDS = {
    "import-sdk": (["-c", "import a2a.client; print('imported')"], "imported"),
    "cli-call": (["-m", "depute_cli", "call", "currency.convert", "amount=125", "source=EUR", "target=EUR"], "125"),
    "cli-cards": (["-m", "depute_cli", "cards"], "currency"),
}


def _measure_javascript_send(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    return wrk.measure_send(endpoint, replace(profile, warmup_seconds=max(profile.warmup_seconds, _JIT_WARMUP_SECONDS)))


def _create_workloads(skill: str, *a2a_servers: str) -> dict[str, Workload]:
    """Return the workloads that call `skill` on `a2a_servers` and on Restate."""
    restate_workloads = dict.fromkeys(RESTATE_SERVERS, partial(wrk.measure_restate_call, skill=skill))
    return dict.fromkeys(a2a_servers, partial(wrk.measure_send, skill=skill)) | restate_workloads


_CONCURRENT_CASES: dict[str, dict[str, Workload]] = {
    # fasta2a is excluded because its SendMessage does not wait for the result.
    "send": _create_workloads("add", *_SEND_SERVERS, "depute-up") | {"a2a-js": _measure_javascript_send},
    "nested": {
        "depute": partial(wrk.measure_send, skill="add_with_document", extra_arguments=payloads.NESTED_ARGUMENTS),
        **dict.fromkeys(RESTATE_SERVERS, partial(wrk.measure_restate_call, extra_arguments=payloads.NESTED_ARGUMENTS)),
    },
    "stream": dict.fromkeys(("depute", "fasta2a"), partial(wrk.measure_send, method="SendStreamingMessage")),
    "consequential": {"depute": partial(wrk.measure_send, skill="add_consequential")},
    "sync": {"depute": partial(wrk.measure_send, skill="add_sync")},
    "http-json": {"depute": partial(wrk.measure_send, binding="HTTP+JSON")},
    "0.3": {"depute": partial(wrk.measure_send, binding="0.3")},
    # wrk does not support gRPC, so both gRPC and its JSON-RPC baseline use a Python client.
    "grpc": {"depute-grpc": clients.measure_raw_grpc},
    "json-rpc": {"depute": clients.measure_raw_json_rpc},
    "network-call": {"depute": clients.measure_network_call},
    "sdk-client-default": {"depute": partial(clients.measure_sdk_client, tuned=False)},
    "sdk-client-tuned": {"depute": partial(clients.measure_sdk_client, tuned=True)},
    "chain": _create_workloads("add_via_chain", *_DELEGATION_SERVERS, "depute-up-delegation"),
    "consequential-chain": {"depute-delegation": partial(wrk.measure_send, skill="add_via_consequential_chain")},
    "fan-out": _create_workloads("fan_out", *_DELEGATION_SERVERS),
    "gateway": {"depute-gateway": wrk.measure_send},
    "mcp": {"depute-gateway": wrk.measure_mcp_call},
    "steps": _create_workloads("add_in_steps", "depute", "dbos"),
}
_SEQUENTIAL_CASES: dict[str, dict[str, Workload]] = {
    "latency": {server: wrk.measure_send for server in _SEND_SERVERS if server == "depute" or "memory" in server},
    "chain-latency": dict.fromkeys(_DELEGATION_SERVERS, partial(wrk.measure_send, skill="add_via_chain")),
    "chunks-10000": dict.fromkeys(
        ("depute", "a2a-sdk-memory-payloads"), partial(payloads.measure_stream, chunk_count=10_000)
    ),
    "chunks-100000": {"depute": partial(payloads.measure_stream, chunk_count=100_000)},
    **{
        f"{shape}-{size}": dict.fromkeys(
            ("depute", "a2a-sdk-sqlite-payloads"),
            partial(payloads.measure_echo, shape=shape, byte_count=_PAYLOAD_BYTES[size]),
        )
        for shape, size in ECHO_VARIANTS
    },
    **{
        case: {"depute-demo": partial(startup.measure_python_command, arguments=arguments, expected_output=output)}
        for case, (arguments, output) in _COMMANDS.items()
    },
    "cli-up": {"depute-demo": startup.measure_demo_startup},
    **{
        case: {f"depute-{count}-agents": partial(workload, agent_count=count) for count in _AGENT_COUNTS}
        for case, workload in _DIRECTORY_WORKLOADS.items()
    },
}
CASES = _CONCURRENT_CASES | _SEQUENTIAL_CASES
"""The workload for each case name and server name."""


class Trial(NamedTuple):
    """One case on one server, at one concurrency."""

    case: str
    server: str
    connections: int


def create_trial(case: str, server: str = "depute") -> Trial:
    """Return the trial at the concurrency for which the targets of `case` are defined."""
    return Trial(case, server, 4 if case == "fan-out" else 32 if case in _CONCURRENT_CASES else 1)
