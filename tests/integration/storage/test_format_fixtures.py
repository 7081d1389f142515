"""What commit 0fabd10 stored resumes with the current code. See fixtures/format1/README.md.

These tests use only public interfaces, so that they hold across any rewrite of the engine or the stores.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from depute import (
    DeputeError,
    Limits,
    NeedsPerson,
    OutcomeUnknown,
    ResultDeleted,
    SyncNetwork,
    TaskCanceled,
)
from fixtures.format1.fake_peer import run_fake_peer
from fixtures.format1.loader import FIXTURE_DIRECTORY, restore_fixture
from support.databases import Databases
from support.ports import reserve_port
from support.processes import run_server_process
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

CENTURY = "36500d"
TIMEOUT_SECONDS = 60  # on PostgreSQL, the killed replicas' leases expire 10 s after the start


@dataclass
class RestoredNetwork:
    manifest: dict
    ports: dict
    data_directory: Path
    effect_log: Path
    peer: object

    @property
    def url(self):
        return f"http://127.0.0.1:{self.ports['broker']}"

    def run_server(self, name, *arguments):
        environment = {f"DEPUTE_{option}": CENTURY for option in ("WAIT_EXPIRY", "RETENTION", "KEY_RETENTION")}
        environment |= {"DEPUTE_ALLOW_HOSTS": "127.0.0.1", "FIXTURE_EFFECT_LOG": str(self.effect_log)}
        return run_server_process(*arguments, "--data", self.data_directory, port=self.ports[name], env=environment)

    def connect_as(self, person):
        return SyncNetwork(self.url, token=self.manifest["tokens"][person], limits=Limits(patience=TIMEOUT_SECONDS))

    def call_rpc(self, agent, method, params):
        headers = {"authorization": f"Bearer {self.manifest['tokens']['ada']}", "a2a-version": "1.0"}
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        url = f"{self.url}/agents/{agent}"
        return httpx.post(url, json=request, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False).json()["result"]

    def read_effects(self, scenario):
        """The effects of `scenario` since the restore."""
        return [value for name, value in map(json.loads, self.effect_log.read_text().splitlines()) if name == scenario]


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    data_directory, effect_log = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("effects") / "log.jsonl"
    effect_log.touch()
    with run_fake_peer() as peer:
        ports = {"broker": reserve_port(), "vault": reserve_port(), "peer": peer.server_port}
        manifest = restore_fixture(data_directory, Databases.get_url(data_directory), ports)
        restored = RestoredNetwork(manifest, ports, data_directory, effect_log, peer)
        with restored.run_server("broker", "up", FIXTURE_DIRECTORY / "agents"):
            yield restored


@pytest.fixture(scope="module")
def network(restored):
    with restored.connect_as("ada") as network:
        yield network


@pytest.fixture
def attach_task(restored, network):
    return lambda scenario: network.attach(restored.manifest["tasks"][scenario])


def get_result(handle):
    return handle.wait(for_people=True, timeout=TIMEOUT_SECONDS)


def answer_question(handle, answer="yes"):
    """Answer the only open question, and return the task's result."""
    handle.answer(answer)
    return get_result(handle)


def get_next_wait(handle):
    with pytest.raises(NeedsPerson) as raised:
        handle.wait(timeout=TIMEOUT_SECONDS)
    [wait] = raised.value.waits
    return wait


def test_a_step_that_was_killed_runs_again_with_the_same_idempotency_key(restored, attach_task):
    _, original_key = restored.manifest["effects"]["killed_step"]
    assert get_result(attach_task("killed_step")) == ["reserved", original_key]
    assert restored.read_effects("killed_step") == [original_key]


def test_a_step_whose_argument_was_the_idempotency_key_is_not_repeated(restored, attach_task):
    assert [answer_question(attach_task("key_argument"))] == restored.manifest["effects"]["key_argument"]
    assert restored.read_effects("key_argument") == []


@pytest.mark.parametrize(
    ("scenario", "expected"), [("approval", "paid 5 USD"), ("default_argument", "paid 5 EUR")], ids=["all", "default"]
)
def test_an_approval_runs_the_stored_arguments_once(restored, attach_task, scenario, expected):
    handle = attach_task(scenario)
    [wait] = handle.waits
    assert (wait.kind, wait.skill, wait.arguments["amount"]) == ("approval", "bank.pay_invoice", 5)
    assert restored.read_effects(scenario) == []
    handle.approve(wait)
    assert get_result(handle) == expected
    assert restored.read_effects(scenario) == [expected]


def test_a_retry_with_the_key_finds_the_task_whose_default_argument_was_omitted(restored, network):
    handle = network.start("bank.pay_invoice", {"scenario": "default_argument", "amount": 5}, key="default_argument")
    assert handle.id == restored.manifest["tasks"]["default_argument"]


def test_a_question_keeps_the_earlier_answer(restored, attach_task):
    handle = attach_task("question")
    assert [wait.text for wait in handle.waits] == ["How many?"]
    assert answer_question(handle, 3) == "3 large"
    assert restored.read_effects("question") == ["3 large"]


def test_a_parent_finds_its_child_at_an_approval(restored, attach_task):
    handle = attach_task("child_approval")
    handle.approve()
    assert get_result(handle) == ["deposited 1", "paid 2 CHF", "deposited 3"]
    assert restored.read_effects("child_approval") == ["paid 2 CHF", "deposited 3"]


def test_a_child_at_a_question_keeps_its_person_and_context(restored, attach_task):
    assert answer_question(attach_task("child_question"), 500) == "limit 500 for ada in Bern"
    assert restored.read_effects("child_question") == ["limit 500 for ada in Bern"]


def test_an_argument_dialogue_keeps_the_earlier_argument(restored, attach_task):
    handle = attach_task("argument_dialogue")
    handle.answer("amount: 6")
    wait = get_next_wait(handle)  # the skill was inferred from prose, so it needs an approval
    assert (wait.kind, wait.arguments) == ("approval", {"scenario": "argument_dialogue", "amount": 6})
    handle.approve(wait)
    get_result(handle)
    assert restored.read_effects("argument_dialogue") == ["deposited 6"]


def test_arguments_that_were_resolved_from_prose_are_kept(restored, attach_task):
    handle = attach_task("resolved_arguments")
    handle.approve()
    assert get_result(handle) == "wired"
    assert restored.read_effects("Send a wire transfer") == ["wired"]


def test_arguments_that_a_model_inferred_are_not_inferred_again(restored, attach_task):
    assert answer_question(attach_task("inferred_arguments"), "nights: 2") == "2 nights in Oslo"
    assert restored.read_effects("inferred_arguments") == ["2 nights in Oslo"]


def test_journalled_values_keep_their_types(restored, attach_task):
    assert answer_question(attach_task("values")) == [
        *("None", "True", "7", "2.5", repr("Zürich's \\ \n"), "{'a': [1, None]}"),
        *("Decimal('19.90')", "datetime.date(2024, 2, 29)"),
        "Receipt(total=Decimal('12.50'), issued=datetime.date(2024, 3, 14))",
        "[Receipt(total=Decimal('0.10'), issued=datetime.date(2024, 3, 14))]",
    ]
    assert restored.read_effects("values") == []


def test_steps_of_every_callable_kind_are_replayed(restored, attach_task):
    assert answer_question(attach_task("callables")) == {
        "function": 3,
        "repeated": [4, 4],
        "lambda": [0, 1, 2],
        "closure": [10, 20],
        "partial": [31, 32],
        "method": [14, 21],
        "instance": -28,
        "builtin": 6,
        "nested": 52,
        "gather": [101, 104, 109],
        "open": "88 yes",
        "new": 999,
    }
    assert restored.read_effects("callables") == [999]


def test_journalled_exceptions_keep_their_types_and_attributes(restored, attach_task):
    assert answer_question(attach_task("exceptions")) == [
        ["KeyError", "missing"],
        ["FileNotFoundError", 2, "No such file"],
        ["QuotaError", "acme exceeds 5", 5],
        ["SkillError", "declined", "rejected"],
        *[["TaskFailed", "no credit"]] * 2,
        *[["UnknownSkill", True]] * 2,
        ["InvalidParams", "amount"],
        ["NoChoice"],
    ]
    assert restored.read_effects("exceptions") == []


def test_a_choice_and_its_delegation_are_replayed(restored, attach_task):
    assert answer_question(attach_task("choice")) == ["bank.convert_currency", 42]
    assert restored.read_effects("choice") == []


def test_stored_chunks_are_not_repeated(restored, attach_task):
    assert answer_question(attach_task("chunks"), "three") == "one two three"
    assert restored.read_effects("chunks") == []


def test_a_finished_model_turn_is_not_requested_again(restored, attach_task):
    handle = attach_task("model_turns")
    handle.approve()
    assert get_result(handle) == "Result: paid 8 NOK"
    assert restored.read_effects("model_turns") == ["paid 8 NOK", "second turn"]


def test_taint_labels_still_require_an_approval(restored, attach_task):
    handle = attach_task("taint")
    handle.answer("yes")
    wait = get_next_wait(handle)
    assert (wait.kind, wait.skill, restored.read_effects("taint")) == ("approval", "bank.export_statement", [])


def test_state_and_store_calls_are_replayed_and_not_applied_again(network, attach_task):
    shared = {"ada": "1.50", "grace": "1.50"}
    assert answer_question(attach_task("memory")) == {
        "get": "ada",
        "fields": {"topic": "ada", "count": 1},
        "change": 2,
        "messages": [{"text": "ada"}],
        "private": {"text": "ada"},
        "shared": shared,
        "final_count": 12,
    }
    memory = network.call("office.read_memory", conversation="week")
    assert memory["fields"] == {"topic": "updated", "count": 12}
    assert (memory["private"], memory["shared"]) == ({"second": 2}, shared | {"replayed": 3})


def test_state_and_store_stay_private_to_their_caller(restored):
    with restored.connect_as("grace") as network:
        assert network.call("office.read_memory", conversation="week") == {
            "state_id": restored.manifest["state_id"],
            "fields": {"topic": "grace", "count": 1},
            "private": {"first": {"text": "grace"}},
            "shared": {"ada": "1.50", "grace": "1.50", "replayed": 3},
        }


def test_a_push_config_is_listed_and_delivers_with_its_credentials(restored, attach_task):
    handle = attach_task("push")
    [config] = restored.call_rpc("bank", "ListTaskPushNotificationConfigs", {"taskId": handle.id})["configs"]
    assert (config["id"], config["url"]) == ("hook", f"{restored.peer.url}/webhook")
    handle.approve()

    def find_completion_headers():
        return [headers for headers, event in restored.peer.notifications if "TASK_STATE_COMPLETED" in str(event)]

    headers = wait_until(find_completion_headers)[0]
    assert (headers["authorization"], headers["x-a2a-notification-token"]) == ("Bearer push-credentials", "push-token")
    assert restored.read_effects("push") == ["paid 5 EUR"]


def test_the_directory_lists_a_stopped_agent_and_its_cancels_are_delivered_when_it_starts(
    restored, network, attach_task
):
    [vault] = [entry for entry in network.agents() if entry.name == "vault"]
    assert (vault.up, [skill.id for skill in vault.card.skills]) == (False, ["unlock_door"])
    assert get_result(attach_task("undelivered_cancel")) == "abandoned"
    with restored.run_server("vault", "serve", FIXTURE_DIRECTORY / "remote/vault.py", "--broker", restored.url):
        wait_until(lambda: any(entry.name == "vault" and entry.up for entry in network.agents()))
        for scenario in ("undelivered_cancel_child", "pending_cancel_child", "pending_cancel"):
            with pytest.raises(TaskCanceled):
                get_result(attach_task(scenario))


@pytest.mark.parametrize("scenario", ["unknown_outcome", "killed_effect"])
def test_an_unknown_outcome_is_listed_until_cleared_and_never_runs_again(restored, network, attach_task, scenario):
    def list_unknown_outcomes():
        return [task.id for task in network.unknown_outcomes("bank")[0]]

    handle = attach_task(scenario)
    with pytest.raises(OutcomeUnknown):
        get_result(handle)
    with pytest.raises(OutcomeUnknown):
        network.call("bank.send_wire", {"scenario": scenario}, key=scenario)
    assert handle.id in list_unknown_outcomes()
    network.clear(handle.id)
    assert handle.id not in list_unknown_outcomes()
    assert restored.read_effects(scenario) == []


def test_used_keys_run_nothing(restored, network):
    def deposit_cash(key, amount):
        return network.call("bank.deposit_cash", {"scenario": key, "amount": amount}, key=key)

    assert deposit_cash("completed", 4) == "deposited 4"
    with pytest.raises(ResultDeleted):
        deposit_cash("tombstone", 9)
    with pytest.raises(TaskCanceled):
        deposit_cash("canceled_before_send", 1)
    assert [restored.read_effects(key) for key in ("completed", "tombstone", "canceled_before_send")] == [[], [], []]


def test_an_external_task_continues_with_the_stored_credentials(restored, attach_task):
    assert answer_question(attach_task("external_task"), "blue") == "a blue shirt"
    assert [message.get("taskId") for message in restored.peer.messages] == ["order-1"]


def test_a_revoked_token_stays_revoked(restored):
    with pytest.raises(DeputeError, match="revoked"), restored.connect_as("revoked") as network:
        network.call("bank.fetch_page")
