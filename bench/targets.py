"""The performance targets, each a minimum ratio between two trials."""

from dataclasses import dataclass
from typing import Literal

from bench.plan import ECHO_VARIANTS, RESTATE_SERVERS, SDK_CONFIGURATIONS, Trial, create_trial

Metric = Literal["throughput", "median latency", "stall"]

MAX_STALL_MS = 100
"""The latency above which a probe task counts as stalled."""
_LINEAR_RATIO = 0.5
"""Scaling counts as linear if the larger workload takes at most twice as long per unit."""


@dataclass(frozen=True)
class Target:
    """Requires `subject` to have `min_ratio` times the throughput of `baseline`, or 1/`min_ratio` of its latency.

    `size_factor` is the size of the subject's workload divided by that of the baseline. The metric `stall` is compared
    with MAX_STALL_MS instead of `baseline`. A trial in `alternatives` replaces `baseline` if its throughput is higher.
    """

    label: str
    subject: Trial
    baseline: Trial
    min_ratio: float
    metric: Metric = "throughput"
    size_factor: float = 1
    alternatives: tuple[Trial, ...] = ()

    @property
    def baselines(self) -> tuple[Trial, ...]:
        return self.baseline, *self.alternatives


def _create_restate_target(label: str, subject: Trial, min_ratio: float = 4, case: str | None = None) -> Target:
    baseline, *alternatives = (create_trial(case or subject.case, server) for server in RESTATE_SERVERS)
    return Target(f"{label} / Restate", subject, baseline, min_ratio, alternatives=tuple(alternatives))


def _create_sdk_targets(
    label: str, subject: Trial, store: str, min_ratio: float, metric: Metric = "throughput"
) -> list[Target]:
    case = "send" if metric == "throughput" else "latency"
    baselines = {name: create_trial(case, f"a2a-sdk-{store}-{name}") for name in SDK_CONFIGURATIONS}
    return [
        Target(f"{label} / a2a-sdk, {store}, {name}", subject, baseline, min_ratio, metric)
        for name, baseline in baselines.items()
    ]


def _create_latency_target(
    label: str, subject: Trial, baseline: Trial, min_ratio: float, size_factor: float = 1
) -> Target:
    return Target(label, subject, baseline, min_ratio, "median latency", size_factor)


def _create_stall_target(payload: str, case: str) -> Target:
    label = f"Maximum latency of a small task during {payload} / {MAX_STALL_MS} ms"
    return Target(label, create_trial(case), create_trial(case), 1, "stall")


_SEND, _SDK_IMPORT = create_trial("send"), create_trial("import-sdk", "depute-demo")
_CHAIN = create_trial("chain", "depute-delegation")
_PRIMARY_TARGETS = [
    _create_restate_target("Chain of three", _CHAIN),
    Target("Chain of three / a2a-sdk, memory, tuned", _CHAIN, create_trial("chain", "a2a-sdk-delegation"), 4),
    _create_restate_target("Fan-out of 50", create_trial("fan-out", "depute-delegation")),
    _create_restate_target("Five steps", create_trial("steps")),
    Target("Blocking send / @a2a-js/sdk, memory", _SEND, create_trial("send", "a2a-js"), 1.2),
    _create_restate_target("Blocking send", _SEND),
    _create_latency_target(
        "One caller, chain of three / a2a-sdk, memory, tuned",
        create_trial("chain-latency", "depute-delegation"),
        create_trial("chain-latency", "a2a-sdk-delegation"),
        1,
    ),
    Target("Chain under depute up / separate processes", create_trial("chain", "depute-up-delegation"), _CHAIN, 1),
    Target("Network.call / a2a-sdk's client, tuned", create_trial("network-call"), create_trial("sdk-client-tuned"), 4),
    _create_stall_target("8MB of text", "text-8MB"),
    _create_stall_target("8MB of rows", "rows-8MB"),
]
_ORDINARY_TARGETS = [
    _create_restate_target("Consequential chain", create_trial("consequential-chain", "depute-delegation"), 2, "chain"),
    _create_restate_target("10 KB nested argument", create_trial("nested"), 2),
    Target("Consequential / pure function", create_trial("consequential"), _SEND, 0.5),
    Target("Sync function / async function", create_trial("sync"), _SEND, 0.5),
    Target("PostgreSQL / SQLite", create_trial("send", "depute-postgres"), _SEND, 0.5),
    Target("Through the gateway / direct", create_trial("gateway", "depute-gateway"), _SEND, 0.5),
    Target("Under depute up / depute serve", create_trial("send", "depute-up"), _SEND, 0.8),
    Target("gRPC / JSON-RPC, both from Python", create_trial("grpc", "depute-grpc"), create_trial("json-rpc"), 0.5),
    Target(
        "MCP / A2A, both through the broker",
        create_trial("mcp", "depute-gateway"),
        create_trial("gateway", "depute-gateway"),
        0.5,
    ),
]
_OTHER_TARGETS = [
    *_create_sdk_targets("Blocking send", _SEND, "memory", 10),
    *_create_sdk_targets("Blocking send", _SEND, "sqlite", 50),
    *_create_sdk_targets("Blocking send on PostgreSQL", create_trial("send", "depute-postgres"), "postgres", 10),
    *_create_sdk_targets("Consequential send", create_trial("consequential"), "memory", 8),
    Target("Streaming send / fasta2a", create_trial("stream"), create_trial("stream", "fasta2a"), 2),
    *_create_sdk_targets("Latency of one caller", create_trial("latency"), "memory", 3, "median latency"),
    Target("HTTP+JSON / JSON-RPC", create_trial("http-json"), _SEND, 0.5),
    Target("A2A 0.3 / JSON-RPC", create_trial("0.3"), _SEND, 0.5),
    Target(
        "Network.call / a2a-sdk's client, default", create_trial("network-call"), create_trial("sdk-client-default"), 5
    ),
    Target(
        "Fan-out of 50 / a2a-sdk, memory, tuned",
        create_trial("fan-out", "depute-delegation"),
        create_trial("fan-out", "a2a-sdk-delegation"),
        5,
    ),
    _create_latency_target(
        "10,000 chunks / a2a-sdk, memory, tuned",
        create_trial("chunks-10000"),
        create_trial("chunks-10000", "a2a-sdk-memory-payloads"),
        10,
    ),
    _create_latency_target(
        "100,000 chunks / 10,000, per chunk",
        create_trial("chunks-100000"),
        create_trial("chunks-10000"),
        _LINEAR_RATIO,
        size_factor=10,
    ),
    *(
        _create_latency_target(
            f"{size} of {shape} / a2a-sdk, sqlite, tuned",
            create_trial(f"{shape}-{size}"),
            create_trial(f"{shape}-{size}", "a2a-sdk-sqlite-payloads"),
            1,
        )
        for shape, size in ECHO_VARIANTS
    ),
    *(
        _create_latency_target(
            f"8MB of {shape} / 100KB, per byte",
            create_trial(f"{shape}-8MB"),
            create_trial(f"{shape}-100KB"),
            _LINEAR_RATIO,
            size_factor=80,
        )
        for shape in ("text", "rows")
    ),
    _create_stall_target("100,000 chunks", "chunks-100000"),
    Target("Five journaled steps / DBOS, sqlite", create_trial("steps"), create_trial("steps", "dbos"), 20),
    *(
        _create_latency_target(
            f"{command} / importing a2a-sdk's client", create_trial(case, "depute-demo"), _SDK_IMPORT, min_ratio
        )
        for command, case, min_ratio in (
            ("depute call", "cli-call", 1),
            ("depute cards", "cli-cards", 1),
            ("depute up --demo", "cli-up", 0.5),
        )
    ),
    *(
        _create_latency_target(
            f"{label} with 1,000 agents / 10, per agent",
            create_trial(case, "depute-1000-agents"),
            create_trial(case, "depute-10-agents"),
            _LINEAR_RATIO,
            size_factor=100,
        )
        for case, label in {"directory": "Directory", "exports": "Exports", "mcp-list": "MCP tool list"}.items()
    ),
    _create_latency_target(
        "MCP call with 1,000 agents / 10",
        create_trial("mcp-call", "depute-1000-agents"),
        create_trial("mcp-call", "depute-10-agents"),
        0.5,
    ),
]
SUITES = {"primary": _PRIMARY_TARGETS, "ordinary": _ORDINARY_TARGETS, "other": _OTHER_TARGETS}
"""The targets by suite name."""
