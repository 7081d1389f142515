"""The cards in agent_cards/. Running this file as a script regenerates them."""

import json
import subprocess
import sys

import pytest

from depute import Chooser
from depute_cli.loading import load_directory
from support.cli import run_cli
from support.paths import ROOT
from support.processes import build_environment

AGENTS = load_directory(ROOT / "agents")
CARDS = {agent.name: agent.card(f"http://127.0.0.1:8000/agents/{agent.name}").to_dict() for agent in AGENTS}


def test_the_stored_cards_are_up_to_date():
    stored_cards = {path.stem: json.loads(path.read_bytes()) for path in (ROOT / "agent_cards").glob("*.json")}
    assert stored_cards == CARDS, "Write them again with: make cards"


def test_the_clients_of_expenses_have_not_drifted():
    cards = [f"agent_cards/{name}.json" for name in ("clock", "currency", "ledger", "library", "mailer")]
    completed = run_cli("generate", *cards, "--output", "agents/expenses_clients", "--check", cwd=ROOT, status=None)
    assert (completed.returncode, completed.stdout) == (0, ""), "Write them again with: make clients"


@pytest.mark.parametrize(
    "skill", [skill for agent in AGENTS for skill in agent.skills.values()], ids=lambda skill: skill.full_name
)
def test_each_skill_is_documented_and_ranks_first_for_its_examples(skill):
    assert skill.description.startswith("Use ")
    assert "Do not use" in skill.description
    assert all(field.get("description") for field in skill.input.schema["properties"].values())
    chooser = Chooser(CARDS.values())
    assert {chooser.rank(example)[0].name for example in skill.examples} == {skill.full_name}


def test_loading_the_agents_creates_no_files_and_reads_no_rates_or_holidays(tmp_path):
    script = """
import pathlib, sys
from depute_cli.loading import load_directory
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
assert len(load_directory(pathlib.Path(sys.argv[1]))) == 7
assert not [name for name in opened if "eurofxref" in name]
assert "holidays.countries" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, ROOT / "agents"], cwd=tmp_path, env=build_environment(), check=True)
    assert not list(tmp_path.iterdir())


if __name__ == "__main__":
    for name, card in CARDS.items():
        (ROOT / "agent_cards" / f"{name}.json").write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")
