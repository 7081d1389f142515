"""compose.yaml, run service by service. The tests share one network, in which one claim has been paid."""

import json
import re
import shlex

import pytest

from support.claims import AGENTS, CLAIM, get_paid_total, get_stdout, read_mails, run_on_broker, submit_claim
from support.compose import HOST, load_compose_config, run_compose_project
from support.paths import ROOT
from support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

SERVERS = {"broker", *AGENTS}
COMPOSE_GUIDE = (ROOT / "docs/guides/compose.md").read_text()


@pytest.fixture(scope="module")
def config():
    return load_compose_config("compose.yaml")


@pytest.fixture(scope="module")
def environment(config, tmp_path_factory):
    with run_compose_project(config, tmp_path_factory.mktemp("compose")) as environment:
        yield environment


@pytest.fixture(scope="module")
def paid_total(environment):
    """The amount paid after the guide's commands have submitted and approved the claim."""
    commands = re.findall(r"^docker compose exec broker depute (.*)", COMPOSE_GUIDE, re.MULTILINE)
    cards, call, approve, trace = commands
    assert "reimburse" in run_on_broker(environment, *shlex.split(cards))

    pending_task = json.loads(get_stdout(environment.exec("broker", "depute", *shlex.split(call), "--json"), status=3))
    assert pending_task["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"
    assert (get_paid_total(environment), read_mails(environment)) == (0, [])

    run_on_broker(environment, *shlex.split(approve.replace("TASK", pending_task["id"])))
    tree = run_on_broker(environment, *shlex.split(trace.replace("TASK", pending_task["id"])))
    assert {agent for agent in AGENTS if f"{agent}." in tree} == AGENTS - {"assistant"}
    return get_paid_total(environment)


def test_every_agent_service_uses_the_same_image(config):
    services = config["services"]
    assert {name for name, service in services.items() if service.get("restart") == "unless-stopped"} == SERVERS
    (builder,) = [service for service in services.values() if "build" in service]
    assert {service["image"] for service in services.values()} == {builder["image"]}
    assert (ROOT / builder["build"]["context"] / builder["build"]["dockerfile"]).is_file()


def test_only_broker_port_is_published_on_loopback(config):
    ports = [
        (name, port["host_ip"]) for name, service in config["services"].items() for port in service.get("ports", [])
    ]
    assert ports == [("broker", "127.0.0.1")]


def test_smtp_password_is_passed_only_to_mailer():
    services = load_compose_config("compose.yaml", env={"MAILER_SMTP_PASSWORD": "sesame"})["services"]
    assert [name for name, service in services.items() if "sesame" in json.dumps(service)] == ["mailer"]


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.postgres.yaml"]])
def test_operator_variables_are_passed_to_every_server(files):
    env = {"DEPUTE_LOG_FORMAT": "json", "DEPUTE_METRICS_PORT": "9464", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://otel"}
    services = load_compose_config(*files, env=env)["services"]
    assert {
        name for name, service in services.items() if env.items() <= service.get("environment", {}).items()
    } == SERVERS


@pytest.mark.parametrize("name", sorted(SERVERS))
def test_server_runs_as_non_root_with_only_its_own_volume(environment, name):
    assert get_stdout(environment.exec(name, "sh", "-c", "id -u; ls /data")).split() == ["10001", name]


def test_resubmitted_claim_is_paid_and_mailed_once(environment, paid_total):
    run_on_broker(environment, "approve", submit_claim(environment)["id"])

    (mail,) = read_mails(environment)
    assert mail["To"] == CLAIM["email"]
    assert f"paid {paid_total} EUR" in mail.get_content()
    assert get_paid_total(environment) == paid_total > 0


def test_call_from_host_requires_token(environment, paid_total):
    (script,) = re.findall(r"```sh\n(export DEPUTE_URL.*?)```", COMPOSE_GUIDE, re.DOTALL)
    token = re.search(r"\$\(docker compose exec -T broker depute (.*)\)", script)

    assert str(paid_total) in get_stdout(
        environment.exec(
            HOST, "sh", "-ec", script.replace(token[0], run_on_broker(environment, *token[1].split()).strip())
        )
    )
    rejected_process = environment.exec(HOST, "sh", "-ec", script.replace(token[0], ""))
    assert rejected_process.returncode == 1
    assert "token" in rejected_process.stderr


def test_restart_keeps_keys_and_data_and_agent_is_unhealthy_until_registered(environment, paid_total):
    token = run_on_broker(environment, "token", "ada").strip()
    assert [environment.stop(name) for name in ("ledger", "broker")] == [0, 0]

    environment.start("ledger")
    wait_until(lambda: environment.exec("clock", "socat", "-u", "/dev/null", "TCP:ledger:8000").returncode == 0)
    assert not environment.is_healthy("ledger")
    environment.start_services()

    assert str(paid_total) in run_on_broker(
        environment, "call", "ledger.paid_to", f"payee={CLAIM['claimant']}", "--token", token
    )
