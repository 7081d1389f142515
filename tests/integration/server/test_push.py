"""Push notifications and files by URL. Every request goes to a loopback server that the test starts."""

import json
import queue
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from depute import Agent, File, Runtime
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import run_http_server, serve_agent
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

agent = Agent("lab", "Does small things.")
DNS_RECORDS = {"hook.test": ["127.0.0.1"], "inner.test": ["127.0.0.1"], "mapped.test": ["::ffff:127.0.0.1"]}


@agent.skill(effect="pure")
async def order(runtime: Runtime) -> str:
    """Asks."""
    return await runtime.ask_caller("Which size?")


@agent.skill(effect="pure")
async def read(file: File, runtime: Runtime) -> str:
    """Reads."""
    return (await runtime.read(file)).decode()


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status = self.server.status
        (self.server.accepted if status == 200 else self.server.rejected).put((self.headers, body))
        self.send_response(status)
        self.end_headers()

    def do_GET(self):
        self.server.accepted.put((self.headers, self.path))
        self.send_response(302 if self.path == "/away" else 200)
        self.send_header("location", f"http://inner.test:{self.server.server_port}/secret")
        self.end_headers()
        self.wfile.write(b"x" * (20_000 if self.path == "/big" else 2))

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook_server(monkeypatch):
    """A webhook server, with a fake DNS resolver that maps the test host names to loopback."""
    real_getaddrinfo = socket.getaddrinfo

    def resolve_host(host, port, *arguments, **options):
        name = host.decode() if isinstance(host, bytes) else host
        addresses = DNS_RECORDS.get(name, [name])
        return [
            address_info
            for address in addresses
            for address_info in real_getaddrinfo(address, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    with run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler)) as webhook_server:
        webhook_server.status, webhook_server.accepted, webhook_server.rejected = 200, queue.Queue(), queue.Queue()
        webhook_server.url = f"http://hook.test:{webhook_server.server_port}"
        yield webhook_server


server = create_agent_fixture(agent, allow_hosts="hook.test", max_request_bytes=10_000)


def start_task(server, config=None):
    params = build_send_params("order", {}, configuration={"taskPushNotificationConfig": config})
    return server.call_rpc("SendMessage", params)["result"]["task"]["id"]


def send_answer(server, task_id):
    server.call_rpc("SendMessage", build_send_params("", "large", taskId=task_id))


def collect_events_until_completed(webhook_server):
    """Return the state or kind of each event that the webhook accepts, until the task completes."""
    event_names = []
    while "TASK_STATE_COMPLETED" not in event_names:
        [(kind, event)] = webhook_server.accepted.get(timeout=20)[1].items()
        event_names.append(event["status"]["state"] if "status" in event else kind)
    return [event_name.removeprefix("TASK_STATE_") for event_name in event_names]


def test_each_event_is_posted_with_webhook_credentials(server, webhook_server):
    config = {"url": webhook_server.url, "token": "t0", "authentication": {"scheme": "Bearer", "credentials": "plum"}}
    task_id = start_task(server, config)
    headers, event = webhook_server.accepted.get(timeout=20)
    assert (headers["authorization"], headers["x-a2a-notification-token"]) == ("Bearer plum", "t0")
    assert (headers["content-type"], headers["host"]) == (
        "application/a2a+json",
        f"hook.test:{webhook_server.server_port}",
    )
    assert event["statusUpdate"]["taskId"] == task_id
    send_answer(server, task_id)
    assert collect_events_until_completed(webhook_server) == ["WORKING", "artifactUpdate", "COMPLETED"]
    assert "plum" not in json.dumps(
        [
            server.call_rpc("ListTaskPushNotificationConfigs", {"taskId": task_id}),
            server.call_rpc("GetTask", {"id": task_id}),
        ]
    )


def test_failed_delivery_is_retried_across_restart(tmp_path, webhook_server):
    webhook_server.status = 500
    with serve_agent(agent, tmp_path, allow_hosts="127.0.0.0/8") as server:
        send_answer(server, start_task(server, {"url": webhook_server.url}))
        assert webhook_server.rejected.get(timeout=20)[1] == webhook_server.rejected.get(timeout=20)[1]
    webhook_server.status = 200
    with serve_agent(agent, tmp_path, allow_hosts="127.0.0.0/8"):
        assert collect_events_until_completed(webhook_server) == [
            "INPUT_REQUIRED",
            "WORKING",
            "artifactUpdate",
            "COMPLETED",
        ]


def test_only_task_owner_can_create_read_and_delete_configs(server, webhook_server):
    task, url = {"taskId": start_task(server)}, webhook_server.url.replace("//", "//ada:plum@")
    created_configs = [
        server.call_rpc("CreateTaskPushNotificationConfig", task | {"url": f"{url}/{n}"})["result"] for n in "ab"
    ]
    assert created_configs[0]["url"] == f"{webhook_server.url}/a"
    first_config = task | {"id": created_configs[0]["id"]}
    assert server.call_rpc("GetTaskPushNotificationConfig", first_config)["result"] == created_configs[0]
    for method in (
        "CreateTaskPushNotificationConfig",
        "GetTaskPushNotificationConfig",
        "ListTaskPushNotificationConfigs",
        "DeleteTaskPushNotificationConfig",
    ):
        assert (
            server.call_rpc(method, first_config | {"url": webhook_server.url}, token=server.issue_token("bob"))[
                "error"
            ]["code"]
            == -32001
        )
    for _ in range(2):
        assert "error" not in server.call_rpc("DeleteTaskPushNotificationConfig", first_config)
    assert server.call_rpc("GetTaskPushNotificationConfig", first_config)["error"]["code"] == -32001
    assert server.call_rpc("ListTaskPushNotificationConfigs", task)["result"]["configs"] == created_configs[1:]
    send_answer(server, task["taskId"])
    assert collect_events_until_completed(webhook_server) == ["WORKING", "artifactUpdate", "COMPLETED"]


def test_config_created_after_completion_receives_terminal_event(server, webhook_server):
    send_answer(server, task_id := start_task(server))
    server.call_rpc("CreateTaskPushNotificationConfig", {"taskId": task_id, "url": webhook_server.url})
    assert collect_events_until_completed(webhook_server) == ["COMPLETED"]


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "2130706433", "inner.test", "mapped.test"])
def test_private_address_is_rejected_by_default(server, webhook_server, host):
    url = f"http://{host}:{webhook_server.server_port}/"
    webhook_params = build_send_params("order", {}, configuration={"taskPushNotificationConfig": {"url": url}})
    for params in (
        webhook_params,
        build_send_params("read", {"file": {"url": url}}),
        build_send_params("read", None, parts=[{"url": url}]),
    ):
        assert "private" in server.call_rpc("SendMessage", params)["error"]["message"]
    assert webhook_server.accepted.empty()


def test_dns_rebinding_to_private_address_is_blocked_at_delivery(server, webhook_server, monkeypatch, caplog):
    caplog.set_level("INFO", "depute.push")
    task_id = start_task(server)
    config = {"taskId": task_id, "id": "late", "url": f"http://late.test:{webhook_server.server_port}"}
    assert "result" in server.call_rpc("CreateTaskPushNotificationConfig", config)
    monkeypatch.setitem(DNS_RECORDS, "late.test", ["127.0.0.1"])
    send_answer(server, task_id)
    wait_until(lambda: "late.test is a private" in caplog.text)
    server.call_rpc("DeleteTaskPushNotificationConfig", config)
    assert webhook_server.accepted.empty()


def test_file_download_enforces_size_redirect_and_scheme_limits(server, webhook_server):
    def call_read_skill(url):
        response = server.call_rpc("SendMessage", build_send_params("read", {"file": {"url": url}}))
        return json.dumps(response.get("error") or response["result"]["task"].get("artifacts") or response["result"])

    assert '"text": "xx"' in call_read_skill(f"{webhook_server.url}/a")
    assert "over the limit" in call_read_skill(f"{webhook_server.url}/big")
    assert "inner.test is a private" in call_read_skill(f"{webhook_server.url}/away")
    assert "http or https" in call_read_skill("ftp://hook.test/a")
    assert [webhook_server.accepted.get()[1] for _ in range(webhook_server.accepted.qsize())] == ["/a", "/big", "/away"]
