"""CLI output for a task that is blocked because its replay diverges after a deploy."""

import json
import re
import subprocess
from contextlib import ExitStack
from functools import partial

from depute import Agent, Runtime
from support.cli import run_cli
from support.ports import reserve_port
from support.processes import build_cli_command, build_environment
from support.servers import serve_network
from support.waiting import wait_until

ENTRY = "step `reserve`"
REASON = f"did not repeat the {ENTRY}"


def reserve():
    return "reserved"


def allocate():
    return "allocated"


def create_agents(step):
    stock, shop = Agent("stock", "Holds stock."), Agent("shop", "Sells stock.")

    @stock.skill(effect="pure")
    async def hold(runtime: Runtime) -> str:
        """Use to hold stock."""
        return f"{await runtime.step(step)} {await runtime.ask_caller('How many?', int)}"

    @shop.skill(effect="idempotent", approval=False)
    async def order(runtime: Runtime) -> str:
        """Use to order."""
        return await runtime.delegate("stock.hold", {})

    @shop.skill(effect="pure")
    async def survey(runtime: Runtime) -> int:
        """Use to ask for a rating."""
        return await runtime.ask_caller("Which rating?", int)

    return [stock, shop]


def test_a_blocked_task_shows_its_entry_and_reason_until_the_rollback(tmp_path):
    run = partial(run_cli, data=tmp_path)

    def list_blocked_ids(*arguments):
        return {task["id"] for task in json.loads(run("tasks", "--state", "blocked", "--json", *arguments).stdout)}

    with serve_network(create_agents(reserve), tmp_path):
        parent_id = run("call", "shop.order", "--key", "k", status=3).stdout.strip()

    with serve_network(create_agents(allocate), tmp_path):
        wait_until(lambda: parent_id in list_blocked_ids())
        run("call", "shop.survey", status=3)
        (child_id,) = list_blocked_ids() - {parent_id}
        assert list_blocked_ids("--limit", "1") in ({parent_id}, {child_id})  # although a newer task is not blocked
        table = run("tasks").stdout
        assert re.search(rf"^{child_id} +hold +blocked .* {ENTRY} *$", table, re.M)
        assert re.search(rf"^{parent_id} +order +blocked .* {ENTRY} \(in {child_id}\)", table, re.M)
        assert re.search(r"survey +input-required", table)
        trace = run("trace", parent_id, env={"COLUMNS": "1000"}, in_process=False).stdout
        assert re.search(rf"shop\.order +blocked.*descendant {child_id}.*stock\.hold +blocked.*{REASON}", trace, re.S)
        assert REASON in run("answer", parent_id, "2", status=1).stderr
        assert REASON in run("call", "shop.order", "--key", "k", "--no-wait").stderr
        command = build_cli_command("result", child_id, "--data", tmp_path)
        with subprocess.Popen(command, env=build_environment(), stderr=subprocess.PIPE, text=True) as process:
            try:
                assert re.match(rf"Task {child_id} is blocked\. .*{REASON}", process.stderr.readline())
            finally:
                process.terminate()

    with serve_network(create_agents(reserve), tmp_path):
        wait_until(lambda: not list_blocked_ids())
        assert run("answer", parent_id, "2").stdout == "reserved 2\n"


def test_ask_prints_the_reason_when_its_task_becomes_blocked(tmp_path):
    port = reserve_port()
    command = build_cli_command("ask", "hold stock", "--wait", "--data", tmp_path)
    with ExitStack() as stack:
        with serve_network(create_agents(reserve), tmp_path, port):
            options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, env=build_environment(), **options))
            stack.callback(process.terminate)
            assert any("To answer:" in line for line in process.stderr)
        with serve_network(create_agents(allocate), tmp_path, port):
            assert any("is blocked" in line and REASON in line for line in process.stderr)
