"""Every value round-trips unchanged, or is rejected with its field path and the cause."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address, IPv6Network
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AnyUrl,
    AwareDatetime,
    Base64Bytes,
    BaseModel,
    Field,
    PlainSerializer,
    SecretStr,
    TypeAdapter,
    computed_field,
    create_model,
    field_serializer,
    model_serializer,
)

from depute import Agent, Artifact, File, InvalidParams, OutcomeUnknown, Part, Runtime, TaskFailed
from depute.protocol.tools import extract_tools
from depute.testing import running


class Color(Enum):
    RED = "red"
    BLUE = "blue"


class Point(NamedTuple):
    x: float | None
    y: int = 0


@dataclass
class Sample:
    mean: float | None


class Row(TypedDict):
    mean: float | None


class Summary(BaseModel, frozen=True):
    mean: float | None


class Open(BaseModel, extra="allow"):
    pass


class Ratio(BaseModel):
    @computed_field
    def mean(self) -> float | None:
        return math.nan


class Compact(BaseModel):
    note: str | None
    created: date

    @field_serializer("created")
    def serialize_ordinal(self, value):
        return value.toordinal()


class Sparse(BaseModel):
    note: str | None
    mean: float

    @model_serializer(mode="wrap")
    def omit_absent(self, serialize):
        return {name: value for name, value in serialize(self).items() if value is not None and value == value}


class Priority(IntEnum):
    LOW = 1
    HIGH = 2


def reject_with_secret(value):
    raise ValueError("the password is plum")


OFFSETS = st.timedeltas(timedelta(hours=-23), timedelta(hours=23)).map(lambda delta: timedelta(0, delta.seconds // 2))
TIMEZONES = st.builds(timezone, OFFSETS | st.sampled_from([timedelta(0), timedelta(hours=-3.5)]))
FLOATS = st.floats() | st.sampled_from([math.nan, math.inf, None])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
TYPES = {
    "integer": (int, st.integers()),
    "float": (float | None, FLOATS),
    "text": (str, st.text(st.characters())),
    "decimal": (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    "fraction": (Fraction, st.fractions()),
    "date": (date, st.dates()),
    "datetime": (datetime, st.datetimes(timezones=st.none() | TIMEZONES)),
    "aware": (AwareDatetime, st.datetimes(timezones=TIMEZONES)),
    "time": (time, st.times(timezones=st.none() | TIMEZONES)),
    "timedelta": (timedelta, st.timedeltas(timedelta(days=-99_999), timedelta(days=99_999))),
    "uuid": (UUID, st.uuids()),
    "enum": (Color | Literal[1], st.sampled_from([*Color, 1])),
    "address": (IPv4Address | IPv6Address, st.ip_addresses() | st.just(IPv6Address("fe80::1%eth0"))),
    "network": (IPv6Network, st.ip_addresses(v=6).map(IPv6Network)),
    "url": (AnyUrl, st.text("a|^{é ").map(lambda query: AnyUrl(f"https://example.com/?{query}"))),
    "path": (PurePosixPath, st.text("a/.é").map(PurePosixPath)),
    "pattern": (re.Pattern, st.builds(re.compile, st.sampled_from(["a", "(?i)a"]), st.sampled_from([0, re.I, re.S]))),
    "base64": (Base64Bytes, st.binary()),
    "tuple": (tuple[int, float | None], st.tuples(st.integers(), FLOATS)),
    "set": (set[float | None], st.sets(FLOATS, max_size=3)),
    "deque": (deque[float | None], st.lists(FLOATS, max_size=3).map(deque)),
    "sequence": (Sequence[date], st.lists(st.dates(), max_size=3)),
    "mapping": (dict[int, float | None], st.dictionaries(st.integers(), FLOATS, max_size=3)),
    "enum_keys": (dict[Priority, int], st.dictionaries(st.sampled_from(Priority), st.integers())),
    "named_tuple": (Point, st.builds(Point, FLOATS)),
    "dataclass": (Sample, st.builds(Sample, FLOATS)),
    "typed_dict": (Row, st.fixed_dictionaries({"mean": FLOATS})),
    "models": (frozenset[Summary], st.frozensets(st.builds(Summary, mean=FLOATS), max_size=2)),
    "any": (Any, JSON),
}
MODELS = {name: create_model(name, value=(annotation, ...)) for name, (annotation, _) in TYPES.items()}
UNREPRESENTABLE = re.compile(r"\bnan\b|\binf\b|\\ud[89a-f]|re\.(IGNORECASE|DOTALL)|timezone\(datetime")
REJECTED_RESULTS = {
    "iterator": (Iterable[float | None], iter([math.nan]), "JSON"),
    "computed": (Ratio, Ratio(), "mean: JSON has no number nan"),
    "model_in_any": (Any, {"rows": [Summary(mean=math.inf)]}, r"rows\[0\]\.mean: JSON has no number inf"),
    "extra_field": (Open, Open(mean=math.nan), "mean: JSON has no number nan"),
    "colliding_keys": (Any, {"totals": {1: "a", "1": "b"}}, "totals: two keys are equal"),
    "secret": (dict[str, Any], {"token": SecretStr("plum")}, "token: a secret"),
    "bytes": (Any, {"body": b"plum"}, "body: bytes have no JSON form"),
    "bytes_in_model": (Any, Open(body=[b"plum"]), r"body\[0\]: bytes have no JSON form"),
    "raw_base64": (Base64Bytes, b"\xff", "return it encoded"),
    "raw_base64_item": (dict[str, Base64Bytes], {"scan": b"pl um"}, "scan: .*return it encoded"),
    "object": (Any, {"lock": object()}, "lock: the type object has no JSON form"),
    "wrong_type": (Row, {"mean": "plum"}, "mean: Input should be a valid number"),
    "unvalidated": (Summary, Summary.model_construct(mean="plum"), "mean: The value is not of type"),
    "validator": (dict[str, Annotated[int, AfterValidator(reject_with_secret)]], {"total": 1}, "total: A validator"),
    "artifact": (Artifact, Artifact(artifact_id="a", parts=[Part(data={"mean": math.nan})]), "mean: JSON has no"),
}
FILE_DATA = {"name": None, "mediaType": None, "content": "/w==", "url": None}
SERIALIZED_RESULTS = {
    "field_serializer": (Compact, Compact(note=None, created=date(1, 1, 2)), {"note": None, "created": 2}),
    "model_serializer": (Sparse, Sparse(note=None, mean=math.nan), {}),
    "annotated": (Annotated[date, PlainSerializer(lambda value: value.year)], date(2026, 1, 1), 2026),
    "encoded_base64": (list[Base64Bytes], [b"/w==", "/w=="], ["/w==", "/w=="]),
    "masked_text": (Annotated[str, PlainSerializer(lambda value: value[-2:])], "1234", "34"),
    "file_in_any": (dict[str, Any], {"scan": File(content=b"\xff")}, {"scan": FILE_DATA}),
    "word_pattern": (list[Annotated[str, Field(pattern=r"^\w+$")]], ["José"], ["José"]),
}
PATTERNS = {
    "ignorecase": (re.compile("^[a-z]{3}$", re.IGNORECASE), "EUR", "12"),
    "multiline": (re.compile("^b$", re.MULTILINE), "b\nc", "bc"),
    "dotall": (re.compile("^a.b$", re.DOTALL), "a\nb", "ab"),
    "verbose": (re.compile("^a b $  # a comment (", re.VERBOSE), "ab", "a b"),
    "ascii": (re.compile(r"^\W$", re.ASCII), "é", "e"),
    "unicode": (re.compile(r"^\w$"), "é", "-"),
    "inline": ("(?i)^eur$", "EUR", "usd"),
}
skill_io = {}


def create_echo(annotation):
    def echo(value: annotation) -> annotation:
        skill_io["received"] = value
        return value

    return echo


def create_getter(annotation):
    def get_value() -> annotation:
        return skill_io["value"]

    return get_value


async def pass_to_runtime(method: str, runtime: Runtime) -> None:
    value = {"summary": Summary(mean=math.nan)}
    if method == "write":
        runtime.write(value)
    else:
        await (runtime.state.update(value) if method == "state" else runtime.store.put("a", "b", value))


async def get_context(runtime: Runtime) -> Any:
    await runtime.store.put("contexts", "last", runtime.context)
    return [runtime.context, Open(context=runtime.context), await runtime.store.get("contexts", "last")]


def stream_summaries() -> Iterator[Summary]:
    yield Summary(mean=math.nan)


@pytest.fixture(scope="module")
def agent():
    agent = Agent("values", "Returns values.")
    functions = {
        "pass_to_runtime": pass_to_runtime,
        "stream_summaries": stream_summaries,
        "get_context": get_context,
        "echo_period": create_echo(datetime | str),
    }
    for name, (annotation, *_) in (TYPES | REJECTED_RESULTS | SERIALIZED_RESULTS).items():
        functions[f"get_{name}"] = create_getter(annotation)
    for name, model in MODELS.items():
        functions |= {f"get_model_{name}": create_getter(model), f"echo_{name}": create_echo(model)}
    for name, (pattern, *_) in PATTERNS.items():
        functions[f"match_{name}"] = create_echo(list[Annotated[str, Field(pattern=pattern)]])
    for name, function in functions.items():
        agent.skill(function, name=name, description="Returns a value.", effect="idempotent", approval=False)
    return agent


@pytest.fixture(scope="module")
def network(agent):
    with running(agent) as network:
        yield network


@pytest.fixture(scope="module")
def output_schemas(agent):
    return {tool.skill: tool.output_schema for tool in extract_tools(agent.card())}


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_value_round_trips_or_is_rejected_with_its_field_path(network, output_schemas, name, data):
    annotation, strategy = TYPES[name]
    value = data.draw(strategy)
    model = MODELS[name].model_construct(value=value)
    may_be_rejected = UNREPRESENTABLE.search(repr(value))
    results = [(f"get_model_{name}", MODELS[name], model), (f"get_{name}", annotation, value)]
    for skill, declared, skill_io["value"] in results[: 1 if name == "base64" else 2]:
        try:
            result = network.call(f"values.{skill}")
        except TaskFailed as error:
            assert may_be_rejected and re.search("JSON has no|no JSON form|UTC offset|flags", error.reason)
            assert skill == f"get_{name}" or "declares: value" in error.reason
        else:
            assert TypeAdapter(declared).validate_python(result) == skill_io["value"]
            assert jsonschema_rs.is_valid(output_schemas[skill], result, validate_formats=True)
    try:
        network.call(f"values.echo_{name}", {"value": model})
    except InvalidParams as error:
        assert may_be_rejected and "value.value" in str(error)
    else:
        assert skill_io["received"] == model


@pytest.mark.parametrize("name", REJECTED_RESULTS)
def test_a_rejected_result_reports_the_field_and_the_cause_but_not_the_value(network, name):
    _, skill_io["value"], expected = REJECTED_RESULTS[name]
    with pytest.raises(TaskFailed, match=expected) as failure:
        network.call(f"values.get_{name}")
    assert "plum" not in str(failure.value)


@pytest.mark.parametrize("name", SERIALIZED_RESULTS)
def test_a_serialized_result_matches_its_published_schema(network, output_schemas, name):
    _, skill_io["value"], expected = SERIALIZED_RESULTS[name]
    assert network.call(f"values.get_{name}") == expected
    assert jsonschema_rs.is_valid(output_schemas[f"get_{name}"], expected)


@pytest.mark.parametrize("method", ["write", "state", "store"])
def test_the_runtime_rejects_a_lossy_value(network, method):
    with pytest.raises(TaskFailed, match=r"summary\.mean: JSON has no number nan"):
        network.call("values.pass_to_runtime", {"method": method})


def test_the_context_can_be_returned_and_stored(network):
    context = {"tenant": "north", "limits": {"daily": 1.5}}
    assert network.call("values.get_context", context=context) == [context, {"context": context}, context]


def test_bytes_in_an_untyped_field_of_an_argument_are_rejected(network):
    with pytest.raises(InvalidParams, match=r"value\.value: bytes have no JSON form"):
        network.call("values.echo_any", {"value": MODELS["any"](value=b"plum")})


def test_digits_are_not_read_as_a_unix_timestamp(network):
    with pytest.raises(InvalidParams, match="value: A number would be read as a Unix timestamp"):
        network.call("values.echo_period", {"value": "2024"})
    for text, expected in ("today", "today"), ("2024-03-14T09:00:00Z", datetime(2024, 3, 14, 9, tzinfo=UTC)):
        network.call("values.echo_period", {"value": text})
        assert skill_io["received"] == expected


def test_a_lossy_chunk_is_rejected(network):
    with pytest.raises(OutcomeUnknown, match="mean: JSON has no number nan"):
        network.call("values.stream_summaries")


@pytest.mark.parametrize("name", PATTERNS)
def test_regex_flags_apply_to_arguments_and_results(network, name):
    _, valid, invalid = PATTERNS[name]
    assert network.call(f"values.match_{name}", {"value": [valid]}) == [valid]
    with pytest.raises(InvalidParams, match=r"value\[0\]: String should match pattern"):
        network.call(f"values.match_{name}", {"value": [invalid]})
