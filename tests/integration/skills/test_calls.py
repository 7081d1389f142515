"""Validation and serialization of arguments and results, through a real server."""

import asyncio
import functools
import io
import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices, BaseModel, Field, field_validator

from depute import Agent, File, InvalidParams, Network, Runtime, SkillError, SyncNetwork, TaskFailed, UnknownSkill
from depute.protocol.errors import InvalidAgentResponse
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import serve_agent, serve_network

pytestmark = pytest.mark.both_stores

agent = Agent("lab", "Does small things.")
pure_skill = agent.skill(effect="pure", description="A test skill.")
add_calls = []
barrier = threading.Barrier(3)


class Item(BaseModel):
    price: Decimal
    day: date

    @field_validator("day")
    @classmethod
    def validate_weekday(cls, day):
        if day.weekday() > 4:
            raise ValueError("not on a weekend")
        return day


class Tenant(BaseModel):
    name: str


@pure_skill
async def add(a: int, b: int = 0) -> int:
    add_calls.append((a, b))
    return a + b


@pure_skill
async def first(items: list[Item], spare: Item | None = None) -> Item:
    return items[0]


@pure_skill
async def echo(value: Any) -> Any:
    return value


@pure_skill
def uppercase_file(file: File) -> File:
    return File(name=file.name, media_type=file.media_type, content=file.content.upper())


@pure_skill
def create_files(count: int) -> list[File]:
    return [File(content=b"x")] * count


@pure_skill
def wait_at_barrier() -> int:
    return barrier.wait(20)


@pure_skill
async def spell(word: str) -> AsyncIterator[str]:
    for letter in word:
        yield letter


@pure_skill
def count(to: int) -> Iterator[int]:
    yield from range(to)


@pure_skill
async def fail(how: str) -> float:
    await asyncio.sleep(0.05)
    if how in ("text", "nan"):
        return {"text": "many", "nan": float("nan")}[how]
    raise {
        "openly": SkillError("No such payee."),
        "secretly": RuntimeError("the password is plum"),
        "exit": SystemExit(1),
        "cancel": asyncio.CancelledError(),
    }[how]


@pure_skill
def get_identity(runtime: Runtime[Tenant]) -> str:
    return f"{runtime.context.name} {runtime.caller.name}"


@agent.skill(effect="pure", args_schema={"properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]})
def get_type_name(n: int) -> str:
    """A test skill."""
    return type(n).__name__


@agent.skill(effect="pure", args_schema=Item)
def get_price(item: Item) -> Decimal:
    """A test skill."""
    return item.price


class Level(IntEnum):
    LOW = 1


@dataclass
class Branch:
    children: list[Branch]


class Doubler:
    def __call__(self, n: int) -> int:
        return 2 * n


def wrap_sync(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


agent.skill(Doubler(), name="double", effect="pure", description="A test skill.")
agent.skill(functools.partial(add, 40), name="add_40", effect="pure", description="A test skill.")
agent.skill(wrap_sync(spell), name="wrapped_spell", effect="pure", description="A test skill.")
agent.skill(wrap_sync(count), name="wrapped_count", effect="pure", description="A test skill.")


@pure_skill
def stream_prices() -> Iterator[Decimal]:
    yield from (Decimal("1.5"), Decimal("25"))


@pure_skill
def get_optional_files() -> list[File] | None:
    return [File(content=b"x")]


@pure_skill
def format_integers(level: Level, side: Literal[1, 2], either: int | str) -> str:
    return repr([level, side, either])


@pure_skill
def get_first_child(branch: Branch, runtime: Runtime | None = None) -> Branch:
    return branch.children[0] if runtime else branch


@pure_skill
def get_source(source: Annotated[str, Field(alias="from")]) -> str:
    return source


class Leg(BaseModel):
    start: str = Field(validation_alias="from")
    end: str = Field(validation_alias=AliasChoices("to", "until"), serialization_alias="last")
    seat: str = Field(serialization_alias="place")


class Trip(BaseModel):
    legs: list[Leg] = Field(validation_alias="route")


TRIP = Trip.model_validate({"route": [{"from": "a", "until": "b", "seat": "c"}]})


@pure_skill
def compare_trips(trips: dict[str, Trip]) -> bool:
    return trips == {"out": TRIP}


class Stop(BaseModel):
    town: str = Field(validation_alias="in")


@pure_skill
async def return_from_step(stop: Stop, runtime: Runtime) -> Stop:
    return await runtime.step(lambda: stop)


@pure_skill
def accept_dates(day: date, moment: datetime) -> None: ...


@pure_skill
async def consume(runtime: Runtime) -> list:
    return [await runtime.step(sum, (n for n in (1, 2))), await runtime.step(io.StringIO.read, io.StringIO("a\n"))]


@pure_skill
async def trigger_failure(how: str, runtime: Runtime) -> File:
    name = os.fsdecode(b"caf\xe9")  # contains a lone surrogate, so it cannot be encoded

    def raise_value_error():
        raise ValueError(name)

    if how == "abort":
        raise type("Abort", (BaseException,), {})
    if how != "file name":
        await asyncio.gather(runtime.step(sys.exit if how == "exit in a branch" else raise_value_error))
    return File(name=name, content=b"x")


server = create_agent_fixture(agent)


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network


def test_typed_arguments_and_results_round_trip(network):
    item = Item(price=Decimal("0.10"), day=date(2025, 1, 2))
    assert network.call("lab.first", {"items": [item]}, returns=Item) == item
    assert network.call("first", {"items": [item]}) == {"price": "0.10", "day": "2025-01-02"}
    assert network.call("lab.get_price", item, returns=Decimal) == Decimal("0.10")


def test_steps_and_approval_predicates_may_have_unresolvable_annotations(tmp_path):
    def double(number: Absent) -> int:  # noqa: F821
        return 2 * number

    def triple(number: int) -> Absent:  # noqa: F821
        return 3 * number

    def wrap_in_list(number: int) -> list[Absent]:  # noqa: F821
        return [number]

    def is_large(number: Absent) -> bool:  # noqa: F821
        return number > 100

    class Identity:
        def __call__(self, value):
            return value

    lazy = Agent("lazy", "Multiplies.")

    @lazy.skill(effect="idempotent", approval=is_large)
    async def multiply(number: int, runtime: Runtime) -> list[int]:
        """Multiplies by six."""
        for step in (double, triple, abs, int, Identity(), wrap_in_list):
            number = await runtime.step(step, number)
        return number

    with serve_agent(lazy, tmp_path), SyncNetwork(data=tmp_path) as network:
        assert network.call("multiply", {"number": 7}) == [42]


def test_skill_arguments_passed_as_keywords_raise_with_a_hint(network):
    with pytest.raises(TypeError, match=r"no option items.*one dict"):
        network.call("lab.first", items=[])


def test_the_client_accepts_a_sign_in_url_and_a_bearer_prefixed_token(server):
    with SyncNetwork(f"{server.url}/#/sign-in/abc", token=f"Bearer {server.local_token}\n") as network:
        assert network.call("lab.get_price", {"price": "1", "day": "2025-01-02"}) == "1"


def test_local_discovery_prefers_a_running_broker_to_a_standalone_agent(tmp_path):
    with serve_network([], tmp_path) as broker:
        with serve_agent(agent, tmp_path):
            assert Network(data=tmp_path).url == broker.url
        assert Network(data=tmp_path).url == broker.url
    with serve_agent(agent, tmp_path) as standalone_server:
        assert Network(data=tmp_path).url == standalone_server.url


def test_every_invalid_field_is_reported_and_the_skill_does_not_run(network):
    items = [{"price": "ten", "day": "2025-01-04", "colour": 1}, {"day": 7}]
    with pytest.raises(InvalidParams) as raised:
        network.call("lab.first", {"items": items, "spare": {"price": 1}, "extra": 1})
    assert set(raised.value.violations) == {
        *("items[0].price", "items[0].day", "items[0].colour", "items[1].price", "items[1].day", "spare.day", "extra")
    }
    assert raised.value.violations["items[0].day"] == "not on a weekend"
    add_calls.clear()
    for a in ("3", True, 3.5, None):
        with pytest.raises(InvalidParams, match="a: "):
            network.call("lab.add", {"a": a})
    assert not add_calls


def test_a_json_schema_is_enforced(network):
    assert network.call("lab.get_type_name", {"n": 3.0}) == "int"
    with pytest.raises(InvalidParams) as raised:
        network.call("lab.get_type_name", {"n": 6, "m": 1})
    assert set(raised.value.violations) == {"n", "m"}


def test_numbers_keep_their_precision_or_are_rejected(server, network):
    numbers = {"n": 3, "big": 9007199254740993, "huge": 10**30}
    response = server.call_rpc("SendMessage", build_send_params("echo", {"value": numbers}))
    assert repr(response["result"]["task"]["artifacts"][0]["parts"][0]["data"]) == repr(numbers)
    assert repr(network.call("lab.add", {"a": 3.0})) == "3"
    assert network.call("lab.add", {"a": 9007199254740993}) == 9007199254740993
    assert network.call("lab.get_price", {"price": 12.1, "day": "2025-01-02"}) == "12.1"
    with pytest.raises(InvalidParams, match="rounded"):
        network.call("lab.add", {"a": 9007199254740993.0})
    with pytest.raises(InvalidParams, match="rounded"):
        network.call("lab.get_price", {"price": 1234567890123456.78, "day": "2025-01-02"})
    with pytest.raises(InvalidParams, match="JSON"):
        network.call("lab.echo", {"value": float("nan")})


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(value=json_values)
def test_any_json_value_round_trips_and_is_stored_unchanged(network, value):
    handle = network.start("lab.echo", {"value": value})
    assert handle.wait() == network.attach(handle.id).result() == value


def test_file_arguments_and_results_round_trip(network):
    file = File(name="a.txt", media_type="text/plain", content=b"ab\xfb\xff")
    assert network.call("lab.uppercase_file", {"file": file}, returns=File) == file.model_copy(
        update={"content": b"AB\xfb\xff"}
    )
    for number in range(3):
        assert network.call("lab.create_files", {"count": number}, returns=list[File]) == [File(content=b"x")] * number


async def test_sync_skills_run_concurrently(server):
    async with server.create_network() as network:
        assert sorted(await asyncio.gather(*(network.call("lab.wait_at_barrier") for _ in range(3)))) == [0, 1, 2]


def test_generators_stream_their_result(server, network):
    assert [update.chunk for update in network.start("lab.spell", {"word": "abc"}).stream() if not update.state] == [
        *"abc"
    ]
    assert network.call("lab.spell", {"word": "abc"}) == "abc"
    assert [network.call("lab.count", {"to": to}) for to in (0, 1, 600)] == [[], [0], list(range(600))]


def test_streaming_and_blocking_calls_return_the_same_artifact(server):
    arguments = {"items": [{"price": "1.50", "day": "2025-01-02"}]}
    [artifact] = server.call_rpc("SendMessage", build_send_params("first", arguments))["result"]["task"]["artifacts"]
    events = server.collect_events("SendStreamingMessage", build_send_params("first", arguments))
    assert [next(iter(event)) for event in events] == ["task", "artifactUpdate", "statusUpdate"]
    assert events[1]["artifactUpdate"]["artifact"] == artifact
    assert artifact["parts"][0]["data"] == arguments["items"][0]


def test_only_skill_error_messages_are_exposed_to_the_caller(network, caplog):
    with pytest.raises(TaskFailed, match="No such payee"):
        network.call("lab.fail", {"how": "openly"})
    with pytest.raises(TaskFailed) as failure:
        network.call("lab.fail", {"how": "secretly"})
    assert "plum" not in failure.value.task.to_json().decode()
    assert failure.value.reason.rstrip(".").split()[-1] in caplog.text and "plum" in caplog.text


@pytest.mark.parametrize("how", ["text", "nan"])
def test_results_are_validated_against_the_return_type(network, how):
    with pytest.raises(TaskFailed, match="not what it declares"):
        network.call("lab.fail", {"how": how})


@pytest.mark.parametrize("how", ["secretly", "exit", "cancel"])
def test_a_background_task_failure_is_reported_to_subscribers_and_pollers(server, network, how):
    handle = network.start("lab.fail", {"how": how})
    assert [update.state.label for update in handle.stream()][-1] == "failed"
    assert server.call_rpc("GetTask", {"id": handle.id})["result"]["status"]["state"] == "TASK_STATE_FAILED"


def test_a_result_that_does_not_match_returns_raises_invalid_agent_response(network):
    with pytest.raises(InvalidAgentResponse, match="not a valid Item"):
        network.call("lab.add", {"a": 1}, returns=Item)


def test_an_unknown_skill_error_suggests_the_closest_name(network):
    with pytest.raises(UnknownSkill, match=r"Did you mean lab\.spell"):
        network.call("lab.spel")


def test_context_is_validated_against_its_type(network):
    assert network.call("lab.get_identity", context={"name": "acme"}) == "acme local"
    with pytest.raises(InvalidParams, match=r"Bad context.*name"):
        network.call("lab.get_identity")


def test_an_idempotency_key_identifies_one_task(network):
    add_calls.clear()
    assert network.start("lab.add", {"a": 1}, key="k").id == network.start("lab.add", {"a": 1}, key="k").id
    assert add_calls == [(1, 0)]
    with pytest.raises(InvalidParams, match="used before"):
        network.call("lab.add", {"a": 2}, key="k")


@pytest.mark.parametrize(
    ("skill", "arguments", "returns", "expected"),
    [
        ("double", {"n": 2}, None, 4),
        ("add_40", {"b": 2}, None, 42),
        ("wrapped_spell", {"word": "ab"}, None, "ab"),
        ("wrapped_count", {"to": 2}, None, [0, 1]),
        ("stream_prices", {}, None, ["1.5", "25"]),
        ("stream_prices", {}, list[Decimal], [Decimal("1.5"), Decimal("25")]),
        ("get_optional_files", {}, None, [File(content=b"x")]),
        ("get_optional_files", {}, list[File] | None, [File(content=b"x")]),
        ("format_integers", {"level": 1.0, "side": 2.0, "either": 3.0}, None, "[<Level.LOW: 1>, 2, 3]"),
        ("get_first_child", {"branch": Branch([Branch([])])}, Branch, Branch([])),
        ("get_source", {"from": "here"}, None, "here"),
        ("compare_trips", {"trips": {"out": TRIP}}, None, True),
        ("return_from_step", {"stop": Stop(**{"in": "a"})}, Stop, Stop(**{"in": "a"})),
        ("consume", {}, None, [3, "a\n"]),
    ],
)
def test_uncommon_callables_and_types_are_supported(network, skill, arguments, returns, expected):
    assert network.call(skill, arguments, returns=returns) == expected


def test_a_numeric_string_is_rejected_as_a_date(network):
    with pytest.raises(InvalidParams) as raised:
        network.call("lab.accept_dates", {"day": "1700006400", "moment": "86400"})
    assert set(raised.value.violations) == {"day", "moment"}


def test_extra_context_fields_are_accepted(network):
    assert network.call("lab.get_identity", context={"name": "acme", "locale": "de"}) == "acme local"


@pytest.mark.parametrize("how", ["abort", "exit in a branch", "error text", "file name"])
def test_a_base_exception_or_unencodable_text_fails_the_task_but_not_the_agent(network, how, caplog):
    caplog.set_level("CRITICAL", "depute")  # pytest-xdist cannot serialize a log record that contains a lone surrogate
    with pytest.raises(TaskFailed, match="cannot be stored" if how == "file name" else "internal error"):
        network.call("lab.trigger_failure", {"how": how}, timeout=20)
    assert network.call("lab.add", {"a": 1}) == 1
