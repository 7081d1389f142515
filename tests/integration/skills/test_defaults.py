"""Defaults are evaluated once, at admission, and then shown, hashed, stored and run."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypedDict
from uuid import UUID, uuid4

import pytest
from langchain.tools import tool
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, field_serializer, field_validator
from pydantic.json_schema import SkipJsonSchema

from depute import Agent, File, InvalidParams, NeedsPerson, Runtime, SyncNetwork, TaskRejected
from depute.protocol.delegation import get_task_info
from support.ports import reserve_port
from support.servers import serve_agent
from support.waiting import wait_until

SENTINEL = object()


class Line(BaseModel, frozen=True):
    sku: str
    quantity: int = 1
    line_id: UUID = Field(default_factory=uuid4, alias="lineId")


@dataclass
class Stamp:
    created: datetime = field(default_factory=lambda: datetime.now(UTC))


class Options(TypedDict):
    nonce: NotRequired[Annotated[UUID, Field(default_factory=uuid4)]]


class Size(NamedTuple):
    width: int
    height: int = 2


class Patch(BaseModel):
    name: str | None = None
    age: int = None
    request_id: str = Field(default_factory=lambda: uuid4().hex)
    api_key: SkipJsonSchema[str] = "plum"
    _reference: str = PrivateAttr()

    def model_post_init(self, _):
        self._reference = self.request_id

    @field_serializer("request_id")
    def mask(self, value) -> str:
        return "masked"


class Prefixed(BaseModel):
    token: str = Field(default_factory=lambda: uuid4().hex)

    @field_validator("token")
    @classmethod
    def add_prefix(cls, value):
        return f"prefix-{value}"


class Leaf(BaseModel):
    type: Literal["leaf"]
    default: Line = Field(default_factory=lambda: Line(sku="a"))


class Branch(BaseModel):
    type: Literal["branch"]
    children: list[Annotated[Leaf | Branch, Field(discriminator="type")]] = []
    created: Any = Field(default_factory=lambda: datetime.now(UTC))


@pytest.fixture
def deploy(tmp_path):
    """Serves a function as `bank.work`, in place of the previous one, on the same port and database."""
    port, servers = reserve_port(), []

    def deploy_function(function, **options):
        while servers:
            servers.pop().__exit__(None, None, None)
        agent = Agent("bank", "Pays.")
        agent.skill(function, name="work", description="Works.", **options)
        servers.append(serve_agent(agent, tmp_path, port))
        return servers[0].__enter__()

    yield deploy_function
    servers.pop().__exit__(None, None, None)


@pytest.fixture
def connect(tmp_path):
    return lambda: SyncNetwork(data=tmp_path)


def get_wait(handle):
    with pytest.raises(NeedsPerson) as raised:
        handle.wait(timeout=20)
    [wait] = raised.value.waits
    return wait


def wait_for_arguments(handle, expected):
    def has_arguments():
        handle.refresh()
        return [wait.arguments for wait in handle.waits] == [expected]

    wait_until(has_arguments)


def test_nested_and_factory_defaults_are_in_the_approval_request_and_survive_a_restart(deploy, connect):
    def order(
        lines: list[Line], stamp: Stamp, options: dict[str, Options], size: Size, fee: Decimal = Decimal("1.50")
    ) -> dict[str, Any]:
        return {"lines": lines, "stamp": stamp, "options": options, "size": size, "fee": fee}

    arguments = {"lines": [{"sku": "a"}, {"sku": "b", "quantity": 3}], "stamp": {}, "options": {"x": {}}, "size": [1]}
    deploy(order)
    with connect() as network:
        handle = network.start("work", arguments, key="order-1")
        displayed_arguments = get_wait(handle).arguments
        assert (
            displayed_arguments["fee"],
            displayed_arguments["size"],
            displayed_arguments["lines"][0]["quantity"],
        ) == ("1.50", [1, 2], 1)
        assert displayed_arguments["lines"][0]["lineId"] != displayed_arguments["lines"][1]["lineId"]
        assert network.start("work", arguments, key="order-1").id == handle.id
        deploy(order)
        handle.approve()
        assert handle.wait(timeout=20) == displayed_arguments


def test_defaults_follow_items_that_a_validator_reorders(deploy, connect):
    def sort_lines(lines):
        return sorted(lines, key=lambda line: line.sku)

    def order(lines: Annotated[list[Line], AfterValidator(sort_lines)]) -> list[Line]:
        return lines

    deploy(order)
    with connect() as network:
        handle = network.start("work", {"lines": [{"sku": "b"}, {"sku": "a", "quantity": 3}]})
        displayed_arguments = get_wait(handle).arguments["lines"]
        deploy(order)
        handle.approve()
        assert handle.wait(timeout=20) == displayed_arguments[::-1]


@pytest.mark.parametrize("restart", [False, True])
def test_a_default_does_not_count_as_set(deploy, connect, restart):
    def update(patch: Patch) -> list:
        return [patch.model_dump(exclude_unset=True), patch.request_id, patch._reference, patch.age]

    deploy(update, args_schema=Patch)
    with connect() as network:
        handle = network.start("work", {"name": None})
        displayed_arguments = get_wait(handle).arguments
        assert displayed_arguments.keys() == {"name", "age", "request_id"}
        if restart:
            deploy(update, args_schema=Patch)
        handle.approve()
        assert handle.wait(timeout=20) == [
            {"name": None},
            displayed_arguments["request_id"],
            displayed_arguments["request_id"],
            None,
        ]


def test_a_validator_does_not_transform_a_restored_default(deploy, connect):
    def get_token(request: Prefixed) -> str:
        return request.token

    deploy(get_token)
    with connect() as network:
        handle = network.start("work", {"request": {}})
        displayed_arguments = get_wait(handle).arguments
        deploy(get_token)
        handle.approve()
        assert handle.wait(timeout=20) == displayed_arguments["request"]["token"]


@pytest.mark.filterwarnings("ignore:Default value")
def test_a_deploy_does_not_change_unusual_defaults(deploy, connect):
    def old_skill(count: int = None, limit: float = math.inf, marker: Any = SENTINEL) -> str: ...  # noqa: RUF013

    def new_skill(count: int = 5, limit: float = 1.0, marker: Any = SENTINEL) -> str:
        return f"{count} {limit} {marker is SENTINEL}"

    deploy(old_skill)
    with connect() as network:
        handle = network.start("work", {})
        assert get_wait(handle).arguments == {"count": None, "limit": "Infinity"}
        deploy(new_skill)
        handle.approve()
        assert handle.wait(timeout=20) == "None inf True"


def test_a_parameter_that_args_schema_omits_is_not_in_the_approval_request(deploy, connect):
    def search(query: str, limit: int = 3, api_key: str = "plum") -> None: ...

    deploy(search, args_schema={"properties": {"query": {}, "limit": {}}, "required": ["query"]})
    with connect() as network:
        assert get_wait(network.start("work", {"query": "a"})).arguments == {"query": "a", "limit": 3}


def test_the_absent_fields_of_a_file_are_not_defaults(deploy, connect):
    def archive(scan: File) -> None: ...

    deploy(archive)
    with connect() as network:
        arguments = {"scan": {"content": "AAAA"}}
        assert get_wait(network.start("work", arguments)).arguments == arguments


def test_defaults_in_recursive_and_tagged_types_survive_a_restart(deploy, connect):
    def plant(tree: Branch) -> Branch:
        return tree

    deploy(plant)
    with connect() as network:
        arguments = {"type": "branch", "children": [{"type": "leaf"}, {"type": "branch"}]}
        handle = network.start("work", {"tree": arguments})
        displayed_arguments = get_wait(handle).arguments["tree"]
        deploy(plant)
        handle.approve()
        assert handle.wait(timeout=20) == displayed_arguments


def test_a_replay_without_approval_gets_the_same_defaults(deploy, connect):
    async def confirm(runtime: Runtime, order_id: UUID = Field(default_factory=uuid4)) -> str:  # noqa: B008
        await runtime.ask_caller(str(order_id))
        return str(order_id)

    deploy(confirm, effect="pure")
    with connect() as network:
        handle = network.start("work", {})
        question = get_wait(handle).text
        deploy(confirm, effect="pure")
        handle.answer("yes")
        assert handle.wait(timeout=20) == question


def test_a_langchain_tool_runs_with_the_approved_defaults(deploy, connect):
    @tool
    def order(line: Line, count: int = None) -> str:  # noqa: RUF013
        """Use to order."""
        return f"{line.line_id} {count}"

    deploy(order)
    with connect() as network:
        handle = network.start("work", {"line": {"sku": "a"}})
        displayed_arguments = get_wait(handle).arguments
        handle.approve()
        assert handle.wait(timeout=20) == f"{displayed_arguments['line']['lineId']} None"


def test_a_new_default_invalidates_the_pending_digest(deploy, connect):
    def old_skill(amount: int) -> str: ...

    def new_skill(amount: int, currency: str = "EUR") -> str:
        return f"{amount} {currency}"

    deploy(old_skill)
    with connect() as network:
        handle = network.start("work", {"amount": 5})
        stale_approval = get_wait(handle)
        deploy(new_skill)
        with pytest.raises(InvalidParams, match="digest"):
            handle.approve(stale_approval)
        wait_for_arguments(handle, {"amount": 5, "currency": "EUR"})
        handle.approve()
        assert handle.wait(timeout=20) == "5 EUR"


@pytest.mark.parametrize("granted", [True, False])
def test_a_new_default_needs_approval_before_a_replay(deploy, connect, granted):
    currencies = []

    async def old_skill(amount: int, runtime: Runtime) -> str:
        return await runtime.ask_caller("To whom?")

    async def new_skill(amount: int, runtime: Runtime, currency: str = "EUR") -> str:
        currencies.append(currency)
        return await runtime.ask_caller("To whom?")

    deploy(old_skill, effect="idempotent")
    with connect() as network:
        handle = network.start("work", {"amount": 5})
        handle.approve()
        assert get_wait(handle).kind == "question"
        for _ in range(2):  # the second restart finds the new approval pending
            deploy(new_skill, effect="idempotent")
            wait_for_arguments(handle, {"amount": 5, "currency": "EUR"})
        assert currencies == []
        if granted:
            handle.approve()
            assert get_wait(handle).kind == "question"
            handle.answer("Ada")
            assert handle.wait(timeout=20) == "Ada"
        else:
            handle.deny()
            with pytest.raises(TaskRejected, match="denied"):
                handle.wait(timeout=20)
        assert currencies == ["EUR"] * granted


def test_a_stored_default_that_the_new_type_rejects_blocks_the_task(deploy, connect):
    def old_skill(currency: str = "JPY") -> None: ...

    def new_skill(currency: Literal["EUR"] = "EUR") -> None: ...

    deploy(old_skill)
    with connect() as network:
        handle = network.start("work", {})
        get_wait(handle)
        deploy(new_skill)
        assert (
            "currency: Its type no longer accepts" in wait_until(lambda: get_task_info(handle.refresh()).blocked).reason
        )
        assert not handle.waits


def test_a_default_survives_its_parameter_becoming_required(deploy, connect):
    def old_skill(currency: str = "JPY") -> str: ...

    def new_skill(currency: str) -> str:
        return currency

    deploy(old_skill)
    with connect() as network:
        handle = network.start("work", {})
        get_wait(handle)
        deploy(new_skill)
        handle.approve()
        assert handle.wait(timeout=20) == "JPY"
