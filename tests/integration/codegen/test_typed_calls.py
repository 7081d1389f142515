"""Generated clients against running agents."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from depute import Agent, DeputeError, File, InvalidParams, RetryPolicy, Runtime, SkillError, SyncNetwork, TaskFailed
from depute.protocol.card_reader import parse_card
from depute.protocol.delegation import DELEGATION_URI
from depute.testing import running
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.generated_clients import import_client

pytestmark = pytest.mark.anyio


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Card(BaseModel):
    kind: Literal["card"]
    digits: str


class Invoice(BaseModel):
    kind: Literal["invoice"]
    due: date


class Order(BaseModel):
    id: UUID
    sender: str = Field(alias="from")
    price: Decimal
    size: Size
    created: datetime
    opens: time
    lead_time: timedelta
    payment: Card | Invoice
    position: tuple[int, Decimal]
    counts: dict[Size, int]
    label: File
    parts: list[Order] = []


class Options(BaseModel):
    note: str | None = "default"
    fee: Decimal = Decimal("0.50")
    tags: list[str] = []
    codes: list[int] = Field(default_factory=list)


class Reservation(BaseModel):
    id: str
    count: int


class Deposit(BaseModel):
    kind: Literal["deposit"] = "deposit"
    amount: int


class Withdrawal(BaseModel):
    kind: Literal["withdrawal", "payout"] = "withdrawal"
    amount: int
    note: str = ""


class Sale(BaseModel):
    amount: int


class Refund(BaseModel):
    amount: int
    reason: str | None = None
    code: int = 0


type Movement = Annotated[Deposit | Withdrawal, Field(discriminator="kind")]


stock = Agent("stock", "Keeps the stock.")
shop = Agent("shop", "Sells the stock.")
events = []
clients = None


@stock.skill(effect="pure")
def echo(order: Order) -> Order:
    """Return the order."""
    return order


@stock.skill(effect="pure")
def describe(note: str | None = "default", key: str = "", options: Options | None = None) -> str:
    """Describe the arguments."""
    return repr((note, key, options and options.model_dump(exclude_unset=True)))


@stock.skill(effect="pure")
def describe_entries(movements: list[Movement], entries: dict[str, Sale | Refund]) -> list[str]:
    """Describe the alternatives that were selected, and the fields that were sent."""
    return [f"{type(item).__name__} {sorted(item.model_fields_set)}" for item in (*movements, *entries.values())]


@stock.skill(effect="pure")
def list_entries() -> list[Sale | Refund]:
    """Return each alternative."""
    return [Sale(amount=1), Refund(amount=1)]


@stock.skill(effect="idempotent", approval=False)
def reserve(sku: str, count: int, runtime: Runtime) -> Reservation:
    """Reserve items."""
    events.append(sku)
    if sku == "flaky" and events.count(sku) == 1:
        raise SkillError("The warehouse is busy.")
    return Reservation(id=runtime.task_id, count=count)


@stock.skill(effect="idempotent", approval=False)
def release(reservation: str) -> None:
    """Release a reservation."""
    events.append(f"released {reservation}")


@stock.skill(effect="pure")
def copy_file(file: File, count: int = 1) -> list[File]:
    """Copy a file."""
    return [file] * count


@stock.skill(effect="pure")
async def list_days(count: int) -> AsyncIterator[date]:
    """Stream days."""
    for index in range(count):
        yield date(2027, 1, index + 1)


@stock.skill(effect="pure")
async def spell(word: str) -> AsyncIterator[str]:
    """Stream letters."""
    for letter in word:
        yield letter


@stock.skill(effect="pure")
def shout(message: str) -> str:
    """Shout a message."""
    return message.upper()


@shop.skill(effect="idempotent", approval=False)
async def sell(sku: str, runtime: Runtime) -> int:
    """Sell with retries."""
    client = clients.StockClient(runtime.with_options(retry=RetryPolicy(max_attempts=2, initial_interval=0.01)))
    return (await client.reserve(sku=sku, count=2)).count


@shop.skill(effect="idempotent", approval=False)
def sell_in_thread(sku: str, runtime: Runtime) -> int:
    """Sell from a plain function."""
    return clients.SyncStockClient(runtime).reserve(sku=sku, count=3).count


@shop.skill(effect="idempotent", approval=False)
async def misuse(mistake: str, runtime: Runtime) -> None:
    """Make a mistake."""
    client = clients.StockClient(runtime)
    if mistake == "key":
        client.with_options(key="a")
    elif mistake == "await":
        client.reserve(sku="forgotten", count=1)
    else:
        reservation = await runtime.step(lambda: client.reserve(sku="undone", count=1))
        runtime.add_compensation(client.release, reservation="first")
        runtime.add_compensation(client.release, reservation="second")
        raise SkillError(f"Cannot sell {reservation.count}.")


@pytest.fixture(scope="module", autouse=True)
def generate_clients(tmp_path_factory):
    global clients
    clients = import_client(stock.card(), tmp_path_factory.mktemp("clients"))


server = create_network_fixture([stock, shop])


@pytest.fixture
async def network(server):
    async with server.create_network() as network:
        yield network


def create_order(**fields):
    return clients.Order(
        id=UUID(int=7),
        from_="Ada",
        price=Decimal("12345678901234567890.10"),
        size="large",
        created=datetime(2027, 1, 9, 6, 30, 0, 123456),  # noqa: DTZ001
        opens=time(9, 30),
        lead_time=timedelta(days=2, microseconds=1),
        payment=clients.Invoice(kind="invoice", due=date(2027, 2, 1)),
        position=(2**60, Decimal("0.0")),
        counts={"small": 1},
        label=File(name="label.bin", content=b"\xff\xfe\x00"),
        **fields,
    )


async def test_values_round_trip_and_a_result_is_a_valid_argument(network):
    client, order = clients.StockClient(network), create_order(parts=[create_order()])
    result = await client.echo(order=await client.echo(order=order))
    assert result.model_dump() == order.model_dump()
    assert repr(result) == repr(order)


async def test_files_streams_and_none_have_their_types(network):
    client, file = clients.StockClient(network), File(name="a.bin", content=b"\xff")
    assert await client.copy_file(file=file) == [file]
    assert await client.copy_file(file=file, count=0) == []
    assert await client.list_days(count=1) == [date(2027, 1, 1)]
    assert await client.spell(word="abc") == "abc"
    assert await client.release(reservation="none") is None


async def test_an_omitted_value_is_not_sent_and_none_is(network):
    client = clients.StockClient(network)
    assert await client.describe() == repr(("default", "", None))
    assert await client.describe(note=None) == repr((None, "", None))
    options = clients.Options(codes=None)  # the schema does not allow null for it
    assert options.fee == Decimal("0.50")
    assert await client.describe(options=options) == repr(("default", "", {}))
    options.note = None
    options.tags.append("new")
    assert await client.describe(options=options) == repr(("default", "", {"note": None, "tags": ["new"]}))


async def test_a_default_that_selects_an_alternative_of_a_union_is_sent(network):
    client = clients.StockClient(network)
    sale, refund = await client.list_entries()
    assert (type(sale), type(refund)) == (clients.Sale, clients.Refund)
    assert await client.describe_entries(
        movements=[clients.Deposit(amount=1), clients.Withdrawal(amount=1)],
        entries={"a": sale, "b": clients.Refund(amount=1), "c": clients.Refund(amount=1, code=2)},
    ) == [
        "Deposit ['amount', 'kind']",
        "Withdrawal ['amount', 'kind']",
        "Sale ['amount']",
        "Refund ['amount', 'reason']",
        "Refund ['amount', 'code']",
    ]


async def test_the_agent_validates_the_arguments(network):
    with pytest.raises(InvalidParams, match="count"):
        await clients.StockClient(network).reserve(sku="a", count="1")


async def test_options_do_not_collide_with_arguments_and_a_key_matches_a_plain_call(network):
    client = clients.StockClient(network)
    assert await client.with_options(key="option").describe(key="argument") == repr(("default", "argument", None))
    plain = await network.call("stock.reserve", {"sku": "keyed", "count": 1}, key="order-1")
    assert (await client.with_options(key="order-1").reserve(sku="keyed", count=1)).id == plain["id"]
    assert (await client.reserve(sku="keyed", count=1)).id != plain["id"]


async def test_a_starter_returns_a_typed_handle(network):
    starter = clients.StockStarter(network).with_options(start_at=datetime.now(UTC))
    handle = await starter.reserve(sku="started", count=4)
    assert await handle.wait() == clients.Reservation(id=handle.id, count=4)


def test_the_sync_classes_use_a_sync_network(server):
    with SyncNetwork(server.url, token=server.local_token) as network:
        handle = clients.SyncStockStarter(network).with_options(key="sync").reserve(sku="sync", count=5)
        result = clients.SyncStockClient(network).with_options(key="sync", timeout=30).reserve(sku="sync", count=5)
        assert result == handle.wait() == clients.Reservation(id=handle.id, count=5)
        with pytest.raises(TypeError, match="StockClient takes a Network or a Runtime, not a SyncNetwork"):
            clients.StockClient(network)


async def test_a_runtime_works_with_options_and_from_a_plain_function(network):
    assert await network.call("shop.sell", {"sku": "flaky"}) == 2
    assert events.count("flaky") == 2
    assert await network.call("shop.sell_in_thread", {"sku": "thread"}) == 3


@pytest.mark.parametrize(("mistake", "message"), [("key", "has no option key"), ("await", "without awaiting it")])
async def test_a_mistake_with_a_runtime_fails_the_task(network, mistake, message):
    with pytest.raises(TaskFailed, match=message):
        await network.call("shop.misuse", {"mistake": mistake})


async def test_a_method_works_in_a_step_and_as_a_compensation(network):
    with pytest.raises(TaskFailed, match="Cannot sell 1"):
        await network.call("shop.misuse", {"mistake": "sale"})
    assert events[-3:] == ["undone", "released second", "released first"]


def test_tools_see_a_delegating_skill_and_a_coroutine_function():
    agent = Agent("waiter", "Waits.")
    agent.skill(effect="idempotent")(sell)
    [skill] = agent.card().get_extension_params(DELEGATION_URI)["skills"]
    assert skill["waits"]
    assert inspect.iscoroutinefunction(clients.StockClient.reserve)
    assert not inspect.iscoroutinefunction(clients.SyncStockClient.reserve)


async def test_an_older_client_keeps_the_new_fields_of_a_result(network, tmp_path):
    class Reservation(BaseModel):
        id: str

    older = Agent("warehouse", "An earlier version, under another name.")

    @older.skill(effect="idempotent")
    def reserve(sku: str, count: int) -> Reservation:
        """Reserve items."""

    client = import_client(older.card(), tmp_path).WarehouseClient(network, agent="stock")
    assert (await client.reserve(sku="older", count=6)).model_extra == {"count": 6}
    with pytest.raises(DeputeError, match=r"no skill stock\.gone"):
        await client.with_options(skill="stock.gone").reserve(sku="older", count=6)


async def test_a_skill_without_a_schema_takes_a_message(network, tmp_path):
    module = import_client(parse_card({"name": "stock", "skills": [{"id": "shout"}]}), tmp_path)
    assert await module.StockClient(network).shout("hello") == "HELLO"


async def test_a_journal_of_plain_delegations_replays_under_the_client():
    deploy, is_typed = Agent("deploy", "Changes its code."), False

    @deploy.skill(effect="idempotent", approval=False)
    async def run(runtime: Runtime) -> list[str]:
        """Delegate, and wait for the deploy."""
        if is_typed:
            client = clients.StockClient(runtime)
            reservation, text = await asyncio.gather(
                client.reserve(count=1, sku="deploy"), client.describe(options=clients.Options(fee=Decimal("1.10")))
            )
        else:
            reservation, text = await asyncio.gather(
                runtime.delegate("stock.reserve", {"sku": "deploy", "count": 1}),
                runtime.delegate("stock.describe", {"options": {"fee": Decimal("1.10")}}),
            )
        await runtime.ask_caller("Deployed?")
        return [type(reservation).__name__, text]

    async with running(stock, deploy, drain=0.01) as network:
        handle = await network.start("deploy.run")
        async for _ in handle.stream():
            pass
        is_typed = True
        await network.restart()
        await handle.answer("yes")
        assert await handle.wait(timeout=30) == ["Reservation", repr(("default", "", {"fee": Decimal("1.10")}))]
    assert events.count("deploy") == 1


def test_the_network_and_a_card_file_give_the_same_module(server, tmp_path):
    (tmp_path / "stock").mkdir()  # a bare word is still an agent's name
    (tmp_path / "card.json").write_bytes(stock.card("https://stock.example").to_json())

    def generate(*arguments, status=0):
        return run_cli("generate", *arguments, "--output", "clients", cwd=tmp_path, data=server.data, status=status)

    assert generate().stdout.split() == ["clients/shop.py", "clients/stock.py"]
    for source in ("stock", "card.json", f"{server.url}/agents/stock"):
        generate(source, "--check")
    (tmp_path / "clients/removed.py").write_text((tmp_path / "clients/shop.py").read_text())
    assert "removed.py: its agent is not in the network" in generate("--check", status=1).stderr
    assert "Did you mean stock" in generate("stok", status=2).stderr
