"""The client commands, against one real network. Tests of terminals and imports run them in subprocesses."""

import asyncio
import json
import os
import pty
import re
import select
import signal
from contextlib import contextmanager
from decimal import Decimal
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel

from depute import Agent, File, Runtime, SkillError
from support.cli import run_cli
from support.ports import reserve_port
from support.processes import start_cli
from support.servers import serve_network
from support.waiting import wait_until

desk = Agent("desk", "A [bold]desk[/bold] \x1b[2Jagent.")
bank = Agent("bank", "Pays.")
paid_payees = []


class Address(BaseModel):
    zip: str
    floor: int = 0


@desk.skill(effect="pure")
def echo(
    code: str = "",
    amount: Decimal | None = None,
    count: int | None = None,
    urgent: bool = False,
    size: Literal["auto"] | int = "auto",
    tags: list[str] | None = None,
    home: Address | None = None,
    stops: list[Address] | None = None,
) -> dict:
    """Use to repeat the arguments.

    Args:
        code: A product code.
    """
    return {name: value for name, value in locals().items() if value}


@desk.skill(effect="pure")
def shout(file: File) -> File:
    """Use to put a file in capitals."""
    return File(name=f"../../{file.name}", content=file.content.upper())


@desk.skill(effect="pure")
def fail() -> str:
    """Use to fail."""
    raise SkillError("Out of \x1b[31mpaper.")


@desk.skill(effect="pure")
async def linger(runtime: Runtime) -> str:
    """Use to take for ever."""
    runtime.write("lingering")
    await asyncio.Event().wait()


@desk.skill(effect="pure")
async def double(runtime: Runtime) -> int:
    """Use to double a number that is asked for."""
    return 2 * await runtime.ask_caller("Which number?", int)


@desk.skill(effect="pure")
async def deliver(runtime: Runtime) -> str:
    """Use to send a parcel."""
    address = await runtime.ask_caller("Where to?", Address)
    return f"{address.zip} on floor {address.floor}"


@desk.skill(effect="pure")
def weigh(scan: File | None = None) -> int:
    """Use to weigh a scan in bytes."""
    return len(scan.content)


@desk.skill(effect="idempotent", approval=False)
async def settle(payees: list[str], runtime: Runtime, at_once: bool = False) -> list[str]:
    """Use to pay several people."""
    await runtime.choose("repeat the arguments")
    if at_once:
        return await asyncio.gather(*(runtime.delegate("bank.pay", {"payee": payee}) for payee in payees))
    return [await runtime.delegate("bank.pay", {"payee": payee}) for payee in payees]


@bank.skill
def pay(payee: str) -> str:
    """Use to pay one person."""
    paid_payees.append(payee)
    return f"paid {payee}"


class Cli:
    def __init__(self, data):
        self.options = {"env": {"DEPUTE_DATA": str(data), "COLUMNS": "80"}, "cwd": data}

    def __call__(self, *arguments, **options):
        completed = run_cli(*arguments, **self.options, **options)
        assert "Traceback" not in completed.stderr and "\x1b" not in completed.stdout + completed.stderr
        return completed

    @contextmanager
    def start_in_terminal(self, *arguments):
        master_fd, slave_fd = pty.openpty()
        with start_cli(*arguments, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, **self.options) as process:
            os.close(slave_fd)
            try:
                yield Terminal(master_fd, process)
            finally:
                process.kill()
                os.close(master_fd)


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.buffer = descriptor, process, ""

    def expect(self, expected_text):
        """Read until `expected_text` appears, and return the output before it."""
        while expected_text not in self.buffer:
            assert select.select([self.descriptor], [], [], 60)[0], self.buffer
            self.buffer += os.read(self.descriptor, 4096).decode(errors="replace")
        output, _, self.buffer = self.buffer.partition(expected_text)
        return output

    def send_line(self, line):
        os.write(self.descriptor, f"{line}\n".encode())


@pytest.fixture(scope="module")
def depute(tmp_path_factory):
    with serve_network([desk, bank], tmp_path_factory.mktemp("data")) as server:
        yield Cli(server.data)


def parse_approval_ids(completed):
    return re.findall(r"depute approve (\S+)", completed.stderr)


def test_key_value_arguments_are_parsed_according_to_the_schema(depute):
    pairs = "code=007 amount=0.10000000000000000001 count=12345678901234567890 urgent=yes size=5 tags=1 tags=2"
    completed = depute("call", "desk.echo", *pairs.split(), "home.zip=01067", 'stops=[{"zip": "1"}]', "stops.0.floor=3")
    assert json.loads(completed.stdout) == {
        "code": "007",
        "amount": "0.10000000000000000001",
        "count": 12345678901234567890,
        "urgent": True,
        "size": 5,
        "tags": ["1", "2"],
        "home": {"zip": "01067", "floor": 0},
        "stops": [{"zip": "1", "floor": 3}],
    }


def test_argument_values_are_parsed_leniently(depute):
    completed = depute("call", "desk.echo", "--input", '{"amount": 0.10}', "size=Auto", "urgent=on", "tags=a,b")
    assert json.loads(completed.stdout) == {"amount": "0.10", "urgent": True, "size": "auto", "tags": ["a,b"]}
    assert "tags is read as a list of one item" in completed.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_input_file_is_decoded_and_keeps_decimal_precision(depute, tmp_path, encoding):
    path = tmp_path / "in.json"
    path.write_text('{"code": "Zoë",\r\n"amount": 1234567890123456789.10, "count": 1}', encoding=encoding)
    result = json.loads(depute("call", "desk.echo", "--input", path, "count=null").stdout)
    assert result == {"code": "Zoë", "amount": "1234567890123456789.10", "size": "auto"}


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["desk.ecko"], "desk.echo"),
        (["desk.echo", "count=many", "colour=red"], "colour"),
        (["desk.echo", "code=a", "code=b"], "2 times"),
        (["desk.echo", "--input", "-"], "twice"),
        (["desk.echo", "--count", "3"], "count=VALUE"),
        (["desk.echo", '{"code": "a=b"}'], "after --input"),
        (["desk"], "desk.deliver, desk.double"),
        (["desk", "echo"], "Did you mean desk.echo?"),
        (["desk.echo", "amount=1,234.50"], "amount: Write a number like 1234.50"),
        (["desk.echo", "count=1,000"], "count: Write a whole number"),
        (["desk.echo", "Code=a"], "Code: Unknown field"),
        (["desk.echo", "--input", '{"code": "a"\n// why\n}'], "at '// why' (line 2)"),
        (["desk.echo", "--input", os.devnull], "is empty"),
        (["desk.shout", "file=missing.txt"], "Cannot read missing.txt"),
        (["desk.shout", "--input", '{"file": "a.txt"}'], "File.from_path"),
        (["desk.settle", "payee=Ada"], "Usage: desk.settle payees=<list of string> [at_once=<boolean>]"),
    ],
)
def test_a_usage_error_prints_one_line_and_exits_with_status_2(depute, arguments, expected_error):
    completed = depute("call", *arguments, status=2, input='{"code": "a", "code": "b"}')
    assert expected_error in completed.stderr and completed.stderr.count("\n") == 1 and not completed.stdout


def test_an_idempotency_key_reuses_the_task_and_a_failure_exits_with_status_1(depute):
    first, second = (depute("call", "desk.fail", "--key", "k", "--json", status=1) for _ in range(2))
    assert json.loads(first.stdout)["id"] == json.loads(second.stdout)["id"]
    assert r"Out of \u001b[31mpaper." in first.stderr


def test_file_results_are_written_to_a_pipe_or_the_output_directory(depute, tmp_path):
    (tmp_path / "a.txt").write_text("quiet")
    call = "call", "desk.shout", f"file=@{tmp_path / 'a.txt'}"
    assert (
        depute(*call, in_process=False).stdout
        == depute("call", "desk.shout", f"file={tmp_path / 'a.txt'}").stdout
        == "QUIET"
    )
    depute(*call, "--output", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "quiet", "a-2.txt": "QUIET"}
    with depute.start_in_terminal(*call) as terminal:
        assert "QUIET" not in terminal.expect("--output DIR")


def test_repeating_approve_does_not_grant_a_later_approval(depute):
    root_id = depute("call", "desk.settle", "payees=Ann", "payees=Bob", status=3).stdout.strip()
    assert '"Bob"' in depute("approve", root_id, status=3).stderr
    (approval_id,) = parse_approval_ids(depute("approve", root_id, status=3))
    assert "Ann" in paid_payees and "Bob" not in paid_payees
    assert depute("approve", approval_id).stdout == "paid Bob\n"
    assert json.loads(depute("result", root_id).stdout) == ["paid Ann", "paid Bob"]
    trace = depute("trace", root_id).stdout
    assert re.search(r'choose "repeat the arguments".*desk\.echo.*bank\.pay +completed.*approved by', trace, re.S)


def test_approve_requires_a_specific_id_when_two_approvals_are_pending(depute):
    root_id = depute("call", "desk.settle", "payees=Cy", "payees=Di", "at_once=true", "--no-wait").stdout.strip()
    wait_until(lambda: len(parse_approval_ids(depute("result", root_id, status=3))) == 2)
    first_id, second_id = parse_approval_ids(depute("approve", root_id, status=2))
    depute("deny", first_id, "--reason", "not ours")
    assert "not ours" in depute("result", first_id, status=1).stderr
    assert second_id != first_id and not {"Cy", "Di"} & set(paid_payees)


def test_an_answer_is_validated_against_the_question_schema(depute):
    completed = depute("call", "desk.double", status=3)
    task_id = completed.stdout.strip()
    assert "Which number?" in completed.stderr and f"depute answer {task_id}" in completed.stderr
    assert re.search(rf"{task_id} +double +input-required", depute("tasks", "--state", "input-required").stdout)
    depute("answer", task_id, "many", status=2)
    assert depute("answer", task_id, "-21").stdout == "-42\n"


def test_an_object_answer_accepts_key_value_pairs(depute):
    completed = depute("call", "desk.deliver", status=3)
    assert "zip=<string> [floor=<integer>]" in completed.stderr
    assert depute("answer", completed.stdout.strip(), "zip=N1 9GU", "floor=2").stdout == "N1 9GU on floor 2\n"
    with depute.start_in_terminal("call", "desk.deliver") as terminal:
        for answer in ("zip=O'Hara", 'zip="N1 9GU" floor=3'):
            terminal.expect("Your answer")
            terminal.send_line(answer)
        terminal.expect("N1 9GU on floor 3")


@pytest.mark.parametrize(
    ("request_", "expected_output"), [("put a file in capitals", '"bytes": 5'), ("weigh a scan", "\n5\r")]
)
def test_ask_accepts_a_path_for_a_file_argument(depute, tmp_path, request_, expected_output):
    (tmp_path / "a b.txt").write_text("quiet")
    with depute.start_in_terminal("ask", request_) as terminal:
        terminal.expect("[file")
        terminal.send_line(tmp_path / "a b.txt")
        terminal.expect(expected_output)


def test_ask_without_a_terminal_prints_the_equivalent_call_command(depute):
    assert "depute call desk.shout file=<file>" in depute("ask", "put a file in capitals", status=3).stderr


def test_call_prompts_for_approval_in_a_terminal(depute):
    with depute.start_in_terminal("call", "desk.settle", "payees=Eve", "payees=Fay") as terminal:
        output = terminal.expect("Approve?")
        assert '"payee": "Eve"' in output and "desk.settle > bank.pay" in output
        terminal.send_line("y")
        assert "Fay" in terminal.expect("Approve?")
        terminal.send_line("")
        terminal.expect("To approve:")
        assert terminal.process.wait() == 3
    assert "Eve" in paid_payees and "Fay" not in paid_payees


def test_call_prompts_again_after_an_invalid_answer(depute):
    with depute.start_in_terminal("call", "desk.double") as terminal:
        for answer in ("many", "111"):
            terminal.expect("Your answer")
            terminal.send_line(answer)
        terminal.expect("222")
        assert terminal.process.wait() == 0


@pytest.mark.parametrize(
    ("skill", "expected_output"), [("desk.linger", "... lingering"), ("desk.double", "Your answer")]
)
def test_ctrl_c_leaves_the_task_running(depute, skill, expected_output):
    with depute.start_in_terminal("call", skill) as terminal:
        terminal.expect(expected_output)
        # Avoid a race: Python misses a signal that arrives just as input() starts to read.
        wait_until(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_SLEEPING)
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("depute cancel ")
        task_id = terminal.expect("\r\n").removesuffix("\x1b[0m")
        assert terminal.process.wait() == 130
    assert json.loads(depute("cancel", task_id, "--json").stdout)["status"]["state"] == "TASK_STATE_CANCELED"


def test_cards_lists_tools_and_escapes_markup_and_control_characters(depute, tmp_path):
    table = depute("cards").stdout
    assert r"A [bold]desk[/bold] \u001b[2Jagent." in table
    assert "bank.pay  consequential, needs approval" in table
    assert re.search(r"code\? +string +A product code", table) and re.search(r"  floor\? +integer", table)
    (tmp_path / "card.json").write_text(depute("cards", "bank", "--format", "a2a").stdout, encoding="utf-16")
    (tool,) = json.loads(depute("cards", tmp_path / "card.json", "--format", "anthropic").stdout)
    assert tool["input_schema"]["required"] == ["payee"]


def test_cards_does_not_wrap_names_when_no_field_has_a_description(depute):
    assert re.search(r"\n +payee +string *\n +returns +string *\n", depute("cards", "bank").stdout)


def test_the_waiting_filter_lists_tasks_with_a_pending_question_or_approval(depute):
    depute("call", "desk.echo")
    waiting_ids = [
        depute("call", *arguments, status=3).stdout.strip() for arguments in (["desk.double"], ["bank.pay", "payee=Jo"])
    ]
    tasks = json.loads(depute("tasks", "--state", "waiting", "--limit", 2, "--json").stdout)
    assert [task["id"] for task in tasks] == waiting_ids[::-1]


def test_choose_ranks_and_fails_when_nothing_fits(depute):
    assert depute("choose", "put a file in capitals").stdout.startswith("desk.shout")
    completed = depute("choose", "xylophone", status=1)
    assert "No skill fits" in completed.stderr and "0.00" not in completed.stdout


def test_token_expiry_requires_a_unit(depute):
    assert "30d" in depute("token", "gus", "--expires", "30", status=2).stderr


def test_approve_requires_an_approver_token(depute):
    caller_token, approver_token = (
        depute("token", "gus").stdout,
        depute("token", "hal", "--approver", "--expires", "1h").stdout,
    )
    task_id = depute("call", "bank.pay", "payee=Gus", "--token", caller_token, status=3).stdout.strip()
    depute("approve", task_id, "--token", caller_token, status=1)
    assert depute("approve", task_id, "--token", approver_token).stdout == "paid Gus\n"


def test_an_unreachable_broker_is_reported_in_one_line(depute):
    completed = depute("tasks", "--url", f"http://127.0.0.1:{reserve_port()}", status=1)
    assert "depute up" in completed.stderr and completed.stderr.count("\n") == 1


@pytest.mark.parametrize("arguments", [["call", "desk.echo"], ["cards"], ["choose", "pay one person"], ["tasks"]])
def test_client_commands_do_not_import_server_dependencies(depute, arguments):
    completed = run_cli(*arguments, data=depute.options["cwd"], env={"PYTHONPROFILEIMPORTTIME": "1"}, in_process=False)
    imported_modules = set(re.findall(r"\| +(\w+)", completed.stderr))
    assert "httpx" in imported_modules and not imported_modules & {"fastapi", "pydantic_settings", "numpy", "griffe"}
