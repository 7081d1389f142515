"""A project from `depute init`, with custom agents, under the compose.yaml that `depute compose` generates."""

import pytest

from support.claims import get_stdout, run_on_broker
from support.cli import run_cli
from support.compose import load_compose_config, run_compose_project

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

# The agent's name is a YAML keyword, and differs from its file name.
FRONT_AGENT_SOURCE = '''
from depute import Agent, Runtime
from wording import PREFIX

agent = Agent("null", "Takes orders.")

@agent.skill(effect="idempotent", approval=False)
async def order(loaf: str, runtime: Runtime) -> str:
    """Use to order bread."""
    return await runtime.delegate("notes.keep", {"text": PREFIX + loaf})
'''
POSTGRES_COMPOSE_YAML = """
services:
  postgres:
    image: postgres:17
    user: postgres
    command: postgres
    environment: {POSTGRES_PASSWORD_FILE: /password}
    volumes: [postgres:/var/lib/postgresql/data, "./password:/password:ro"]
    tmpfs: [/tmp, /run/postgresql]
    healthcheck: {test: [CMD, pg_isready, --host, 127.0.0.1]}
volumes:
  postgres:
"""
SERVERS = ("null", "notes", "broker")


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "bakery").joinpath("agents").mkdir(parents=True)
    (project / "agents" / "front desk.py").write_text(FRONT_AGENT_SOURCE)
    (project / "agents" / "wording.py").write_text("PREFIX = 'Bake '")
    for command in ("init", "compose"):
        run_cli(command, cwd=project, in_process=False)
    (project / "password").write_text("secret")
    (project / "postgres.yaml").write_text(POSTGRES_COMPOSE_YAML)
    return project


def test_pending_task_survives_crash_and_migration_to_postgresql(project, tmp_path):
    def load_config(**env):
        files = project / "compose.yaml", project / "postgres.yaml"
        return load_compose_config(*files, env={"COMPOSE_PROFILES": "by-hand", **env})

    with run_compose_project(load_config(), tmp_path, project) as environment:
        assert "ready at http://notes:8000" in environment.read_logs("notes")
        task_id = get_stdout(environment.exec("broker", "depute", "call", "null.order", "loaf=rye"), status=3).strip()
        environment.kill("null")
        for name in SERVERS[1:]:
            environment.stop(name)

        sqlite_services = dict(environment.services)
        environment.services |= load_config(DEPUTE_DATABASE="postgresql://postgres:secret@postgres/postgres")[
            "services"
        ]
        assert (
            "Copied null, with 1 task"
            in environment.exec("setup.database", *sqlite_services["setup.database"]["command"]).stderr
        )
        for name in SERVERS:
            sqlite_process = environment.exec(
                name, *sqlite_services[name]["command"], env={"DEPUTE_DATABASE": ""}, timeout=60
            )
            assert sqlite_process.returncode == 1 and "has moved to PostgreSQL" in sqlite_process.stderr

        environment.start_services()
        assert run_on_broker(environment, "approve", task_id) == "Kept.\n"
        assert (environment.get_volume_path("notes") / "notebook.txt").read_text() == "Bake rye\n"
