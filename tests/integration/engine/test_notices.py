"""`--notify`: notices to a mail server, a Slack webhook and a signed webhook, all on loopback."""

import base64
import email
import email.policy
import json
import logging
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from apprise.plugins.slack import NotifySlack
from standardwebhooks.webhooks import Webhook

from depute import Agent, NeedsPerson, OutcomeUnknown, Runtime, SkillError
from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.sqlite.jobs import SqliteJobQueue
from depute.transport.notice_targets import load_notice_targets
from support.agents.policy_agents import create_ledger, create_office
from support.cli import run_cli
from support.databases import Databases
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import Server, run_http_server, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

SECRET = "whsec_" + base64.b64encode(b"a signing key of thirty-two byte").decode()
SLACK_TOKEN = "SlackTokenThatMustStayPrivate"
MARKUP = "<!channel> <a href='x'>&\nOpen: elsewhere\u2028"


@pytest.fixture
def receiver():
    """An HTTP server that responds with `status`, and records the requests that it accepted and rejected."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["content-length"])), state.status
            is_slack = self.path.startswith("/slack")
            payload = json.loads(body) if is_slack else Webhook(SECRET).verify(body, dict(self.headers))
            (state.rejected if status != 200 else state.slack if is_slack else state.notices).append(payload)
            self.send_response(status)
            self.send_header("content-length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with run_http_server(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        state = SimpleNamespace(url=url, status=200, notices=[], slack=[], rejected=[])
        state.webhook = f"{url}/hook/private-path#{SECRET}"
        yield state


@pytest.fixture
def mailbox():
    class Handler:
        async def handle_DATA(self, server, session, envelope):
            messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    messages, controller = [], Controller(Handler(), hostname="127.0.0.1", port=reserve_port())
    controller.start()
    url = f"mailto://127.0.0.1:{controller.port}?from=depute@example.com&to=finance@example.com"
    yield SimpleNamespace(url=url, messages=messages)
    controller.stop()


def start_waiting(network, skill, arguments):
    with pytest.raises(NeedsPerson) as raised:
        network.call(skill, arguments)
    return raised.value.waits[0].task_id


def list_events(receiver):
    return sorted((notice["type"], notice["data"]["skill"]) for notice in receiver.notices)


def test_each_target_gets_one_notice_per_event(tmp_path, connect, receiver, mailbox, monkeypatch, caplog):
    monkeypatch.setattr(NotifySlack, "webhook_url", f"{receiver.url}/slack")
    caplog.set_level(logging.DEBUG)
    urls = [mailbox.url, f"slack://T1JJ3T3L2/A1BRTD4JD/{SLACK_TOKEN}", receiver.webhook]
    receiver.status = 500
    with serve_network([create_ledger(), create_office()], tmp_path, notify=urls) as server:
        rita, fay = (connect(server, server.issue_token(name, scopes=["finance"])) for name in ("rita", "fay"))
        task_id = start_waiting(rita, "office.order", {"payee": MARKUP, "amount": 20_000})
        wait_until(lambda: len(receiver.rejected) >= 2)
        receiver.status = 200
        wait_until(lambda: receiver.notices and receiver.slack)
        fay.attach(task_id).approve()  # a partial approval is no new event
        start_waiting(rita, "ledger.pay_salary", {"payee": "Confidential", "amount": 900})
        wait_until(lambda: len(receiver.notices) > 1 and len(receiver.slack) > 1 and len(mailbox.messages) > 1)

    assert list_events(receiver) == [("approval.requested", "ledger.pay"), ("approval.requested", "ledger.pay_salary")]
    subjects = [message["subject"] for message in mailbox.messages]
    assert (subjects, len(receiver.slack)) == (["ledger.pay needs approval", "ledger.pay_salary needs approval"], 2)
    notice, link = receiver.notices[0], f"{server.url}/#/tasks/{task_id}"
    assert notice["id"] in [payload.get("id") for payload in receiver.rejected]
    assert (notice["data"]["url"], notice["data"]["scopes"]) == (link, ["finance"])
    mail, slack = mailbox.messages[0], receiver.slack[0]["attachments"][0]["text"]
    assert mail.get_content_type() == "text/plain" and link in mail.get_content()
    assert "&lt;!channel&gt;" in slack and "<" not in slack
    assert [line for line in slack.splitlines() if line.startswith("Open:")] == [f"Open: {link}"]
    assert "Confidential" not in f"{receiver.notices} {receiver.slack} {mailbox.messages[1].get_body().get_content()}"
    assert "(slack) failed, and will be retried" in caplog.text and "HTTP 500" in caplog.text
    assert [secret for secret in (SLACK_TOKEN, SECRET[6:], "private-path") if secret in caplog.text] == []


def create_shop_agents():
    shop, bank = Agent("shop", "Sells."), Agent("bank", "Pays.")

    @bank.skill(approval=False)
    async def wire() -> None:
        """Send money, and lose the response."""
        raise OutcomeUnknown("The connection was lost")

    def release_stock():
        raise SkillError("The warehouse is closed.")

    @bank.skill(effect="idempotent", approval=False)
    async def reserve(runtime: Runtime) -> None:
        """Fail, and fail to compensate."""
        runtime.add_compensation(release_stock)
        raise SkillError("Out of stock.")

    @shop.skill(effect="idempotent", approval=False)
    async def sell(skill: str, runtime: Runtime) -> None:
        """Delegate to the bank."""
        await runtime.delegate(skill)

    return shop, bank


def test_only_the_task_that_caused_an_unknown_outcome_reports_it(tmp_path, connect, receiver):
    with serve_network([*create_shop_agents(), create_ledger()], tmp_path, notify=receiver.webhook) as server:
        network = connect(server)
        for skill in ("bank.wire", "bank.reserve"):
            with pytest.raises(OutcomeUnknown):
                network.call("shop.sell", {"skill": skill})
        wait_until(lambda: len(receiver.notices) >= 2)
        start_waiting(network, "shop.sell", {"skill": "ledger.close_books"})  # it follows any notice of `shop`
        wait_until(lambda: ("approval.requested", "ledger.close_books") in list_events(receiver))
    assert list_events(receiver)[1:] == [("compensation.failed", "bank.reserve"), ("outcome.unknown", "bank.wire")]


@pytest.mark.sqlite_only
def test_the_proxy_of_a_gated_external_agent_links_to_the_console(tmp_path, connect, receiver):
    with (
        serve_agent(create_shop_agents()[1], tmp_path / "external", anonymous=True) as external,
        serve_network([], tmp_path / "broker", notify=receiver.webhook) as server,
    ):
        (network := connect(server)).register(external.url, gate=True)
        task_id = start_waiting(network, "bank.wire", {})
        [notice] = wait_until(lambda: receiver.notices)
    assert notice["data"]["url"] == f"{server.url}/#/tasks/{task_id}"


@pytest.mark.sqlite_only
def test_a_wait_is_not_committed_without_its_notice(tmp_path, connect, receiver, monkeypatch):
    enqueue, failures = SqliteJobQueue.enqueue, [Unavailable("The disk is full.")]

    async def enqueue_after_failure(queue, job):
        if failures:
            raise failures.pop()
        await enqueue(queue, job)

    monkeypatch.setattr(SqliteJobQueue, "enqueue", enqueue_after_failure)
    with serve_agent(create_ledger(), tmp_path, notify=receiver.webhook) as server:
        task_id = start_waiting(connect(server), "ledger.close_books", {})
        [notice] = wait_until(lambda: receiver.notices)
    assert (failures, notice["data"]["taskId"], "url" in notice["data"]) == ([], task_id, False)


@pytest.mark.sqlite_only  # a takeover on PostgreSQL would add the lease timeout
def test_a_notice_survives_a_kill_and_an_obsolete_one_is_dropped(tmp_path, connect, receiver):
    (source := tmp_path / "ledger.py").write_text(
        "from depute import Agent\nagent = Agent('ledger', 'Pays.')\n"
        "@agent.skill\ndef close_books() -> None:\n    'Close.'\n"
        "@agent.skill\ndef audit() -> None:\n    'Audit.'\n"
    )
    receiver.status, port = 503, reserve_port()
    arguments = "serve", source, "--data", tmp_path, "--notify", receiver.webhook, "--notify", receiver.webhook
    with run_server_process(*arguments, port=port):
        network = connect(Server(f"http://127.0.0.1:{port}", tmp_path, "ledger"))
        network.attach(start_waiting(network, "ledger.close_books", {})).approve()
        audit_id = start_waiting(network, "ledger.audit", {})
        wait_until(lambda: sum(notice["data"]["taskId"] == audit_id for notice in receiver.rejected) >= 2)
        start_waiting(network, "ledger.close_books", {})
    receiver.status = 200
    with serve_agent(create_ledger(), tmp_path, notify=receiver.webhook) as server:  # it lacks the skill `audit`
        connect(server).attach(audit_id)
        expected = {("approval.requested", "ledger.close_books"), ("task.blocked", "ledger.audit")}
        wait_until(lambda: expected <= set(list_events(receiver)))
    assert list_events(receiver).count(("approval.requested", "ledger.close_books")) == 1


def test_each_restore_reports_the_tasks_that_it_holds(tmp_path, connect, receiver):
    data, backup = tmp_path / "data", tmp_path / "backup.zip"
    with serve_agent(create_ledger(), data) as server:
        task_id = start_waiting(connect(server), "ledger.close_books", {})
    for restore_count in (1, 2):  # the second backup knows of the first notice
        if url := Databases.get_url(data):
            run_cli("database", "quarantine", url, data=data)
        else:
            run_cli("backup", backup, data=data)
            run_cli("restore", backup, data=data)
        with serve_agent(create_ledger(), data, notify=receiver.webhook):
            wait_until(lambda count=restore_count: len({notice["id"] for notice in receiver.notices}) == count)
    assert {(notice["type"], notice["data"]["taskId"]) for notice in receiver.notices} == {("task.blocked", task_id)}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://127.0.0.1/hunter2", "for a signed webhook"),
        ("https://127.0.0.1/hook#whsec_hunter2", "at least 24 bytes"),
        ("slack://hunter2", r"URL 1 \(slack\) is not valid"),
        ("hunter2", "no scheme"),
    ],
)
def test_an_invalid_url_is_refused_without_being_quoted(url, message, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(SetupError, match=message) as raised:
        load_notice_targets((settings := load_settings(notify=url)).notify)
    assert "hunter2" not in f"{raised.value} {caplog.text} {settings}"
