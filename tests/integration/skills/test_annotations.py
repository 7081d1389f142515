"""Aliases, type parameters and deferred annotations in a skill's signature."""

import inspect
from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from langchain.tools import InjectedState, ToolRuntime, tool
from langgraph.types import Command
from pydantic import BaseModel, Field

from depute import Agent, DefinitionError, File, InvalidParams, Message, Network, Part, Runtime, SyncNetwork
from depute.protocol.tools import extract_tools
from support.servers import serve_agent


class Shopper(BaseModel):
    name: str


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class UnresolvedModel(BaseModel):
    part: Absent  # noqa: F821


type Identity[T] = T
type ListOf[T] = list[T]
type Stream[T] = AsyncIterator[T]
type Swapped[A, B] = Runtime[B] | A
type ShopperRuntime = Runtime[Shopper]
type Text = str
type Count = Annotated[int, Field(gt=0, description="How many.")]
type CountStream = Stream[Count]
type FileAlias = File
type ShopperAlias = Shopper
type MessageOrText = Message | str
type Tree = int | Branches
type Branches = list[Tree]
type CatAlias = Cat
type UnresolvedAlias = Absent  # noqa: F821
type CommandAlias = Command
type ToolState = Annotated[dict, InjectedState]
type ShopperToolRuntime = ToolRuntime[Shopper]


def create_agent(function, **options):
    agent = Agent("shop", "Sells things.")
    agent.skill(function, name="work", description="Works.", effect="pure", **options)
    return agent


def create_tool(function, **options):
    [extracted_tool] = extract_tools(create_agent(function, **options).card())
    return extracted_tool


def create_echo(annotation):
    def echo(value: annotation) -> annotation:
        return value

    return echo


@pytest.mark.parametrize(
    ("alias", "target"),
    [
        (Text, str),
        (Count, Count.__value__),
        (ListOf[Text] | None, list[str] | None),
        (Identity[Decimal], Decimal),
        (MessageOrText, Message | str),
    ],
    ids=str,
)
def test_an_alias_has_the_same_schemas_as_its_target(alias, target):
    aliased, plain = create_tool(create_echo(alias)), create_tool(create_echo(target))
    assert (aliased.input_schema, aliased.output_schema) == (plain.input_schema, plain.output_schema)


@pytest.mark.parametrize(
    ("annotation", "valid_value", "invalid_value"),
    [
        (Tree, [1, [2, []]], [1, ["two"]]),
        (Annotated[CatAlias | Dog, Field(discriminator="kind")], {"kind": "cat"}, {"kind": "cow"}),
    ],
)
def test_an_alias_may_be_recursive_or_a_tagged_union_member(annotation, valid_value, invalid_value, tmp_path):
    with serve_agent(create_agent(create_echo(annotation)), tmp_path), SyncNetwork(data=tmp_path) as network:
        assert network.call("work", {"value": valid_value}) == valid_value
        with pytest.raises(InvalidParams):
            network.call("work", {"value": invalid_value})


@pytest.mark.parametrize(
    "annotation",
    [
        ShopperRuntime,
        Identity[ShopperRuntime],
        Swapped[None, Shopper],
        None | ShopperRuntime,
        Annotated[ShopperRuntime, "note"],
    ],
    ids=str,
)
def test_an_aliased_runtime_parameter_is_injected(annotation, tmp_path):
    def greet(runtime: annotation) -> str:
        return runtime.context.name

    with serve_agent(create_agent(greet), tmp_path), SyncNetwork(data=tmp_path) as network:
        assert network.call("work", {}, context={"name": "Ada"}) == "Ada"


def test_a_file_part_binds_to_an_aliased_file_parameter(tmp_path):
    def get_file_size(scans: ListOf[FileAlias], other: Identity[File] | None = None) -> int:
        return len(scans[0].content)

    message = {"messageId": "1", "role": "ROLE_USER", "parts": [Part(raw=b"four").to_dict()]}
    with serve_agent(create_agent(get_file_size), tmp_path) as server:
        [artifact] = server.call_rpc("SendMessage", {"message": message})["result"]["task"]["artifacts"]
    assert artifact["parts"][0]["data"] == 4


def test_an_aliased_stream_declares_its_item_schema():
    async def stream_aliased() -> CountStream:
        yield 1

    async def stream_plain() -> AsyncIterator[Count.__value__]:
        yield 1

    assert create_tool(stream_aliased).output_schema == create_tool(stream_plain).output_schema


def test_an_aliased_parameter_receives_the_args_schema_model(tmp_path):
    with (
        serve_agent(create_agent(create_echo(ShopperAlias), args_schema=Shopper), tmp_path),
        SyncNetwork(data=tmp_path) as network,
    ):
        assert network.call("work", {"name": "Ada"}, returns=ShopperAlias) == Shopper(name="Ada")


def test_a_type_parameter_resolves_to_its_bound():
    def get_first[T: int](items: ListOf[T]) -> T:
        return items[0]

    assert create_tool(get_first).input_schema["properties"]["items"] == {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize("annotation", [UnresolvedAlias, ListOf[UnresolvedAlias], UnresolvedModel], ids=str)
def test_an_undefined_name_in_a_nested_annotation_is_reported(annotation):
    with pytest.raises(DefinitionError, match=r"'Absent' is not defined\. Define or import it first"):
        create_agent(create_echo(annotation))


def test_a_langchain_tool_may_return_an_aliased_command():
    @tool
    def remember(name: str) -> CommandAlias:
        """Use to remember a name."""

    assert create_tool(remember).output_schema == {}


def test_an_undefined_name_in_a_langchain_tool_annotation_is_reported():
    @tool(args_schema=Shopper)
    def greet(name: str) -> Absent:  # noqa: F821
        """Use to greet."""

    with pytest.raises(DefinitionError, match="'Absent' is not defined"):
        create_agent(greet)


@pytest.mark.parametrize("annotation", [ToolState, ShopperToolRuntime], ids=str)
def test_an_aliased_langchain_injection_annotation_is_rejected(annotation):
    @tool
    def inspect_state(held: annotation) -> str:
        """Use to look."""

    with pytest.raises(DefinitionError, match="Annotate `held` with the aliased type"):
        create_agent(inspect_state)


@pytest.mark.parametrize(
    ("public_callable", "parameter"),
    [(Agent, "model"), (Agent.app, "options"), (Network.ask, "model"), (Runtime, "execution")],
)
def test_public_signatures_can_be_inspected(public_callable, parameter):
    assert parameter in inspect.signature(public_callable).parameters
