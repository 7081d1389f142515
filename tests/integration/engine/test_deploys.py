"""Open tasks across a change of the code, and the prediction of `depute replay --check`."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest

from depute import NeedsPerson, SyncNetwork
from depute.agent_modules import isolate_agent_modules
from depute.protocol.delegation import get_task_info
from depute_cli.loading import load_file
from fixtures.format1.loader import FIXTURE_DIRECTORY, restore_fixture
from support.cli import run_cli
from support.databases import Databases
from support.servers import serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

SOURCE = """
import asyncio
from pathlib import Path

from depute import Agent, RetryPolicy, Runtime

agent = Agent("shop", "Sells.")
skill = agent.skill(effect="idempotent", approval=False, description="A test skill.")
EFFECTS = Path(__file__).with_name("effects.txt")

def record(line: str) -> str:
    with EFFECTS.open("a") as file:
        file.write(line + "\\n")
    return line

def «charge|charge_card»(line: str) -> str:
    return record(line)

def fail() -> None:
    raise ConnectionError(record("failure"))

async def hang() -> str:
    record("interrupted")
    «await asyncio.Future()|pass»
    return "old"

@skill
async def rename_step(runtime: Runtime) -> list:
    runtime.add_compensation(record, "undone")
    charged = await runtime«.step(charge|.with_options(name="charge").step(charge_card», "renamed")
    return [charged, await runtime.ask_caller("Go on?")]

@skill
def name_step(runtime: Runtime) -> list:
    named = runtime«|.with_options(name="anything")»
    return [runtime.sync(named.step(record, "named")), runtime.sync(runtime.ask_caller("Go on?"))]

@skill
async def reorder_named_steps(runtime: Runtime) -> None:
    for «payee in ("ada", "bob")|recipient in ("carol", "ada")»:
        await runtime.with_options(name="pay").step(lambda: record(«payee|recipient»))
    await runtime.ask_caller("Go on?")

@skill
async def add_step(runtime: Runtime) -> None:
    «pass|await runtime.step(record, "added")»
    await runtime.ask_caller("Go on?")

@agent.skill(effect="pure", description="A test skill.", evictable=True)
async def reword(runtime: Runtime) -> list:
    answers = [await runtime.ask_caller(f"«Pay {payee} 5 EUR?|Should {payee} get paid?»") for payee in ("ada", "bob")]
    return [*answers, *[await runtime.ask_caller("«More?|Anything else?»") for _ in range(2)]]

@skill
async def reorder_questions(runtime: Runtime) -> None:
    for payee in «("ada", "bob")|("bob", "ada")»:
        await runtime.ask_caller(f"Refund {payee}?")

@skill
async def reword_and_reorder(runtime: Runtime) -> None:
    for payee in «("ada", "bob")|("bob", "ada")»:
        await runtime.ask_caller(f"«Credit|Give credit to» {payee}?")

@skill
async def reword_and_swap(runtime: Runtime) -> None:
    await runtime.ask_caller("«Name?|Which city?»")
    await runtime.ask_caller("«City?|Which name?»")

@skill
async def patch(runtime: Runtime) -> list:
    async def run_branch(name):
        is_patched = «False|await runtime.is_patched("early")»
        return await runtime.step(record, f"{name} {'new' if is_patched else 'old'}")

    results = await asyncio.gather(run_branch("a"), run_branch("b"))
    await runtime.ask_caller("Go on?")
    return [*results, «False|await runtime.is_patched("early")», «False|await runtime.is_patched("late")»]

@skill
async def patch_interrupted_step(runtime: Runtime) -> str:
    return "new" if «False|await runtime.is_patched("interrupted")» else await runtime.step(hang)

@skill
async def change_policy(runtime: Runtime) -> str:
    try:
        await runtime«.with_options(retry=RetryPolicy(2, 0.01))|».step(fail)
    except ConnectionError:
        return await runtime.ask_caller("Go on?")

@skill
async def read_file(runtime: Runtime) -> str:
    await runtime.step(record, EFFECTS.with_name("setting.txt").read_text())
    return await runtime.ask_caller("Go on?")

@skill
async def «removed|added»(runtime: Runtime) -> None:
    await runtime.ask_caller("Go on?")
"""
BLOCKED_ENTRIES = {
    "reorder_named_steps": "step `pay`",
    "add_step": "ask `Go on?`",
    "reorder_questions": "ask `Refund ada?`",
    "reword_and_reorder": "ask `Credit ada?`",
    "reword_and_swap": "ask `Name?`",
    "read_file": "step `record`",
    "removed": None,
}
ANSWER_COUNTS = {"reword": 3, "reorder_questions": 1, "reword_and_reorder": 1, "reword_and_swap": 1}


def write_version(directory, version):
    """In SOURCE, «old|new» selects the text of version 1 or 2."""
    (path := directory / "shop.py").write_text(re.sub(r"«(.*?)\|(.*?)»", lambda match: match[version], SOURCE))
    return path


@contextmanager
def serve_file(path, data):
    with (
        isolate_agent_modules(),
        serve_network(load_file(path), data, drain=0.01) as server,
        SyncNetwork(server.url, token=server.local_token) as network,
    ):
        yield network


def wait_for_question(handle):
    with pytest.raises(NeedsPerson):
        handle.wait(timeout=20)
    return handle.waits[0].text


def check_replay(path, data, *options, status):
    environment = {"DEPUTE_DATABASE": url} if (url := Databases.get_url(data)) else {}
    return run_cli("replay", "--check", path, *options, data=data, env=environment, status=status, in_process=False)


def test_the_check_predicts_which_tasks_a_deploy_blocks(tmp_path):
    data, effects, setting = tmp_path / "data", tmp_path / "effects.txt", tmp_path / "setting.txt"
    setting.write_text("original")
    skills = [*BLOCKED_ENTRIES, "rename_step", "name_step", "reword", "patch", "change_policy"]
    with serve_file(write_version(tmp_path, 1), data) as network:
        handles = {skill: network.start(f"shop.{skill}") for skill in skills}
        for skill, handle in handles.items():
            for _ in range(ANSWER_COUNTS.get(skill, 0)):
                handle.answer(f"answer to {wait_for_question(handle)}")
            wait_for_question(handle)
        ids = {skill: handle.id for skill, handle in handles.items()}
        interrupted_id = network.start("shop.patch_interrupted_step").id
        wait_until(lambda: "interrupted" in effects.read_text())
        effects.unlink()
        setting.write_text("changed")
        check = check_replay(path := write_version(tmp_path, 2), data, "--json", status=1)
        assert "compensation" not in check.stderr
        results = json.loads(check.stdout)
        expected = {ids[skill]: entry for skill, entry in BLOCKED_ENTRIES.items()}
        assert {result["task_id"]: result["entry"] for result in results} == expected
        assert {result["status"] for result in results} == {"blocked"}
        assert not effects.exists()

    with serve_file(path, data) as network:
        for task_id, entry in expected.items():
            assert wait_until(lambda id=task_id: get_task_info(network.attach(id).task).blocked).entry == entry
        assert network.attach(interrupted_id).wait(timeout=20) == "old"
        assert "is blocked" in run_cli("retry", ids["read_file"], data=data, status=1).stderr
        setting.write_text("original")
        assert network.retry(ids["read_file"]).id == ids["read_file"]
        for skill, result in {
            "rename_step": ["renamed", "yes"],
            "name_step": ["named", "yes"],
            "reword": ["answer to Pay ada 5 EUR?", "answer to Pay bob 5 EUR?", "answer to More?", "yes"],
            "patch": ["a old", "b old", False, True],
            "change_policy": "yes",
            "read_file": "yes",
        }.items():
            (handle := network.attach(ids[skill])).answer("yes")
            assert handle.wait(timeout=20) == result
        assert effects.read_text() == "interrupted\n"
        (handle := network.start("shop.patch")).answer("yes")
        assert handle.wait(timeout=20) == ["a new", "b new", True, True]


def test_the_check_reads_a_format_1_store_without_changing_it(tmp_path):
    (data := tmp_path / "data").mkdir()
    restore_fixture(data, Databases.get_url(data), {"broker": 1, "vault": 2, "peer": 3})
    agents = shutil.copytree(FIXTURE_DIRECTORY / "agents", tmp_path / "agents")
    source = (agents / "office.py").read_text()
    source = source.replace('"Which size?"', '"What size do you need?"').replace('"How many?"', '"Quantity?"')
    (agents / "office.py").write_text(source.replace('"killed_step", "reserved"', '"killed_step", "held"'))
    files = {path: path.read_bytes() for path in data.rglob("*") if path.is_file()}
    output = check_replay(agents / "office.py", data, status=1).stdout
    assert re.findall(r"\((.*)\) (?:blocked|unchecked)(.*)", output) == [
        ("office.charge_card", " at step `record_effect`")
    ]
    assert {path: path.read_bytes() for path in data.rglob("*") if path.is_file()} == files
    (agents / "office.py").write_text(source)
    assert "0 would be blocked" in check_replay(agents / "office.py", data, status=0).stderr


def test_the_check_fails_without_a_store(tmp_path):
    assert "has no store of shop" in check_replay(write_version(tmp_path, 1), tmp_path / "missing", status=1).stderr
