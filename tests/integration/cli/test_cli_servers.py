"""The commands that start servers and create projects."""

import json
import re
import socket
import subprocess
import sys
import zipfile

import httpx
import pytest

from support.cli import run_cli
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import build_environment, run_server_process, start_cli
from support.servers import HTTP
from support.waiting import wait_until

AGENT_TEMPLATE = '''
import calendar, os
from depute import Agent
from helper import WORD

agent = Agent("{name}", "Tells where it lives.")
DATA_DIRECTORY = os.environ["DEPUTE_DATA"]

@agent.skill(effect="pure")
def where() -> list[str]:
    """Use to ask."""
    return [WORD, calendar.month_name[1], DATA_DIRECTORY]
'''


def run_depute(*arguments, cwd, status=0, **env):
    imports_agents = arguments[0] not in ("call", "tasks", "keys", "init") and "--help" not in arguments
    return run_cli(*arguments, cwd=cwd, status=status, env=env, in_process=not imports_agents)


@pytest.fixture
def project(tmp_path):
    (agents := tmp_path / "agents").mkdir()
    (agents / "calendar.py").write_text(AGENT_TEMPLATE.format(name="diary"))
    (agents / "helper.py").write_text("WORD = 'hello'")
    (agents / "again.py").write_text("import helper")
    for ignored_name in ("_draft.py", "test_diary.py"):
        (agents / ignored_name).write_text("1 / 0")
    return tmp_path


def get_agent_names(port):
    try:
        return [agent["name"] for agent in HTTP.get(f"http://127.0.0.1:{port}/directory").json()["agents"]]
    except httpx.TransportError:  # the server is restarting
        return None


def test_up_loads_a_directory_and_reloads_on_change(project):
    port = reserve_port()
    with run_server_process("up", "--reload", port=port, cwd=project) as server:
        try:
            result = json.loads(run_depute("call", "diary.where", cwd=project).stdout)
            assert result == ["hello", "January", str(project / ".depute")]
            (project / "agents" / "calendar.py").write_text(AGENT_TEMPLATE.format(name="planner"))
            wait_until(lambda: get_agent_names(port) == ["planner"], 60)
        finally:
            server.terminate()
            server.wait()
    assert get_agent_names(port) is None


def test_serve_registers_with_a_broker_on_a_free_port(project):
    port = reserve_port()
    with run_server_process("broker", port=port, cwd=project):
        env = {"DEPUTE_BROKER": f"http://127.0.0.1:{port}"}
        with start_cli("serve", "--demo", "clock", cwd=project, env=env, stderr=subprocess.PIPE) as agent:
            try:
                assert any("clock is ready" in line for line in agent.stderr)
                assert get_agent_names(port) == ["clock"]
            finally:
                agent.terminate()
        assert agent.returncode == 0


def test_a_port_in_use_is_reported_in_one_line(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        completed = run_depute("up", "--port", listener.getsockname()[1], cwd=project, status=1)
    assert "--port" in completed.stderr and completed.stderr.count("\n") == 1


def test_a_traceback_is_printed_for_a_runtime_error_but_not_a_definition_error(project):
    (project / "agents" / "faulty.py").write_text(AGENT_TEMPLATE.format(name="Bad Name"))
    definition_error, runtime_error = (
        run_depute("cards", f"agents/{name}.py", cwd=project, status=1).stderr for name in ("faulty", "_draft")
    )
    assert definition_error.startswith("The agent name 'Bad Name' is invalid") and "Traceback" not in definition_error
    assert '_draft.py", line 1' in runtime_error and "ZeroDivisionError" in runtime_error


@pytest.mark.parametrize(
    ("line", "expected_hint"),
    [
        ("import pandsa", "install its package"),
        ("from . import helper", "by its own name"),
        ("from agents.helper import WORD", "by its own name"),
        ("import common", "Move common into agents"),
        ("from calendar import agent", "shadows agents/calendar.py"),
        ("def f(:", "SyntaxError"),
        ("import _draft", '_draft.py", line 1'),
    ],
)
def test_an_import_failure_prints_only_project_frames_and_a_hint(project, line, expected_hint):
    (project / "common.py").touch()
    (project / "agents" / "broken.py").write_text(line)
    output = run_depute("up", "--port", 0, cwd=project, status=1).stderr
    assert output.startswith("agents/broken.py cannot be loaded.") and line in output and expected_hint in output
    assert all(file.startswith(str(project)) for file in re.findall(r'File "(.+?)"', output))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_source_file_that_is_not_utf8_is_reported(project, encoding):
    (project / "saved.py").write_text("WORD = 'Zoë'", encoding=encoding)
    assert "Save the file as UTF-8." in run_depute("cards", "saved.py", cwd=project, status=1).stderr


def test_lint_prints_each_fix_once_per_skill(project):
    (project / "agents" / "calendar.py").write_text(
        AGENT_TEMPLATE.format(name="diary").replace("()", "(a: int, b: int)")
    )
    output = run_depute("lint", cwd=project, status=1).stdout
    assert (output.count("undescribed-parameter"), output.count("Fix: Describe it")) == (2, 1)


def test_standalone_serve_prints_a_hint_when_a_broker_data_directory_exists(project):
    (project / ".depute" / "broker").mkdir(parents=True)
    port = reserve_port()
    with start_cli("serve", "agents/calendar.py", "--port", port, cwd=project, stderr=subprocess.PIPE) as agent:
        try:
            assert any(f"depute cards --url http://127.0.0.1:{port}" in line for line in agent.stderr)
            assert "--broker URL" in agent.stderr.readline()
        finally:
            agent.terminate()


@pytest.mark.parametrize(
    ("working_directory", "command", "expected_hint"),
    [
        ("agents", "up", "cd .."),
        ("agents", "lint", "cd .."),
        ("agents", "tasks", "cd .."),
        (".", "up agents/calendar.py", "depute serve agents/calendar.py"),
        (".", "serve agents --port 0", "depute up agents"),
        (".", "serve calender --port 0", "Did you mean agents/calendar.py?"),
    ],
)
def test_a_wrong_path_or_working_directory_prints_a_one_line_hint(project, working_directory, command, expected_hint):
    (project / ".depute").mkdir()
    output = run_depute(*command.split(), cwd=project / working_directory, status=2).stderr
    assert expected_hint in output and output.count("\n") == 1


def test_help_prints_defaults_in_command_line_syntax(tmp_path):
    output = " ".join(run_depute("up", "--help", cwd=tmp_path).stdout.split())
    assert re.search(r"--wait-expiry TIME [^]]+ default: \(7d\)", output) and "()" not in output


def test_init_keeps_an_existing_readme_and_gitignore(tmp_path):
    for name in ("README.md", ".gitignore"):
        (tmp_path / name).write_text("mine")
    output = run_depute("init", cwd=tmp_path).stderr
    assert "Add .depute/" in output and "cd " not in output
    assert (tmp_path / "README.md").read_text() == (tmp_path / ".gitignore").read_text() == "mine"
    assert "no findings" in run_depute("lint", cwd=tmp_path).stderr


def test_compose_serves_each_agent_from_its_defining_file_and_overwrites_only_generated_output(project):
    assert "depute init" in run_depute("compose", cwd=project, status=1).stderr
    run_depute("init", cwd=project)
    (project / "agents" / "both.py").write_text(AGENT_TEMPLATE.format(name="both") + "from notes import agent as notes")
    run_depute("compose", cwd=project)
    serve_targets = re.findall(r"depute serve (\S+)", (path := project / "compose.yaml").read_text())
    assert sorted(serve_targets) == ["agents/both.py:both", "agents/calendar.py:diary", "agents/notes.py:notes"]

    path.write_text("mine")
    assert "is kept" in run_depute("compose", cwd=project, status=1).stderr
    assert path.read_text() == "mine"
    (project / "agents" / "twin.py").write_text(AGENT_TEMPLATE.format(name="diary"))
    assert "Two agents are called diary" in run_depute("compose", cwd=project, status=1).stderr


def test_keys_issue_keeps_existing_keys(tmp_path):
    run_depute("keys", "issue", "a", "b", cwd=tmp_path)
    key = (path := tmp_path / ".depute" / "b" / "membership.json").read_text()
    run_depute("keys", "issue", "b", cwd=tmp_path)
    assert path.read_text() == key
    run_depute("keys", "issue", "../c", cwd=tmp_path, status=2)


def test_the_demo_pays_a_claim_and_ignores_environment_settings(tmp_path):
    invalid_settings = {
        "MAILER_SMTP_HOST": "127.0.0.1",
        "mailer_smtp_port": str(reserve_port()),
        "DEPUTE_TOKEN": "wrong",
    }
    output = run_depute(
        "demo", cwd=tmp_path, TMPDIR=str(tmp_path), DEPUTE_DATA="kept", COLUMNS="200", **invalid_settings
    ).stdout
    assert re.search("describe.*decide.*execute.*as the local user.*observe.*6 agents", output, re.S)
    assert re.search(r"mailer\.send +completed +\d", output)
    assert max(map(len, output.splitlines())) <= 80
    assert not list(tmp_path.iterdir())


def test_the_starter_project_passes_its_tests_with_the_bundled_wheel(tmp_path):
    run_depute("init", "mine", cwd=tmp_path)
    project = tmp_path / "mine"
    requirement = (project / "requirements.txt").read_text().splitlines()[-1]
    assert requirement.endswith(".whl[embeddings,mcp,postgres]")
    assert "ENV HF_HOME=/data/broker/" in (project / "Dockerfile").read_text()  # other paths are read-only
    with zipfile.ZipFile(project / requirement.removesuffix("[embeddings,mcp,postgres]")) as wheel:
        assert "depute_cli/example_agents/claim.json" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=project,
        env=build_environment(PYTHONPATH=str(tmp_path / "site")),
        check=True,
    )

    (project / "README.md").write_text("mine")
    assert "Nothing was written" in run_depute("init", "mine", cwd=tmp_path, status=1).stderr
    assert (project / "README.md").read_text() == "mine"


def test_the_cli_reference_examples_run(tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/reference/cli.md").read_text(), re.S))
    (tmp_path / "agents").symlink_to(ROOT / "agents")
    with run_server_process("up", "--demo", port=reserve_port(), cwd=tmp_path):
        script = f'depute() {{ "$PYTHON" -m depute_cli "$@"; }}\n{script}'
        env = build_environment(PYTHON=sys.executable)
        completed = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert re.search(r"ledger\.pay +completed", completed.stdout)
