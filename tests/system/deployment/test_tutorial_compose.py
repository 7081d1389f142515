"""The tutorial's project, under the compose.yaml that `depute compose` generates for it."""

import re
import shlex

import pytest

from support.claims import run_on_broker
from support.cli import run_cli
from support.compose import load_compose_config, run_compose_project
from support.manual import TUTORIAL, read_shell_commands, save_titled_blocks
from support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]


def parse_depute_arguments(command):
    return shlex.split(re.search(r"broker depute ([^)]+)", command)[1])


def test_tutorial_refund_is_paid_after_approval(tmp_path):
    (project := tmp_path / "project").mkdir()
    run_cli("init", cwd=project)
    (project / "agents/notes.py").unlink()
    save_titled_blocks(TUTORIAL, project)
    run_cli("compose", cwd=project, in_process=False)
    *_, (call, _), (approve, expected_output) = read_shell_commands(TUTORIAL)

    with run_compose_project(load_compose_config(project / "compose.yaml"), tmp_path, project) as environment:
        refunds = environment.get_volume_path("payments") / "refunds.csv"
        task_id = run_on_broker(environment, *parse_depute_arguments(call)).strip()
        wait_until(lambda: task_id in run_on_broker(environment, "tasks", "--state", "waiting", "--json"))
        assert not refunds.exists()

        assert run_on_broker(environment, *parse_depute_arguments(approve.replace("$task", task_id))) == expected_output
        assert refunds.read_text() == "A-101,12.50\n"
