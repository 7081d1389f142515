"""The example agents configured by environment variables: SMTP server, library directory and rates file."""

import json
import os
import ssl
import sys
from contextlib import ExitStack, contextmanager

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from depute import NeedsPerson, OutcomeUnknown, SyncNetwork, TaskFailed
from depute.protocol.delegation import get_task_info
from depute_cli.loading import load_agent_from_file, load_directory
from support.paths import ROOT
from support.ports import reserve_port
from support.servers import serve_network

MAIL = {"to": "ada@example.com", "subject": "Hello", "body": "Hello"}
LOGIN = {"MAILER_SMTP_USER": "depute", "MAILER_SMTP_PASSWORD": "hunter2"}


@pytest.fixture
def reload_agent(monkeypatch, tmp_path):
    """A function that re-imports the agent `name` with the environment variables `variables`."""

    def reload_agent(name, **variables):
        for variable, value in (variables | {"DEPUTE_DATA": tmp_path / "data"}).items():
            monkeypatch.setenv(variable, str(value))
        monkeypatch.setitem(sys.modules, f"depute_agent_{name}", None)  # restored at teardown
        del sys.modules[f"depute_agent_{name}"]
        return load_agent_from_file(str(ROOT / "agents" / f"{name}.py"))

    return reload_agent


@pytest.fixture
def start_network(tmp_path):
    with ExitStack() as stack:

        def start_network(*agents):
            server = stack.enter_context(serve_network(agents, tmp_path / "data"))
            return stack.enter_context(SyncNetwork(server.url, token=server.local_token))

        yield start_network


class Inbox:
    def __init__(self):
        self.mails = []
        self.logins = []

    async def handle_DATA(self, server, session, envelope):
        self.mails.append(envelope)
        if b"Subject: drop" in envelope.content:
            server.transport.abort()
        if b"Subject: spam" in envelope.content:
            return "554 Rejected"
        return "250 OK"

    def authenticate(self, server, session, envelope, mechanism, credentials):
        self.logins.append((credentials.login, credentials.password))
        return AuthResult(success=True)


@contextmanager
def run_smtp_server(security, directory, **smtp_options):
    """Run an SMTP server. Yield its inbox and the environment variables for its address and CA certificate."""
    inbox, authority, tls = Inbox(), trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    options = {"starttls": {"tls_context": tls}, "tls": {"ssl_context": tls}, "none": {}}[security]
    server = Controller(
        inbox,
        "127.0.0.1",
        reserve_port(),
        authenticator=inbox.authenticate,
        auth_require_tls=False,
        **options,
        **smtp_options,
    )
    server.start()
    variables = {"MAILER_SMTP_HOST": "127.0.0.1", "MAILER_SMTP_PORT": server.port, "MAILER_SMTP_SECURITY": security}
    try:
        yield inbox, variables | {"SSL_CERT_FILE": directory / "ca.pem"}
    finally:
        server.stop()


@pytest.mark.parametrize(("security", "login"), [("starttls", LOGIN), ("tls", LOGIN), ("none", {})])
def test_mail_is_sent_over_smtp(reload_agent, start_network, tmp_path, security, login):
    with run_smtp_server(security, tmp_path) as (inbox, variables):
        result = start_network(reload_agent("mailer", **variables, **login)).call("mailer.send", MAIL)
    [mail] = inbox.mails
    assert (result["via"], mail.mail_from, mail.rcpt_tos) == ("smtp", "depute@example.com", ["ada@example.com"])
    assert result["message_id"].encode() in mail.content
    assert inbox.logins == ([(b"depute", b"hunter2")] if login else [])


@pytest.mark.parametrize(
    ("security", "message"), [("none", "STARTTLS"), ("starttls", "certificate"), ("tls", "certificate")]
)
def test_the_smtp_password_is_sent_only_over_verified_tls(reload_agent, start_network, tmp_path, security, message):
    with run_smtp_server(security, tmp_path) as (inbox, variables):
        trustme.CA().cert_pem.write_to_path(variables["SSL_CERT_FILE"])
        if security == "none":
            del variables["MAILER_SMTP_SECURITY"]
        with pytest.raises(TaskFailed, match=message):
            start_network(reload_agent("mailer", **variables, **LOGIN)).call("mailer.send", MAIL)
    assert (inbox.logins, inbox.mails) == ([], [])
    assert not (tmp_path / "data" / "mailer" / "Maildir").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (LOGIN, "Set MAILER_SMTP_HOST"),
        (LOGIN | {"MAILER_SMTP_HOST": "127.0.0.1", "MAILER_SMTP_SECURITY": "none"}, "only over TLS"),
        ({"MAILER_SMTP_HOST": "127.0.0.1", "MAILER_SMTP_PASSWORD": "hunter2"}, "Set both"),
    ],
)
def test_insecure_or_incomplete_smtp_settings_fail_at_startup(reload_agent, variables, message):
    with pytest.raises(Exception, match=message) as raised:
        reload_agent("mailer", **variables)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("security", ["none", "tls"])
def test_a_connection_lost_after_data_is_an_unknown_outcome(reload_agent, start_network, tmp_path, security):
    with run_smtp_server(security, tmp_path) as (_, variables):
        network = start_network(reload_agent("mailer", **variables))
        with pytest.raises(TaskFailed, match="554"):
            network.call("mailer.send", MAIL | {"subject": "spam"})
        with pytest.raises(OutcomeUnknown, match="lost after DATA") as error:
            network.call("mailer.send", MAIL | {"subject": "drop"})
    assert [task.id for task in network.unknown_outcomes()[0]] == [error.value.task.id]


def test_a_punycode_domain_needs_no_smtputf8(reload_agent, start_network, tmp_path):
    address = "ada@xn--bcher-kva.example.com"
    with run_smtp_server("none", tmp_path, enable_SMTPUTF8=False) as (inbox, variables):
        network = start_network(reload_agent("mailer", **variables, MAILER_SENDER=address))
        handle = network.start("mailer.send", MAIL | {"to": address})
        handle.approve()
        handle.wait()
    assert [(mail.mail_from, mail.rcpt_tos) for mail in inbox.mails] == [(address, [address])]


def test_the_company_domain_is_configurable(reload_agent, start_network):
    network = start_network(reload_agent("mailer", MAILER_DOMAIN="Example.org"))
    assert network.call("mailer.send", MAIL | {"to": "ada@example.org"})["via"] == "maildir"
    with pytest.raises(NeedsPerson):
        network.call("mailer.send", MAIL)


def test_the_payment_is_reported_when_the_smtp_server_is_down(reload_agent, start_network, tmp_path):
    with run_smtp_server("none", tmp_path) as (_, variables):
        reload_agent("mailer", **variables)
    network = start_network(*load_directory(ROOT / "agents"))
    handle = network.start("expenses.reimburse", json.loads((ROOT / "agents" / "claim.json").read_bytes()))
    handle.approve()
    result = handle.wait(timeout=30)
    assert (result["total"], result["mailed"]) == ("408.79", False)
    assert "The mail server did not confirm" in result["mail_problem"]
    assert [step.attempt for step in get_task_info(handle.refresh()).steps if step.name == "mailer.send"] == [1, 2, 3]
    assert network.call("ledger.paid_to", {"payee": "Ada"}) == "408.79"
    assert not (tmp_path / "data" / "mailer" / "Maildir").exists()


def test_the_library_decodes_files_and_reloads_modified_ones(reload_agent, start_network, tmp_path):
    directory = tmp_path / "documents"
    directory.mkdir()
    agent = reload_agent("library", LIBRARY_FOLDER=directory)
    assert "untrusted" in agent.skills["search"].taint_labels
    network = start_network(agent)
    with pytest.raises(TaskFailed, match="LIBRARY_FOLDER"):
        network.call("library.search", {"query": "bicycles"})
    for revision, encoding in enumerate(["utf-8", "utf-8-sig", "utf-16"]):
        (directory / "Rules.TXT").write_bytes(
            f"# Bicycles\r\nA café stop\r\nis rule {revision}.\r\n\r\n".encode(encoding)
        )
        os.utime(directory / "Rules.TXT", (revision, revision))
        assert network.call("library.search", {"query": "bicycle"}) == [
            {"document": "Rules.TXT", "heading": "Bicycles", "text": f"A café stop is rule {revision}."}
        ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_library_decodes_short_documents(reload_agent, start_network, tmp_path, encoding):
    texts = ["hotel £150", "hotel | £1 | €2 |", "hotel ÉTÉ À PARIS", "hotel não é", "hotel charset=cp1252 für 25 €"]
    (directory := tmp_path / "documents").mkdir()
    (directory / "empty.txt").touch()
    for index, text in enumerate(texts):
        (directory / f"{index}.txt").write_text(text, encoding)
    network = start_network(reload_agent("library", LIBRARY_FOLDER=directory))
    passages = network.call("library.search", {"query": "hotel", "limit": 20})
    assert sorted(passage["text"] for passage in passages) == sorted(texts)


@pytest.mark.parametrize("content", [bytes(range(256)), "hotel".encode("utf-16-le"), "hotel".encode("utf-16")[:-1]])
def test_the_library_reports_an_undecodable_file_and_searches_the_others(
    reload_agent, start_network, tmp_path, content
):
    (directory := tmp_path / "documents").mkdir()
    (directory / "binary.txt").write_bytes(content)
    network = start_network(reload_agent("library", LIBRARY_FOLDER=directory))
    with pytest.raises(TaskFailed, match=r"Skipped binary\.txt"):
        network.call("library.search", {"query": "hotel"})
    (directory / "rules.md").write_text("Any hotel.")
    handle = network.start("library.search", {"query": "hotel"})
    assert any("Skipped binary.txt" in (update.text or "") for update in handle.stream())
    assert [passage["document"] for passage in handle.wait()] == ["rules.md"]


def test_a_custom_rates_file_is_used_and_covers_the_following_weekend(reload_agent, start_network, tmp_path):
    (tmp_path / "rates.csv").write_text("Date,USD,\n2099-01-02,1.25,\n")  # a Friday
    network = start_network(reload_agent("currency", CURRENCY_RATES=tmp_path / "rates.csv"))
    money = network.call("currency.convert", {"amount": 10, "source": "USD", "target": "EUR", "on": "2099-01-04"})
    assert money == {"amount": "8.00", "currency": "EUR", "rate": "0.8", "rate_date": "2099-01-02"}


def test_a_conversion_without_a_date_completes_after_a_failed_download(reload_agent, start_network, tmp_path):
    (tmp_path / "rates.csv").write_text("Date,USD,\n2024-01-02,1.25,\n")
    variables = {"CURRENCY_RATES_URL": f"http://127.0.0.1:{reserve_port()}/rates.zip", "no_proxy": "*"}
    network = start_network(reload_agent("currency", CURRENCY_RATES=tmp_path / "rates.csv", **variables))
    money = network.call("currency.convert", {"amount": 10, "source": "USD", "target": "EUR"})
    assert (money["amount"], money["rate_date"]) == ("8.00", "2024-01-02")


def test_the_ledger_raises_when_the_sqlite_database_path_is_inaccessible(reload_agent, tmp_path):
    ledger = reload_agent("ledger", DEPUTE_DATABASE=f"postgresql://nobody@127.0.0.1:{reserve_port()}/none")
    (tmp_path / "data").symlink_to(tmp_path / "data")  # unlike file permissions, a symlink loop fails for root too
    with pytest.raises(OSError, match=r"payments\.db"):
        ledger.skills["paid_to"].function(payee="Ada")
