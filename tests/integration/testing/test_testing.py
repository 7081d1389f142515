"""`depute.testing`, as a user's tests use it."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

from depute import Agent, Runtime
from depute.testing import Script, running
from support.manual import save_titled_blocks
from support.paths import ROOT
from support.processes import build_environment

bank = Agent("bank", "Pays.")
desk = Agent("desk", "Takes claims.")


@bank.skill
def pay(amount: int) -> int:
    """Use to pay."""
    return amount


@bank.skill(effect="pure", scopes=["audit"])
async def loop_id() -> int:
    """Use to tell the event loop."""
    return id(asyncio.get_running_loop())


@bank.skill(effect="pure")
async def stall() -> None:
    """Use to wait for ever."""
    await asyncio.Event().wait()


@desk.skill(effect="idempotent", approval=False)
async def claim(runtime: Runtime) -> int:
    """Use to claim."""
    amount = await runtime.ask_caller("How much is it?", int)
    return sum(
        await asyncio.gather(
            *(runtime.delegate("bank.pay", {"amount": payment_amount}) for payment_amount in (amount, 1))
        )
    )


@pytest.fixture(scope="module")
def network():
    with running(bank, desk) as network:
        yield network


def test_a_script_resolves_approvals_and_questions_across_the_task_tree(network):
    assert network.call("desk.claim", approve=["bank.pay"], answers={"How much": 4}) == 5


@pytest.mark.parametrize(
    ("script", "expected_hint"), [({}, "answers={'How much is it?'"), ({"answers": {"much": 4}}, "approve='bank.pay'")]
)
def test_an_unscripted_input_request_fails_the_test_and_cancels_the_task(network, script, expected_hint):
    with pytest.raises(AssertionError, match=re.escape(expected_hint)):
        network.call("desk.claim", **script)
    [task], _ = network.tasks("desk", limit=1)
    assert task.status.state.label == "canceled"


def test_an_unused_scripted_answer_fails_the_test(network):
    with pytest.raises(AssertionError, match="never asked for: 'Why'"):
        network.call("bank.pay", {"amount": 1}, approve="bank.pay", answers={"Why": "so"})


def test_a_call_timeout_fails_the_test(network):
    with pytest.raises(AssertionError, match="did not end"):
        network.call("bank.stall", timeout=0.05)


def test_a_script_applies_to_model_tool_calls(network):
    call = {"name": "bank__pay", "arguments": {"amount": 2}}
    with pytest.raises(AssertionError, match="not scripted"):
        network.execute(call)
    assert network.execute(call, person=Script(approve="bank.pay"))["structuredContent"] == 2


async def test_agents_share_the_test_event_loop_and_ignore_environment_settings(monkeypatch):
    monkeypatch.setenv("DEPUTE_DATABASE", "no URL at all")
    async with running(bank, scopes=["audit"]) as network:
        assert await network.call("bank.loop_id") == id(asyncio.get_running_loop())
    assert os.environ["DEPUTE_DATABASE"] == "no URL at all" and not network.data.exists()


def test_modules_with_the_same_name_in_different_directories_are_isolated(tmp_path):
    for word in ("one", "two"):
        (directory := tmp_path / word).mkdir()
        (directory / "_word.py").write_text(f"WORD = {word!r}")
        (directory / "sayer.py").write_text(
            "from _word import WORD\nfrom depute import Agent\nagent = Agent('sayer', 'Says.')\n"
            "agent.skill(lambda: WORD, name='say', description='Says.', effect='pure')"
        )
        with running(directory) as network:
            assert network.call("sayer.say") == word


def test_the_documented_example_tests_pass(tmp_path):
    for page in ("index", "guides/agents", "guides/signals", "guides/saga", "concepts/replay", "guides/testing"):
        save_titled_blocks(ROOT / f"docs/{page}.md", tmp_path)
    subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=build_environment(), check=True)


def test_script_approve_requires_skill_names():
    with pytest.raises(TypeError, match="names of skills"):
        Script(approve=True)
