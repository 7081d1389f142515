"""Traces, metrics and logs, as received by an OTLP collector, a Prometheus parser and a log reader."""

import asyncio
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response

from depute import Agent, DeputeError, Runtime, SkillError, SyncNetwork
from depute.errors import SetupError
from support import external_agents
from support.cli import run_cli
from support.messages import build_send_params
from support.ports import reserve_port
from support.processes import build_environment, run_server_process
from support.servers import HTTP, Server, serve_agent, serve_network
from support.waiting import wait_until

SECRET = "s3cret-text"
LOG_INJECTION_TEXT = "x\n2031-01-01 00:00:00,000 ERROR depute: forged\r\x1b[2J\u2028\x85"
AGENT_SOURCE = """
import logging
from depute import Agent, Runtime

front, back = Agent("front", "Takes orders."), Agent("back", "Does the work.")
log = logging.getLogger("shop")

def stamp(text: str) -> str:
    log.info("step %s", text)
    return text + "!"

@front.skill(effect="idempotent", approval=False)
async def order(skill: str, text: str, runtime: Runtime) -> str:
    "Use to order."
    return await runtime.delegate(skill, {"text": await runtime.step(stamp, text)})

@back.skill(effect="pure")
def echo(text: str) -> str:
    "Use to echo."
    log.info("sync %s", text)
    return text

@back.skill(effect="pure")
async def fail(text: str, runtime: Runtime) -> str:
    "Use to fail."
    log.debug("hidden")
    log.info("async %s", text, extra={"order": 7})
    await runtime.step(stamp, text)
    return await runtime.step(burst, text)

def burst(text: str) -> str:
    raise ValueError(text)

@back.skill(effect="idempotent")
async def pay(text: str, runtime: Runtime) -> str:
    "Use to pay."
    return await runtime.step(stamp, text)
"""


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    raw: bytes


class OtlpReceiver(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP trace collector that is both an ASGI application and a gRPC service."""

    def __init__(self):
        self.spans = []

    def Export(self, request, _context=None):
        for group in request.resource_spans:
            service = _decode_attributes(group.resource)["service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = (raw_id.hex() for raw_id in (span.trace_id, span.span_id, span.parent_span_id))
                self.spans.append(Span(service, span.name, *ids, _decode_attributes(span), span.SerializeToString()))
        return trace_service_pb2.ExportTraceServiceResponse()

    async def __call__(self, scope, receive, send):
        self.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(await Request(scope, receive).body()))
        await Response(media_type="application/x-protobuf")(scope, receive, send)

    def wait_for_span(self, name, **attributes):
        def is_match(span):
            return span.name == name and attributes.items() <= span.attributes.items()

        return wait_until(lambda: next(filter(is_match, self.spans), None))

    def wait_for_execution_span(self, skill, task_id, state):
        return self.wait_for_span(
            f"execute_tool {skill}", **{"gen_ai.tool.call.id": task_id, "depute.task.state": state}
        )

    def get_span_path(self, span):
        """Return the spans from the trace's root to `span`."""
        parent_span = span.parent and wait_until(
            lambda: next((candidate for candidate in self.spans if candidate.id == span.parent), None)
        )
        return [*(self.get_span_path(parent_span) if parent_span else []), span]


def _decode_attributes(message):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value")) for attribute in message.attributes
    }


class Cluster(Server):
    """A broker and two agents, each in its own process."""

    def __init__(self, directory, stack, env):
        super().__init__(f"http://127.0.0.1:{(port := reserve_port())}", directory / ".depute", "broker")
        self.directory, self.stack, self.env = directory, stack, env
        (directory / "shop.py").write_text(AGENT_SOURCE)
        stack.enter_context(run_server_process("broker", port=port, cwd=directory, env=env))
        self.processes = {name: self.start(name) for name in ("back", "front")}

    def start(self, name):
        arguments = ("serve", f"shop.py:{name}", "--broker", self.url)
        return self.stack.enter_context(
            run_server_process(*arguments, port=reserve_port(), cwd=self.directory, env=self.env)
        )

    def run_depute(self, *arguments, **env):
        return run_cli(*arguments, cwd=self.directory, env=self.env | env, status=None, in_process=False)


def run_python(*arguments, cwd, **env):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=build_environment(**env), capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def receiver():
    otlp_receiver = OtlpReceiver()
    with external_agents.serve_asgi_app(lambda _: otlp_receiver, lifespan="off") as otlp_receiver.url:
        yield otlp_receiver


@pytest.fixture(scope="module")
def cluster(receiver, tmp_path_factory):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("fleet"), stack, env)


def get_child_task_id(cluster, task):
    [info] = cluster.call_rpc("GetTask", {"id": task["id"]}, path="/agents/front")["result"]["metadata"].values()
    return info["steps"][-1]["taskId"]


def test_trace_propagates_through_client_gateway_and_agents(cluster, receiver):
    process = cluster.run_depute("call", "front.order", "skill=back.echo", f"text={SECRET}", "--json")
    assert process.returncode == 0, process.stderr
    spans = receiver.get_span_path(
        receiver.wait_for_execution_span(
            "back.echo", get_child_task_id(cluster, json.loads(process.stdout)), "completed"
        )
    )
    assert [(span.service, span.name) for span in spans] == [
        ("depute-client", "invoke_agent front"),
        ("depute-broker", "gateway front"),
        ("front", "invoke_agent front"),
        ("front", "execute_tool front.order"),
        ("front", "invoke_agent back"),
        ("back", "invoke_agent back"),
        ("back", "execute_tool back.echo"),
    ]
    assert len({span.trace for span in spans}) == 1
    assert [span.name for span in receiver.spans if span.parent == spans[3].id] == ["step stamp", "invoke_agent back"]
    attribute_names = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    assert attribute_names <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_failure_span_has_error_type_and_no_payload(cluster, receiver):
    process = cluster.run_depute("call", "front.order", "skill=back.fail", f"text={SECRET}", "--json")
    task = json.loads(process.stdout)
    assert receiver.wait_for_execution_span("front.order", task["id"], "failed").attributes["error.type"] == "failed"
    receiver.wait_for_execution_span("back.fail", get_child_task_id(cluster, task), "failed")
    assert receiver.wait_for_span("step burst").attributes == {"error.type": "ValueError"}
    assert not [span.name for span in receiver.spans if SECRET.encode() in span.raw or b"eyJ" in span.raw]


def test_trace_continues_after_agent_crash(cluster, receiver):
    task_id = cluster.run_depute("call", "back.pay", "text=Ada", "--no-wait").stdout.strip()
    root_span = receiver.wait_for_span("invoke_agent back", **{"gen_ai.tool.name": "back.pay"})
    wait_until(lambda: [span for span in receiver.spans if span.trace == root_span.trace and span.service == "back"])
    cluster.processes["back"].send_signal(signal.SIGKILL)
    cluster.processes["back"].wait()
    cluster.processes["back"] = cluster.start("back")
    assert cluster.run_depute("approve", task_id).stdout == "Ada!\n"
    resumed = receiver.wait_for_execution_span("back.pay", task_id, "completed")
    assert resumed.attributes["depute.task.resumed"] and receiver.get_span_path(resumed)[0] == root_span
    assert [span.name for span in receiver.spans if span.parent == resumed.id] == ["wait approval", "step stamp"]


def test_external_agent_receives_trace_context_without_baggage(cluster, receiver):
    trace = "ab" * 16
    with external_agents.run_fake_agent() as peer, SyncNetwork(cluster.url, token=cluster.local_token) as network:
        peer.script["SendMessage"] = {"task": external_agents.build_task("COMPLETED", "done")}
        name = network.register(peer.url, gate=False).name
        headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01", "tracestate": "vendor=1", "baggage": "who=ada"}
        response = cluster.call_rpc(
            "SendMessage",
            build_send_params("do", None, parts=[{"text": "Hello"}]),
            path=f"/agents/{name}",
            headers=headers,
        )
        assert response["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
        [sent_headers] = [request.headers for request in peer.get_requests("SendMessage")]
    _, sent_trace, parent, _ = sent_headers["traceparent"].split("-")
    assert (sent_trace, sent_headers["tracestate"], sent_headers.get("baggage")) == (trace, "vendor=1", None)
    assert wait_until(lambda: [span.name for span in receiver.spans if span.id == parent]) == [f"invoke_agent {name}"]


@pytest.mark.parametrize("traceparent", ["", "nonsense", f"00-{'0' * 32}-{'0' * 16}-01"])
def test_invalid_traceparent_starts_new_trace(cluster, receiver, traceparent):
    params = build_send_params("echo", {"text": "hi"})
    response = cluster.call_rpc("SendMessage", params, path="/agents/back", headers={"traceparent": traceparent})
    root = receiver.get_span_path(
        receiver.wait_for_execution_span("back.echo", response["result"]["task"]["id"], "completed")
    )[0]
    assert root.name == "gateway back"


def test_otel_variables_select_grpc_exporter_and_service_name(cluster):
    server, otlp_receiver = grpc.server(ThreadPoolExecutor(1)), OtlpReceiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(otlp_receiver, server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": " GRPC"}
        cluster.run_depute("call", "back.echo", "text=hi", OTEL_SERVICE_NAME="till", **env)
        assert otlp_receiver.wait_for_span("invoke_agent back").service == "till"
    finally:
        server.stop(0)


@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_TRACES_EXPORTER"])
def test_invalid_otel_variable_is_named_in_error(cluster, variable):
    process = cluster.run_depute("cards", **{variable: "pigeon"})
    assert process.returncode and variable in process.stderr and "Traceback" not in process.stderr


SINGLE_PROCESS_SCRIPT = """
import asyncio, sys
from depute import Network
from depute.server.serving import Listener, serve_app
from shop import back

async def main():
    async with serve_app(back.app(), Listener("127.0.0.1", 0)), Network() as network:
        await network.call("back.echo", {"text": "hi"})
"""


@pytest.mark.parametrize("disabling_variables", [None, {"OTEL_SDK_DISABLED": "True"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_otel_sdk_is_not_imported_when_tracing_is_disabled(tmp_path, receiver, disabling_variables):
    (tmp_path / "shop.py").write_text(AGENT_SOURCE)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, **disabling_variables} if disabling_variables else {}
    process = run_python("-c", f"{SINGLE_PROCESS_SCRIPT}asyncio.run(main()); print(*sys.modules)", cwd=tmp_path, **env)
    assert "depute.engine.execution.task_execution" in process.stdout, process.stderr
    assert not re.findall(r"opentelemetry\.(?:sdk|exporter)|prometheus_client", process.stdout)


def test_application_tracer_provider_receives_spans(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT_SOURCE)
    script = f"""{SINGLE_PROCESS_SCRIPT}
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.test import TestModel
from depute.planning.model import LanguageModel

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(kept := InMemorySpanExporter()))
with trace.get_tracer("mine").start_as_current_span("checkout") as mine:
    asyncio.run(main())
    asyncio.run(LanguageModel(TestModel()).send_request([ModelRequest.user_text_prompt("hi")], []))
spans = [span for span in kept.get_finished_spans() if span.context.trace_id == mine.context.trace_id]
assert spans[-2].attributes["gen_ai.usage.input_tokens"] > 0
print(*sorted(span.name for span in spans), sep=",")
"""
    process = run_python("-c", script, cwd=tmp_path)
    assert process.stdout == "chat test,checkout,execute_tool back.echo,invoke_agent back,invoke_agent back\n", (
        process.stderr
    )


# Metrics

desk, till = Agent("desk", "Takes orders."), Agent("till", "Pays.")


@desk.skill(effect="pure")
def halve(number: int) -> int:
    """Use to halve a number."""
    if number % 2:
        raise SkillError("It is odd.")
    return number // 2


@desk.skill(effect="pure")
async def greet(runtime: Runtime) -> str:
    """Use to greet."""
    return await runtime.ask_caller("Who is there?")


@desk.skill(effect="idempotent", approval=False)
async def buy(runtime: Runtime) -> str:
    """Use to buy."""
    return await runtime.delegate("till.pay")


@till.skill
def pay() -> str:
    """Use to pay."""
    return "paid"


@till.skill(approval=False, timeout=0.02)
async def hang() -> str:
    """Use to run out of time."""
    return await asyncio.Future()


def scrape_metrics(url, token=None):
    response = HTTP.get(f"{url}/metrics", headers={"authorization": f"Bearer {token}"} if token else {})
    samples = [
        sample
        for family in text_string_to_metric_families(response.raise_for_status().text)
        for sample in family.samples
    ]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_broker_metrics_include_hosted_agents(tmp_path):
    with serve_network([desk, till], tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as network:
        token = server.issue_token("prometheus", scopes=["metrics"])
        assert scrape_metrics(server.url, token)["depute_tasks_total desk halve completed"] == 0
        for key in "aab":  # a retry with the same idempotency key creates no task
            network.call("desk.halve", {"number": 2}, key=key)
        for skill, arguments in {
            "desk.halve": {"number": 1},
            "desk.greet": {},
            "desk.buy": {},
            "till.hang": {},
        }.items():
            with pytest.raises(DeputeError) as raised:
                network.call(skill, arguments, key=skill)
        assert server.post({}, path="/agents/desk", token="nonsense").status_code == 401
        expected = {
            "depute_tasks_total desk halve completed": 2,
            "depute_tasks_total desk halve failed": 1,
            "depute_task_duration_seconds_count desk halve": 3,
            "depute_task_duration_seconds_bucket till 0.005 hang": 0,
            "depute_task_duration_seconds_bucket till +Inf hang": 1,
            "depute_open_tasks desk buy auth_required": 1,
            "depute_open_tasks till pay auth_required": 1,
            "depute_waits desk approval": 0,
            "depute_waits desk question": 1,
            "depute_waits till approval": 1,
            "depute_unknown_outcomes till": 1,
            "depute_refusals_total broker unauthenticated": 1,
            "depute_agent_up desk": 1,
        }
        metrics = scrape_metrics(server.url, token)
        assert {name: metrics.get(name) for name in expected} == expected
        assert "python_info" in " ".join(metrics)

        network.clear(raised.value.task.id)
        network.start("desk.buy", key="desk.buy").approve()
        wait_until(lambda: scrape_metrics(server.url, token)["depute_tasks_total desk buy completed"])
        agent_metrics = scrape_metrics(f"{server.url}/agents/till", token)
        assert (agent_metrics["depute_waits till approval"], agent_metrics["depute_unknown_outcomes till"]) == (0, 0)
        assert "depute_waits desk question" not in agent_metrics


def test_evicted_tasks_are_counted_as_waiting(tmp_path, monkeypatch):
    with serve_agent(till, tmp_path) as server:
        for _ in range(6):
            server.call_rpc("SendMessage", build_send_params("pay", {}))
        metrics = scrape_metrics(server.url, server.local_token)
    assert metrics["depute_waits till approval"] == metrics["depute_open_tasks till pay auth_required"] == 6
    assert metrics["depute_task_duration_seconds_count till pay"] == 0


def test_caller_input_does_not_increase_metric_cardinality(tmp_path):
    with serve_agent(desk, tmp_path) as server:

        def call_and_scrape(caller_text):
            token = server.issue_token(caller_text)
            server.call_rpc("SendMessage", build_send_params(caller_text, {}), token=token)
            server.call_rpc(caller_text, {}, token=token)
            server.call_rpc(
                "SendMessage", build_send_params("halve", {"number": 2}, contextId=caller_text), token=token
            )
            server.post({}, path=f"/{caller_text}/tasks/{caller_text}:cancel", token=token)
            return {
                name: value
                for name, value in scrape_metrics(server.url, server.local_token).items()
                if "depute" in name
            }

        first, second = call_and_scrape("ada"), call_and_scrape("bob")
    assert first.keys() == second.keys()
    reasons = ("invalid_params", "method_not_found", "task_not_found")
    assert [second[f"depute_refusals_total desk {reason}"] for reason in reasons] == [2, 2, 2]


def test_metrics_require_scope_except_on_metrics_port(tmp_path):
    port = reserve_port()
    with serve_network([desk], tmp_path / "a", anonymous=True, metrics_port=port) as server:
        for url in (server.url, f"{server.url}/agents/desk"):
            for headers in ({}, {"authorization": f"Bearer {server.issue_token('ada')}"}):
                response = HTTP.get(f"{url}/metrics", headers=headers)
                assert response.status_code == 403 and "--scope metrics" in response.text
        assert scrape_metrics(f"http://127.0.0.1:{port}")["depute_refusals_total desk permission_denied"] == 2
        with pytest.raises(SetupError, match="--metrics-port"), serve_agent(till, tmp_path / "b", metrics_port=port):
            pass


# Logs


def capture_log(directory, *options):
    """Call a sync and an async skill that log their input. Return the server's log and both task ids."""
    (directory / "shop.py").write_text(AGENT_SOURCE)
    server = Server(f"http://127.0.0.1:{(port := reserve_port())}", directory / ".depute", "back")
    with (
        (directory / "log").open("w") as log,
        run_server_process("serve", "shop.py:back", *options, port=port, cwd=directory, stderr=log),
    ):
        responses = [
            server.call_rpc("SendMessage", build_send_params(skill, {"text": LOG_INJECTION_TEXT}))
            for skill in ("echo", "fail")
        ]
    return (directory / "log").read_bytes().decode(), *(response["result"]["task"]["id"] for response in responses)


def test_json_log_lines_are_records_with_task_id(tmp_path):
    log, echo_task_id, fail_task_id = capture_log(tmp_path, "--log-format", "JSON ", "--log-level", "info")
    ready, *records = map(json.loads, log.splitlines())
    assert "is ready" in ready["message"] and ready["task_id"] is None and ready["time"]
    assert [(record["level"], record["logger"], record["task_id"], record["skill"]) for record in records] == [
        ("INFO", "shop", echo_task_id, "back.echo"),
        ("INFO", "shop", fail_task_id, "back.fail"),
        ("INFO", "shop", fail_task_id, "back.fail"),
        ("ERROR", "depute.tasks", fail_task_id, "back.fail"),
    ]
    assert records[0]["message"] == f"sync {LOG_INJECTION_TEXT}" and records[1]["order"] == 7
    assert f"ValueError: {LOG_INJECTION_TEXT}" in records[3]["exception"]


def test_caller_text_cannot_inject_log_lines(tmp_path):
    log, echo_task_id, fail_task_id = capture_log(tmp_path, "--log-level", "INFO")
    assert re.findall(r"^\d\S+ \S+ (\w+ \S+ \S+)", log, re.M) == [
        f"INFO shop [{echo_task_id}]:",
        *[f"INFO shop [{fail_task_id}]:"] * 2,
        f"ERROR depute.tasks [{fail_task_id}]:",
    ]
    assert "  | 2031-01-01" in log and all(line.isprintable() for line in log.split("\n"))


def test_invalid_log_level_is_named_in_error(tmp_path):
    process = run_cli("broker", "--log-level", "loud", cwd=tmp_path, status=None, in_process=False)
    assert process.returncode and "log_level" in process.stderr and "'warning'" in process.stderr
