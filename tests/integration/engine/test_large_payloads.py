"""A large payload is validated off the event loop with the same results, and is freed when its task is evicted."""

import gc
import threading
import weakref
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel

from depute import Agent
from depute.protocol.base import compute_digest, compute_digest_in_slices
from support.messages import build_send_params
from support.servers import serve_agent
from support.waiting import wait_until

desk, validator_threads, live_rows = Agent("desk", "Echoes rows."), set(), []
ROWS = [{"number": index, "note": "word " * 15} for index in range(12_000)]


def check_number(number):
    validator_threads.add(threading.current_thread().name)
    if number < 0:
        raise ValueError("the number is negative")
    return number


class Row(BaseModel):
    number: int
    note: str


class CheckedRow(Row):
    number: Annotated[int, AfterValidator(check_number)]

    def model_post_init(self, _):
        live_rows[:] = [weakref.ref(self)]


@desk.skill(effect="pure")
async def echo(rows: list[CheckedRow]) -> list[Row]:
    """Use to echo rows."""
    return [Row(number=row.number, note=row.note) for row in rows]


@desk.skill()
async def pay(row: CheckedRow) -> None:
    """Use to pay."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_agent(desk, tmp_path_factory.mktemp("desk")) as server:
        yield server


def test_large_rows_are_validated_off_the_event_loop(server):
    validator_threads.clear()
    task = server.call_rpc("SendMessage", build_send_params("echo", {"rows": ROWS}))["result"]["task"]
    assert [part["data"] for part in task["artifacts"][0]["parts"]] == [ROWS]
    assert validator_threads == {"depute-payload_0"}
    rejected = server.call_rpc("SendMessage", build_send_params("echo", {"rows": [*ROWS, {"number": -1, "note": ""}]}))
    assert "rows[12000].number" in rejected["error"]["message"]


def test_evicted_task_frees_its_arguments_without_the_garbage_collector(server):
    gc.disable()
    try:
        server.call_rpc("SendMessage", build_send_params("pay", {"row": ROWS[0]}))
        wait_until(lambda: live_rows[0]() is None, timeout=5)
    finally:
        gc.enable()


JSON = st.recursive(
    st.none()
    | st.integers()
    | st.text(max_size=3)
    | st.sampled_from([2000, 2001, 4000]).map(lambda size: [1.5] * size),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2) | st.integers(0, 1), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(JSON)
def test_digest_in_slices_equals_the_stored_digest(value):
    assert compute_digest_in_slices(value) == compute_digest(value)
