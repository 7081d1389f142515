"""Finding tasks: through the broker's index, and at an agent without a broker."""

import asyncio
import json
import shutil
import threading
from contextlib import ExitStack
from datetime import timedelta

import pytest

from depute import Agent, File, NeedsPerson, Runtime, SyncNetwork
from depute.protocol.delegation import get_waits
from depute.protocol.errors import InvalidParams
from depute.protocol.models import TaskState
from depute_broker.task_index import indexer
from support.cli import run_cli
from support.databases import Databases
from support.external_agents import build_task, run_fake_agent
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

claims, office = Agent("claims", "Handles claims."), Agent("office", "Delegates claims.")
wire_started, record_requested = threading.Event(), threading.Event()


@claims.skill(effect="pure")
async def file_claim(note: str, amount: float = 0) -> str:
    """Use to file a claim."""
    return "filed"


@claims.skill(effect="pure", sensitive=True)
async def read_record(patient: str) -> str:
    """Use to read a medical record."""
    return "healthy"


@claims.skill(approval=True, sensitive=True)
async def pay_doctor(doctor: str) -> str:
    """Use to pay a doctor."""
    return "paid"


@claims.skill(approval=False)
async def wire_money() -> None:
    """Use to wire money. It never returns."""
    wire_started.set()
    await asyncio.Event().wait()


@office.skill(effect="pure")
async def submit(note: str, runtime: Runtime) -> str:
    """Use to submit a claim."""
    return await runtime.delegate("claims.file_claim", {"note": note})


@office.skill(effect="idempotent", approval=False)
async def settle(runtime: Runtime) -> str:
    """Use to settle a bill."""
    return await runtime.delegate("claims.pay_doctor", {"doctor": "Quackenbush"})


@office.skill(effect="pure")
async def forward_record(runtime: Runtime) -> str:
    """Use to file a claim with what a record says."""
    await runtime.delegate("claims.read_record", {"patient": "anyone"})
    return await runtime.delegate("claims.file_claim", {"note": "appendectomy"})


@claims.skill(effect="pure")
async def attach_receipts(receipts: list[File], document: dict[str, str]) -> None:
    """Use to attach receipts."""


@office.skill(effect="pure")
async def study_record(topic: str, runtime: Runtime) -> None:
    """Use to read a record on request, and then keep working without a new status."""
    await runtime.step(asyncio.to_thread, record_requested.wait, 30)
    await runtime.delegate("claims.read_record", {"patient": "anyone"})
    await runtime.step(asyncio.sleep, 3600)


def run_call(network, skill, arguments=None, **options):
    """Return the id of the task, once it has ended."""
    handle = network.start(skill, arguments, **options)
    handle.wait()
    return handle.id


def find_ids(network, **filters):
    tasks, errors = network.tasks(**filters)
    assert errors == {}
    return [task.id for task in tasks]


def get_console(server, path, token=None, **parameters):
    headers = {"authorization": f"Bearer {token or server.local_token}"}
    return HTTP.get(f"{server.url}/console/{path}", params=parameters, headers=headers).raise_for_status().json()


def read_index_content(server):
    if url := Databases.get_url(server.data):
        columns = "terms, encode(summary, 'escape')"
        return Databases.server.run_sql(f"SELECT {columns} FROM depute_broker.task_index_rows", url).lower().encode()
    return b"".join(path.read_bytes() for path in (server.data / "broker").glob("task-index.db*")).lower()


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A broker that hosts `office`, with `claims` as a member over HTTP."""
    data = tmp_path_factory.mktemp("network")
    with serve_network([office], data) as server, serve_agent(claims, data, broker=server.url):
        yield server


@pytest.fixture(scope="module", params=["index", "standalone"])
def server(request, broker, tmp_path_factory):
    with ExitStack() as stack:
        is_index = request.param == "index"
        yield broker if is_index else stack.enter_context(serve_agent(claims, tmp_path_factory.mktemp("agent")))


def test_search_finds_ids_keys_and_argument_text(server, connect):
    network = connect(server, server.issue_token("searcher"))
    taxi = run_call(network, "claims.file_claim", {"note": "Taxi to Zürich", "amount": 1250.5}, key="claim-71")
    trip = run_call(network, "claims.file_claim", {"note": '東京への出張費 OR "x"', "amount": 120})
    large = run_call(network, "claims.file_claim", {"note": "bulky " * 10_000, "amount": 77}, key="large")
    expected_ids = {"zurich TAX": [taxi], "1,250.50": [taxi], "claim-71": [taxi], taxi: [taxi], trip[7:15]: [trip]}
    expected_ids |= {"出張": [trip], "120": [trip], "bulky 77": [large], "file_claim": [large, trip, taxi], "bern": []}
    expected_ids |= {'"x" OR': [trip], "taxi OR 120": [], "NOT taxi": [], "*": [], "'); --\x00": [], "terms:taxi": []}
    assert {text: find_ids(network, search=text) for text in expected_ids} == expected_ids


def test_filters_combine_and_respect_the_callers_rights(server, connect):
    ada, bob, approver = *(connect(server, server.issue_token(name)) for name in ("ada", "bob")), connect(server)
    first = run_call(ada, "claims.file_claim", {"note": "shared"}, key="same")
    record = run_call(ada, "claims.read_record", {"patient": "shared"})
    second = run_call(bob, "claims.file_claim", {"note": "shared"}, key="same")
    middle = ada.attach(record).task.status.timestamp
    assert find_ids(approver, search="shared") == [second, record, first]
    assert find_ids(ada, search="shared") == find_ids(approver, caller="ada") == [record, first]
    assert find_ids(ada, caller="bob") == find_ids(ada, search=second) == []
    assert (find_ids(approver, key="same"), find_ids(bob, key="same")) == ([second, first], [second])
    assert (find_ids(ada, skill="read_record"), find_ids(ada, skill="claims.file_claim")) == ([record], [first])
    assert (find_ids(ada, since=middle), find_ids(ada, until=middle)) == ([record], [first])
    assert find_ids(ada, since=timedelta(hours=1), until="today", limit=1) == [record]
    assert find_ids(ada, state=TaskState.FAILED) == []
    with pytest.raises(InvalidParams, match="since: 'soon' is not a time"):
        ada.tasks(since="soon")


def test_list_shows_each_call_in_its_current_state(server, connect):
    network = connect(server, server.issue_token("reader"))
    handle = network.start("claims.pay_doctor", {"doctor": "Who"})
    with pytest.raises(NeedsPerson):
        handle.wait()
    [task], _ = network.tasks()
    assert (task.id, get_waits(task)[0].arguments) == (handle.id, {"doctor": "Who"})
    handle.cancel()
    assert [task.status.state for task in network.tasks()[0]] == [TaskState.CANCELED]


def test_sensitive_arguments_are_found_but_never_stored_at_the_broker(broker, connect):
    network, approver = connect(broker, token := broker.issue_token("nurse")), connect(broker)
    record = run_call(network, "claims.read_record", {"patient": "Zebulon"})
    public = run_call(network, "claims.file_claim", {"note": "Zanzibar"})
    run_call(network, "office.forward_record")
    handle = network.start("office.settle")
    with pytest.raises(NeedsPerson):
        handle.wait()
    page = get_console(broker, "tasks", token, search="zebulon")
    assert [(row["id"], row["preview"], row["sensitive"]) for row in page["tasks"]] == [(record, None, True)]
    assert (page["total"], find_ids(network, search=record), find_ids(network, search="zanzibar")) == (
        1,
        [record],
        [public],
    )
    assert [len(find_ids(approver, search=text)) for text in ("appendectomy", "quackenbush")] == [1, 1]
    inbox = get_console(broker, "inbox", token)
    assert [(wait["top"], wait["arguments"]) for wait in inbox["waits"]] == [(handle.id, {"doctor": "Quackenbush"})]
    content = read_index_content(broker)
    assert [word for word in (b"zanzibar", b"zebulon", b"appendectomy", b"quackenbush") if word in content] == [
        b"zanzibar"
    ]
    handle.cancel()


def test_a_task_that_becomes_sensitive_leaves_the_index_while_it_runs(broker, connect):
    network = connect(broker, token := broker.issue_token("student"))
    handle = network.start("office.study_record", {"topic": "Xerostomia"})

    def list_previews():
        return [row["preview"] for row in get_console(broker, "tasks", token, search="xerostomia")["tasks"]]

    assert list_previews() == ["topic: Xerostomia"]
    record_requested.set()
    wait_until(lambda: list_previews() == [None])
    wait_until(lambda: b"xerostomia" not in read_index_content(broker))
    handle.send_signal("note", "Yersinia")
    handle.cancel()
    export = run_cli("audit", "export", "--agent", "office", data=broker.data).stdout
    assert '"signal"' in export and "Yersinia" not in export


def test_the_content_of_files_is_not_indexed_and_displaces_no_argument(broker, connect):
    network = connect(broker, token := broker.issue_token("scanner"))
    receipts = [File(name=f"hotel{number}.pdf", content=b"private bytes" * 1000) for number in range(2)]
    arguments = {"receipts": receipts, "document": {"name": "memo", "content": "Reykjavik"}}
    task_id = run_call(network, "claims.attach_receipts", arguments)
    assert [find_ids(network, search=text) for text in ("hotel1", "reykjavik", "cHJpdmF0ZS")] == [[task_id]] * 2 + [[]]
    [row] = get_console(broker, "tasks", token)["tasks"]
    assert row["preview"] == "receipts: (hotel0.pdf, hotel1.pdf), document: (memo, Reykjavik)"


def test_a_total_without_a_stored_count_is_bounded(broker, connect, monkeypatch):
    monkeypatch.setattr("depute_broker.task_index.store.MAX_COUNTED_ROWS", 2)
    network = connect(broker, token := broker.issue_token("counter"))
    notes = ["bounded pair", "bounded pair", "bounded", "bounded"]
    task_ids = [run_call(network, "claims.file_claim", {"note": note}) for note in notes]
    filters = [{"search": "bounded"}, {"since": "1h"}, {"search": "pair"}, {}]
    pages = [get_console(broker, "tasks", token, **item) for item in filters]
    assert [(page["total"], page["exceedsTotal"]) for page in pages] == [(2, True), (2, True), (2, False), (4, False)]
    assert [row["id"] for row in pages[0]["tasks"]] == task_ids[::-1]


def test_console_pages_in_both_directions_with_totals_and_previews(broker, connect):
    network = connect(broker, token := broker.issue_token("pager"))
    task_ids = [run_call(network, "office.submit", {"note": f"paged {number}"}) for number in range(5)][::-1]
    pages = [get_console(broker, "tasks", search="paged", rootsOnly="true", pageSize=2)]
    for direction in ("next", "next", "previous", "previous"):
        page_token = pages[-1][direction]
        pages.append(get_console(broker, "tasks", search="paged", rootsOnly="true", pageSize=2, pageToken=page_token))
    expected_ids = [task_ids[start : start + 2] for start in (0, 2, 4, 2, 0)]
    assert [[row["id"] for row in page["tasks"]] for page in pages] == expected_ids
    assert {(page["total"], page["complete"]) for page in pages} == {(5, True)}
    assert (pages[0]["previous"], pages[2]["next"], pages[4]["previous"]) == (None, None, None)
    assert pages[0]["tasks"][0]["preview"] == "note: paged 4"
    assert get_console(broker, "tasks", search="paged")["total"] == 10
    edges = {(edge["caller"], edge["agent"], edge["calls"]) for edge in get_console(broker, "edges", token)["edges"]}
    assert edges == {("person:pager", "office", 5), ("agent:office", "claims", 5)}


def test_inbox_has_the_oldest_waits_and_counts_all(broker, connect, monkeypatch):
    monkeypatch.setattr("depute_broker.console.inbox._MAX_WAITS", 2)
    network, handles = connect(broker, token := broker.issue_token("payer")), []
    for _ in range(3):
        handles.append(handle := network.start("office.settle"))
        with pytest.raises(NeedsPerson):
            handle.wait()
    for inbox in (get_console(broker, "inbox", token), get_console(broker, "inbox")):
        assert [wait["top"] for wait in inbox["waits"]] == [handle.id for handle in handles[:2]]
        assert (inbox["total"], inbox["more"], inbox["complete"]) == (3, True, True)
    for handle in handles:
        handle.cancel()


def test_unknown_outcome_is_in_the_inbox_and_its_filter_until_cleared(broker, connect):
    network = connect(broker)
    handle = network.start("claims.wire_money")
    wait_until(wire_started.is_set)
    handle.cancel()
    pages = get_console(broker, "tasks", unknownOnly="true"), get_console(broker, "inbox")["unknownOutcomes"]
    assert [([row["id"] for row in page["tasks"]], page["total"]) for page in pages] == [([handle.id], 1)] * 2
    assert get_console(broker, "tasks", blockedOnly="true")["total"] == 0
    network.clear(handle.id)
    assert get_console(broker, "tasks", unknownOnly="true")["total"] == 0


def test_command_applies_the_filters(broker, connect):
    root = run_call(connect(broker, broker.issue_token("typist")), "office.submit", {"note": "stapler"}, key="k1")
    options = ["--search", "stapler", "--skill", "submit", "--caller", "typist", "--key", "k1", "--roots"]
    output = run_cli("tasks", *options, "--since", "10 minutes ago", "--until", "today", "--json", data=broker.data)
    assert [task["id"] for task in json.loads(output.stdout)] == [root]
    assert "No task matches --until 2020-01-01." in run_cli("tasks", "--until", "2020-01-01", data=broker.data).stderr
    assert "Invalid --since: 'soon'" in run_cli("tasks", "--since", "soon", data=broker.data, status=2).stderr


def test_change_feed_is_refused_to_users(broker):
    assert broker.post({}, path="/agents/claims/task-changes").status_code == 403


def test_external_agents_tasks_are_indexed_and_leave_with_it(broker, connect):
    network = connect(broker)
    with run_fake_agent() as fake:
        fake.script["SendMessage"] = {"task": build_task("COMPLETED", "done")}
        registration = network.register(fake.url, name="partner")
        task_id = run_call(network, f"partner.{registration.skills[0]}", {"message": "outsourced"})
        assert find_ids(network, search="outsourced") == [task_id]
        network.unregister("partner")
    assert find_ids(network, search="outsourced") == []
    wait_until(lambda: b"outsourced" not in read_index_content(broker))


def test_stopped_agent_is_reported_and_its_tasks_stay_listed(tmp_path, connect):
    with serve_network([], tmp_path) as server:
        network = connect(server)
        with serve_agent(claims, tmp_path, broker=server.url):
            handle = network.start("claims.pay_doctor", {"doctor": "No"})
            wait_until(lambda: get_console(server, "inbox")["waits"])
        tasks, errors = network.tasks()
        assert ([task.id for task in tasks], list(errors)) == ([handle.id], ["claims"])
        inbox = get_console(server, "inbox")
        assert (inbox["waits"], inbox["total"], inbox["gapKinds"]) == ([], 1, {"claims": "down"})
        assert [row["id"] for row in inbox["unreadable"]] == [handle.id]
        with serve_agent(claims, tmp_path, broker=server.url):
            assert find_ids(network) == [handle.id]


def test_expired_tasks_leave_the_index_and_their_text_is_erased(tmp_path, connect):
    with serve_network([claims], tmp_path, retention=1) as server:
        network = connect(server)
        task_id = run_call(network, "claims.file_claim", {"note": "ephemeral"})
        assert find_ids(network, search="ephemeral") == [task_id]
        wait_until(lambda: b"ephemeral" not in read_index_content(server))
        assert get_console(server, "tasks")["total"] == 0


def test_lost_index_is_rebuilt_and_a_backlog_hides_no_new_call(tmp_path, monkeypatch):
    with serve_network([claims], tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as network:
        task_ids = [run_call(network, "claims.file_claim", {"note": "kept"}) for _ in range(9)][::-1]
        assert find_ids(network) == task_ids
    if url := Databases.get_url(tmp_path):
        Databases.server.run_sql("DROP TABLE depute_broker.task_index_rows", url)
    else:
        (tmp_path / "broker" / "task-index.db").write_bytes(b"not a database" * 100)
    monkeypatch.setattr("depute.engine.task_catalog._BATCH_SIZE", 2)
    monkeypatch.setattr("depute.engine.task_catalog._RECENT_TASK_COUNT", 1)
    monkeypatch.setattr("depute_broker.service._INDEX_INTERVAL_SECONDS", 3600)
    with serve_network([claims], tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as network:
        with monkeypatch.context() as patch:
            patch.setattr(indexer, "_MAX_AWAITED_BACKLOG", 3)
            page = get_console(server, "tasks")
        assert (page["tasks"][0]["id"], page["total"], page["gapKinds"]) == (task_ids[0], 3, {"claims": "behind"})
        assert find_ids(network, search="kept") == task_ids


@pytest.mark.sqlite_only
def test_index_follows_a_store_that_was_restored(tmp_path, connect):
    with serve_network([claims], tmp_path) as server:
        kept = run_call(connect(server), "claims.file_claim", {"note": "before"})
    shutil.copytree(tmp_path / "claims", tmp_path / "backup")
    with serve_network([claims], tmp_path) as server:
        run_call(network := connect(server), "claims.file_claim", {"note": "after"})
        assert len(find_ids(network)) == 2
    shutil.rmtree(tmp_path / "claims")
    (tmp_path / "backup").rename(tmp_path / "claims")
    with serve_network([claims], tmp_path) as server:
        assert find_ids(connect(server)) == [kept]
