"""compose.yaml with the compose.postgres.yaml override. The tests share one network."""

import json

import pytest

from support.claims import AGENTS, get_paid_total, get_stdout, read_mails, run_on_broker, submit_claim
from support.compose import load_compose_config, run_compose_project

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def config():
    return load_compose_config("compose.yaml", "compose.postgres.yaml")


@pytest.fixture(scope="module")
def environment(config, tmp_path_factory):
    with run_compose_project(config, tmp_path_factory.mktemp("compose")) as environment:
        yield environment


def run_psql(environment, service, url, statement="SELECT 1"):
    """Run `statement` from `service`, using that service's password file."""
    return environment.exec(service, "psql", "--no-password", "-At", url, "-c", statement)


def test_every_agent_has_two_replicas_and_database_port_is_not_published(config):
    services = config["services"]
    assert {name for name, service in services.items() if service.get("deploy", {}).get("replicas") == 2} == AGENTS
    assert [name for name, service in services.items() if "ports" in service] == ["broker"]


def test_claim_is_paid_once_after_owning_ledger_replica_crashes(environment):
    assert environment.stop("ledger.2") == 0  # so that the first replica owns the pending payment
    claim = submit_claim(environment)
    environment.start("ledger.2")
    environment.wait_healthy("ledger.2")
    environment.kill("ledger")

    run_on_broker(environment, "approve", claim["id"])

    amount_query = "SELECT amount FROM depute_ledger.payments"
    payments = get_stdout(run_psql(environment, "ledger.2", "postgresql://ledger@postgres/ledger", amount_query))
    (mail,) = read_mails(environment)
    assert payments.split() == [str(get_paid_total(environment))] == ["408.79"]
    assert "paid 408.79 EUR" in mail.get_content()
    assert not list(environment.get_volume_path("ledger").glob("*.db"))


@pytest.mark.parametrize("database", ["ledger", "broker"])
def test_agent_cannot_connect_to_other_database(environment, database):
    assert run_psql(environment, "clock", "postgresql://clock@postgres/clock").returncode == 0
    assert "permission denied" in run_psql(environment, "clock", f"postgresql://clock@postgres/{database}").stderr


def test_passwords_are_unique_stable_and_absent_from_config_and_logs(config, environment):
    def read_passwords():
        volumes = ("postgres-login", "broker", *AGENTS)
        return [
            (environment.get_volume_path(name) / "pgpass").read_text().strip().rpartition(":")[2] for name in volumes
        ]

    initial_passwords = read_passwords()
    for name in ("passwords", "roles"):
        get_stdout(environment.exec(name, *environment.services[name]["command"]))
    assert read_passwords() == initial_passwords
    assert len(set(initial_passwords)) == len(initial_passwords)
    config_and_logs = json.dumps(config) + "".join(map(environment.read_logs, environment.services))
    assert not [password for password in initial_passwords if password in config_and_logs]
