"""A framework's tool runs with the approved values, and once for each model turn that calls it."""

from typing import Annotated
from uuid import uuid4

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.tools import InjectedToolCallId, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from pydantic import BaseModel, Field, field_validator
from pydantic_ai.models.function import FunctionModel

from depute import Agent, TaskFailed
from depute.integrations.langchain import network_tools
from depute.integrations.pydantic_ai import NetworkToolset
from depute.testing import running
from support.agents.durability_agents import wait_until_paused
from support.servers import serve_agent

agent = Agent("bank", "Pays.")
payments = []


class Conversion(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def convert_to_cents(cls, amount):
        return amount * 100


class Reference(BaseModel):
    reference: str = Field("", alias="ref")

    @field_validator("reference")
    @classmethod
    def generate_reference(cls, reference):
        return reference or uuid4().hex


class InjectedConversion(Conversion):
    call_id: Annotated[str, InjectedToolCallId]


def echo_arguments(**arguments) -> dict:
    """Use to echo."""
    return arguments


agent.skill(tool("convert", args_schema=Conversion)(echo_arguments))
agent.skill(tool("refer", args_schema=Reference)(echo_arguments))
agent.skill(tool("inject", args_schema=InjectedConversion)(echo_arguments), approval=False)


@agent.skill(approval=False, description="Pays.")
def pay(payee: str) -> None:
    payments.append(payee)


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def test_a_tool_runs_with_the_validated_values_that_the_approver_saw(tmp_path, connect):
    with serve_agent(agent, tmp_path) as server:
        calls = ("convert", {"amount": 2}), ("refer", {"reference": ""})
        conversion, reference = (wait_until_paused(connect(server).start(*call)).waits[0] for call in calls)
    assert conversion.arguments == {"amount": 200} and len(reference.arguments["reference"]) == 32
    with serve_agent(agent, tmp_path) as server:
        for wait in (conversion, reference):
            handle = connect(server).attach(wait.task_id)
            handle.approve(wait)
            assert handle.wait() == wait.arguments
        with pytest.raises(TaskFailed, match="a validator changed amount"):
            connect(server).call("inject", {"amount": 2})


async def test_a_call_id_that_a_later_turn_reuses_is_another_call():
    def call_twice(messages, info):
        call = pydantic_ai.ToolCallPart("bank__pay", {"payee": "ada"}, "call_0")
        return pydantic_ai.ModelResponse([call if len(messages) < 5 else pydantic_ai.TextPart("Done")])

    call = {"name": "bank__pay", "args": {"payee": "bob"}, "id": "call_0"}
    async with running(agent) as network:
        await pydantic_ai.Agent(FunctionModel(call_twice), toolsets=[NetworkToolset(network)]).run("Go")
        for _ in range(2):
            model = ScriptedModel(messages=iter([AIMessage("", tool_calls=[call]), "Done"]))
            await create_agent(model, await network_tools(network)).ainvoke({"messages": "Go"})
    assert payments == ["ada", "ada", "bob", "bob"]
