"""The tutorial, from an empty directory up to `docker compose`. The system tests run the rest."""

import os
import subprocess
import sys
from pathlib import Path

from support.manual import TUTORIAL, read_shell_commands, save_titled_blocks
from support.ports import reserve_port
from support.processes import build_environment, run_server_process
from support.waiting import wait_until


def test_the_tutorial_commands_succeed_and_print_the_documented_output(tmp_path):
    environment = build_environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def run_shell(command):
        process = subprocess.run(
            ["sh", "-c", command], cwd=tmp_path, env=environment, input="", capture_output=True, text=True
        )
        assert process.returncode == 0, f"{command}\n{process.stdout}{process.stderr}"
        return process.stdout

    (init, _), (remove_samples, _), *commands = read_shell_commands(TUTORIAL)
    run_shell(f"{init} && {remove_samples}")
    save_titled_blocks(TUTORIAL, tmp_path)

    with run_server_process("up", port=reserve_port(), cwd=tmp_path):
        for command, expected_output in commands:
            if "docker compose" in command:
                continue
            if command.startswith("task="):
                environment["task"] = run_shell(f'{command} && printf %s "$task"')
                wait_until(lambda: environment["task"] in run_shell("depute tasks --state waiting --json"))
            else:
                output = run_shell(command)
                assert output == expected_output or not expected_output

    assert (tmp_path / ".depute/payments/refunds.csv").read_text() == "A-100,59.97\n"
    assert "agents/support.py" in (tmp_path / "compose.yaml").read_text()
