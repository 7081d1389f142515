"""Arguments are compared, and their keys checked, by the values that the skill receives."""

from collections import OrderedDict, defaultdict
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, StringConstraints, TypeAdapter, create_model

from depute import InvalidParams
from depute.protocol.canonical import compute_canonical_digest
from depute.protocol.tools import Tool
from depute.skills.schema import InputParser, generate_schema


class Card(BaseModel):
    kind: Literal["card"]
    fee: Decimal = Decimal("1.50")


class Wire(BaseModel):
    kind: Literal["wire"]
    fee: Decimal = Decimal(9)


class Payment(BaseModel):
    methods: list[Card | Wire] | None = None
    note: str | int | bool = ""


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ({}, {"methods": None, "note": ""}, True),
        ({"methods": [{"kind": "card"}]}, {"methods": [{"kind": "card", "fee": 1.5}]}, True),
        ({"methods": [{"kind": "wire"}]}, {"methods": [{"kind": "wire", "fee": 1.5}]}, False),
        ({"note": 1}, {"note": 1.0}, True),
        ({"note": 1}, {"note": "1"}, False),
        ({"note": 1}, {"note": True}, False),
        ({"note": 10**40}, {"note": 10**40 + 1}, False),
    ],
)
def test_calls_are_compared_by_value(first, second, is_equal):
    tool = Tool("bank", "pay", "Pays.", generate_schema(TypeAdapter(Payment), "validation"))
    assert (compute_canonical_digest(tool, first) == compute_canonical_digest(tool, second)) is is_equal


@pytest.mark.parametrize(
    ("annotation", "keys"),
    [
        (dict[int, int], ["1", "01"]),
        (dict[int, int] | None, ["1", "+1"]),
        (OrderedDict[int, int], ["1", "01"]),
        (defaultdict[int, int], ["1", "01"]),
        (dict[float, int], ["1", "1.0"]),
        (dict[Decimal, int], ["1.5", "1.50"]),
        (dict[UUID, int], ["a" * 32, "A" * 32]),
        (dict[Annotated[str, StringConstraints(to_lower=True)], int], ["a", "A"]),
    ],
)
def test_keys_that_convert_to_one_are_rejected(annotation, keys):
    adapter = TypeAdapter(list[create_model("Order", examples=annotation)])
    parser, valid = InputParser(adapter), [{"examples": {keys[0]: 1}}]
    [parsed], [expected] = parser.parse(valid, "Bad"), adapter.validate_python(valid)
    assert repr(parsed) == repr(expected)
    with pytest.raises(InvalidParams, match=r"examples.*Two keys are both read as"):
        parser.parse([{"examples": dict.fromkeys(keys, 1)}], "Bad")
