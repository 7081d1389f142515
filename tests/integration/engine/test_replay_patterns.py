"""Common asyncio and data patterns compute the same value in a replay as in the first run."""

import asyncio
import io
import threading
from asyncio import as_completed
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from depute import Agent, Runtime, SyncNetwork
from support.ports import reserve_port
from support.servers import serve_network
from support.waiting import wait_until

agent = Agent("patterns", "Runs one pattern.")
patterns = {}
first_results = {}
run_counts = Counter()
BRANCH_COUNT = 12


def register_pattern(function):
    patterns[function.__name__] = function
    return function


@agent.skill(effect="idempotent", approval=False, description="Runs the pattern `name`.")
async def run_pattern(name: str, runtime: Runtime) -> str:
    run_counts[name] += 1
    result = repr(await patterns[name](runtime))
    first_results.setdefault(name, result)
    await runtime.ask_caller("Continue?")
    return result


async def allocate_number(runtime):
    return await runtime.state.change("number", lambda number: number + 1, default=0)


@register_pattern
async def iterate_as_completed(runtime):
    async def process_item(index):
        number = await allocate_number(runtime)
        return index, await runtime.step(str, number)

    return [await result for result in as_completed([process_item(index) for index in range(BRANCH_COUNT)])]


@register_pattern
async def iterate_finished_tasks(runtime):
    tasks = [asyncio.create_task(runtime.step(str, index)) for index in range(BRANCH_COUNT)]
    done, _ = await asyncio.wait(tasks)
    numbered = [(task.result(), await allocate_number(runtime)) for task in done]
    return numbered, [await result for result in as_completed(tasks)]


@register_pattern
async def change_large_collections(runtime):
    rows = [{"is_paid": False} for _ in range(300)]
    balances = dict.fromkeys(range(300), 0)

    def pay_row(index):
        rows[index]["is_paid"] = True
        balances[index] += 5

    for index in (1, 299):
        await runtime.step(pay_row, index)
    return [index for index, row in enumerate(rows) if row["is_paid"]], sum(balances.values())


@register_pattern
async def keep_references_into_changed_data(runtime):
    orders = [SimpleNamespace(id=index, lines=[]) for index in range(3)]

    def add_line(index):
        orders[index].lines.append({"price": index})

    for index, order in enumerate(orders):
        await runtime.step(add_line, index)
        order.is_done = True
    return orders


@register_pattern
async def add_attribute(runtime):
    order = SimpleNamespace(id=1)

    def add_receipt(order):
        order.receipt = "paid"

    await runtime.step(add_receipt, order)
    return order


@register_pattern
async def remove_and_reorder_members(runtime):
    data = {
        "list": [3, 1, 2],
        "deque": deque([1, 2], maxlen=2),
        "set": {1, 2},
        "ordered": OrderedDict(a=1, b=2, c=3),
        "tuple": ([], Counter("a")),
        "object": SimpleNamespace(a=1, b=2),
    }

    def change_members():
        data["list"].remove(3)
        data["deque"].append(3)
        data["set"] ^= {2, 3}
        del data["ordered"]["b"], data["object"].a
        data["ordered"].move_to_end("a")
        data["tuple"][0].append(1)
        data["tuple"][1].update("ab")

    await runtime.step(change_members)
    return data


@register_pattern
async def share_a_list_between_steps_and_branches(runtime):
    events, counts = [], Counter()

    async def process_item(index):
        await asyncio.sleep(index % 3 / 100)
        events.append(f"step {index}")
        counts["changes"] += 1

    async def run_branch(index):
        events.append(f"start {index}")
        await runtime.step(process_item, index)
        events.append(f"end {index}")

    await asyncio.gather(*map(run_branch, range(BRANCH_COUNT)))
    return events, counts


@register_pattern
async def keep_objects_that_steps_only_read(runtime):
    rows = []

    async def read_rows(index):
        await asyncio.sleep(index % 3 / 100)
        return bool(rows)

    async def run_branch(index):
        rows.append(row := {"index": index})
        await runtime.step(read_rows, index)
        row["is_done"] = True

    await asyncio.gather(*map(run_branch, range(BRANCH_COUNT)))
    return rows


@register_pattern
async def keep_references_to_moved_items(runtime):
    rows, done = [{"id": index, "tags": []} for index in (3, 1, 2)], []
    originals, tags = list(rows), rows[0]["tags"]

    def sort_and_move():
        rows.sort(key=lambda row: row["id"])
        rows[-1]["tags"].append("last")
        done.append({"row": rows.pop(0)})

    def rebuild_list():
        nonlocal rows
        rows = rows[::-1]

    await runtime.step(sort_and_move)
    await runtime.step(rebuild_list)
    for row in originals:
        row["is_seen"] = True
    tags.append("outside")
    return rows, done, originals


class Payroll:
    def __init__(self, runtime):
        self.runtime, self.lock = runtime, threading.Lock()
        self.paid, self.total, self.last_payee = [], 0, None

    def pay(self, payee):
        with self.lock:
            self.paid.append(payee)
            self.total += 5
            self.last_payee = payee


class Gateway:
    def __init__(self):
        self.lock, self.socket, self.is_connected = threading.Lock(), None, False

    def connect(self):
        self.socket, self.is_connected = threading.Lock(), True


class Invoice(BaseModel, extra="allow"):
    _receipt: str = ""


class Row:
    def __init__(self, index):
        self.index = index


@register_pattern
async def change_an_object_that_holds_resources(runtime):
    payroll = Payroll(runtime)
    for payee in ("ada", "bob"):
        await runtime.step(payroll.pay, payee)
    return payroll.paid, payroll.total, payroll.last_payee


@register_pattern
async def change_a_collection_that_holds_resources(runtime):
    job = {"lock": threading.Lock(), "paid": [], "payroll": Payroll(runtime)}
    await runtime.step(lambda: job["paid"].append("ada"))
    await runtime.step(lambda: job["payroll"].pay("bob"))
    return job["paid"], job["payroll"].paid


@register_pattern
async def open_a_resource_on_demand(runtime):
    gateway, locks = Gateway(), {}
    await runtime.step(gateway.connect)
    await runtime.step(lambda: locks.update(bank=threading.Lock()))
    if not gateway.is_connected:
        gateway.connect()
    return gateway.socket.locked(), locks.setdefault("bank", threading.Lock()).locked()


@register_pattern
async def collect_exceptions_and_resources(runtime):
    errors, responses, summary = [], [], SimpleNamespace()

    def send_request():
        errors.append(ValueError("declined"))
        responses.append(threading.Lock())
        summary.count = 1

    await runtime.step(send_request)
    return errors, len(responses), summary


@register_pattern
async def write_to_buffers(runtime):
    text, binary, array = io.StringIO(newline="\r\n"), io.BytesIO(b"header"), bytearray(b"old")

    def write_row():
        text.write("row\n")
        binary.write(b"\xff")
        array.reverse()

    for _ in range(3):
        await runtime.step(write_row)
    text.write("end")
    return text.getvalue(), binary.tell(), binary.getvalue(), array


@register_pattern
async def load_many_objects(runtime):
    rows = []
    await runtime.step(lambda: rows.extend(map(Row, range(10_100))))
    return sum(row.index for row in rows)


@register_pattern
async def assign_specialized_values(runtime):
    report = {}

    def build_report():
        report.update(counts=Counter("aab"), groups=defaultdict(list, a=[1]), recent=deque([1], maxlen=2))
        report["due"] = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))

    await runtime.step(build_report)
    return report


@register_pattern
async def add_one_object_to_two_collections(runtime):
    rows, index = [], {}

    def add_row():
        rows.append(row := {"id": 1})
        index.update(first=row, last=row)

    await runtime.step(add_row)
    rows[0]["is_paid"] = True
    return rows, index


@register_pattern
async def change_private_and_extra_fields(runtime):
    invoice = Invoice()

    def pay_invoice():
        invoice._receipt, invoice.note = "r1", "paid"

    await runtime.step(pay_invoice)
    return invoice._receipt, invoice.model_dump()


@register_pattern
async def keep_the_time_zone_of_a_result(runtime):
    def get_start_times() -> list[datetime]:
        return [datetime(2024, 3, 30, 12, tzinfo=ZoneInfo("Europe/Berlin"))]

    [start_time] = await runtime.step(get_start_times)
    assert (start_time + timedelta(days=1)).isoformat() == "2024-03-31T12:00:00+02:00"
    return start_time


@pytest.fixture(scope="module")
def handles(tmp_path_factory):
    """A task for each pattern, which waits at its question after a restart."""
    data_directory, port = tmp_path_factory.mktemp("data"), reserve_port()
    with serve_network([agent], data_directory, port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        started = {name: network.start("patterns.run_pattern", {"name": name}) for name in patterns}
        wait_until(lambda: all(handle.refresh().status.text == "Continue?" for handle in started.values()))
    with network, serve_network([agent], data_directory, port):
        yield started


@pytest.mark.parametrize("name", patterns)
def test_replay_computes_the_result_of_the_first_run(handles, name):
    handles[name].answer("yes")
    assert handles[name].wait(timeout=15) == first_results[name]
    assert run_counts[name] == 2
