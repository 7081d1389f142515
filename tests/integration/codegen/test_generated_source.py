"""Modules that are generated from awkward cards: what they send, and what type checkers make of them."""

import ast
import doctest
import inspect
import json
import os
import re
import socket
import subprocess
import sys
from datetime import date

import pytest

from depute import Network
from depute.codegen.module import generate_module
from depute.protocol.card_reader import parse_card
from depute.protocol.tools import SCHEMAS_URI
from depute.remote.messages import to_json_data
from depute.remote.results import get_type_adapter
from support.codegen_cards import (
    AWKWARD_NAMES,
    CODE_TEXTS,
    SCHEMA_CASES,
    STRING,
    build_document,
    build_names_document,
    build_object,
    build_schemas_document,
    build_text_document,
)
from support.generated_clients import import_client
from support.paths import ROOT

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]


class EchoNetwork(Network):
    """Records each call as it would be sent, and returns its arguments as the result."""

    def __init__(self):
        self.calls = []

    async def call(self, skill, arguments=None, *, returns=None):
        self.calls.append((skill, data := to_json_data(arguments, "The arguments")))
        return get_type_adapter(returns).validate_json(json.dumps(data), by_name=True)


def get_methods(client):
    return [getattr(client, name) for name in vars(type(client)) if not name.startswith("_")]


async def test_every_name_gets_its_own_method_argument_and_field(tmp_path):
    document = build_names_document()
    module = import_client(parse_card(document), tmp_path)
    client = module.SyncClient(network := EchoNetwork())
    for method in get_methods(client):
        await method()
    assert network.calls == [(f"sync.{skill['id']}", {}) for skill in document["skills"]]

    parameters = list(inspect.signature(client.echo).parameters)[: len(AWKWARD_NAMES)]
    result = await client.echo(**dict(zip(parameters, AWKWARD_NAMES, strict=True)))
    assert network.calls[-1][1] == {name: name for name in AWKWARD_NAMES}
    assert (result.a_b, result.class_, result.住所, result.json_, result.date) == (
        "a_b",
        "class_",
        "住所",
        "json",
        "date",
    )
    assert result.model_dump(exclude_unset=True) == network.calls[-1][1]
    assert result.model_extra == {}

    result = await client.echo(typed=[module.Decimal(date=date(2027, 1, 9), int=1)])
    assert result.typed[0].date == date(2027, 1, 9)


@pytest.mark.parametrize("text", CODE_TEXTS)
async def test_text_from_a_card_stays_data(tmp_path, text):
    module = import_client(card := parse_card(build_text_document(text)), tmp_path)
    source = inspect.getsource(module)
    nodes = list(ast.walk(ast.parse(source)))
    assert {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)} == {"Field", "self._send"}
    assert not [node for node in nodes if isinstance(node, ast.Raise | ast.Import | ast.JoinedStr)]
    assert "injected" not in source
    assert source.replace("\n", "").isprintable()
    assert not [test for test in doctest.DocTestFinder().find(module) if test.examples]

    [client_class] = [value for value in vars(module).values() if module.TypedClient in getattr(value, "__bases__", ())]
    echo, method = get_methods(client_class(network := EchoNetwork()))
    await method(choice=text, nested={"constant": text}, named=text)
    assert network.calls == [
        (f"{card.name}.{text.strip()}", {"choice": text, "nested": {"constant": text}, "named": text})
    ]
    assert (await echo()).model_dump() == {text: text, "choice": text, "mapping": {text: [text]}}


def test_references_to_other_documents_are_not_followed(tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(build_object({"secret": STRING})))
    with socket.create_server(("127.0.0.1", 0)) as server:
        references = [f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", path.as_uri(), str(path)]
        card = parse_card(build_document("references", {"echo": build_object({})}))
        # Set after parsing, which would remove them.
        for entry in card.get_extension_params(SCHEMAS_URI)["schemas"]:
            entry["schema"] = build_object({f"r{index}": {"$ref": text} for index, text in enumerate(references)})
        source = generate_module(card, card.name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "secret" not in source
    assert "r0: Any = OMITTED" in source


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return import_client(parse_card(build_schemas_document()), tmp_path_factory.mktemp("shapes"))


@pytest.mark.parametrize("name", SCHEMA_CASES)
async def test_a_valid_value_survives_a_result_and_an_argument(shapes, name):
    client, value = shapes.ShapesClient(network := EchoNetwork()), SCHEMA_CASES[name][1]
    result = await client.echo(**{name: value})
    await client.echo(**{name: getattr(result, name)})
    assert json.dumps(network.calls[-1][1]) == json.dumps({name: value})


async def test_values_and_defaults_have_their_python_types(shapes):
    day = date(2027, 1, 9)
    result = await shapes.ShapesClient(EchoNetwork()).echo(
        all_of={"id": 1, "day": day}, recursive_alias=[[day]], tuple_in_union=(day,), optional_union={"b": day}
    )
    assert (result.all_of.day, result.optional_union.b) == (day, day)
    assert (result.recursive_alias, result.tuple_in_union) == ([[day]], (day,))
    assert (result.wrong_default, result.wrong_date_default, result.list_default) == (None, None, [date(2027, 1, 1)])


async def test_an_input_schema_that_is_no_closed_object_can_be_satisfied(shapes):
    client = shapes.ShapesClient(network := EchoNetwork())
    await client.open(self_="a", self=shapes.OMITTED, other=1)
    await client.free_form(self=None)
    await client.either(shapes.B(b=date(2027, 1, 9)))
    assert [data for _, data in network.calls] == [{"self": "a", "other": 1}, {"self": None}, {"b": "2027-01-09"}]
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        client.no_arguments(other=1)


USAGE = """
from datetime import date
from decimal import Decimal
from typing import assert_type

from depute import Handle, Network, Runtime, SyncNetwork
from generated.ledger import LedgerClient, LedgerStarter, Payment, SyncLedgerClient, SyncLedgerStarter
from generated.shapes import B, ShapesClient


async def use(network: Network, sync_network: SyncNetwork, runtime: Runtime[int]) -> None:
    ledger = LedgerClient(runtime.with_options(timeout=1))
    assert_type(await ledger.paid_to(payee="Ada"), Decimal)
    assert_type(SyncLedgerClient(sync_network).with_options(key="a").daily_report(day=None), dict[str, Decimal])
    assert_type(SyncLedgerStarter(sync_network).paid_to(payee="Ada").wait(), Decimal)
    assert_type(await LedgerStarter(network).with_options(key="a").paid_to(payee="Ada"), Handle[Decimal])
    payment = await ledger.pay(claim_id="a", payee="Ada", amount=Decimal(1), currency="EUR", pay_on=date.max)
    assert_type(payment, Payment)
    await ledger.refund()  # attr-defined
    await ledger.paid_to()  # call-arg
    await ledger.paid_to(payee="Ada", curency="EUR")  # call-arg
    await ledger.paid_to(payee=1)  # arg-type
    await ledger.paid_to(payee="Ada", currency=None)  # arg-type
    await ShapesClient(network).echo(mixed_enum="2")  # arg-type
    ledger.paid_to(payee="Ada")  # unused-coroutine
    ledger.with_options(kye="a")  # call-arg
    print(payment.total)  # attr-defined
    _amount: str = payment.amount  # assignment
    B(b="2027-01-09")  # arg-type
    LedgerClient(sync_network)  # arg-type
    LedgerStarter(runtime)  # arg-type
"""

# No pydantic plugin, as in most projects. Following every import of Depute would take a minute.
MYPY_CONFIGURATION = """
[mypy]
strict = true
follow_imports = skip

[mypy-depute,depute.codegen.base,depute.client.handle,depute.client.network,depute.client.sync]
follow_imports = silent

[mypy-depute.engine.runtime,depute.engine.runtime_base,depute.skills.signature,depute.skills.delegating_client]
follow_imports = silent

[mypy-pydantic,pydantic.main,pydantic.fields,pydantic._internal._model_construction]
follow_imports = silent
"""


def test_strict_mypy_accepts_the_modules_and_reports_each_mistake(tmp_path):
    ledger = json.loads((ROOT / "agent_cards/ledger.json").read_bytes())
    documents = {"ledger": ledger, "names": build_names_document(), "shapes": build_schemas_document()}
    documents |= {f"text{index}": build_text_document(text) for index, text in enumerate(CODE_TEXTS)}
    (tmp_path / "generated").mkdir()
    (tmp_path / "generated/__init__.py").touch()
    for name, document in documents.items():
        card = parse_card(document)
        (tmp_path / f"generated/{name}.py").write_text(generate_module(card, card.name), encoding="utf-8")
    (tmp_path / "usage.py").write_text(USAGE)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIGURATION)
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "."]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    expected_errors = [
        (f"usage.py:{number}", line.partition("  # ")[2])
        for number, line in enumerate(USAGE.splitlines(), 1)
        if "  # " in line
    ]
    assert re.findall(r"^(\S+): error: .*\[([\w-]+)\]$", output, re.M) == expected_errors, output
