"""An invalid approval policy is refused when its skill is defined."""

from typing import Annotated

import pytest
from pydantic import Field

from depute import Agent, ApprovalPolicy, DefinitionError, Message


async def pay(payee: str, amount: Annotated[int, Field(alias="amountCents")]) -> None:
    """Pay."""


async def compare_async(old, new):
    return False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": 500}, "`when` must be True or False"),
        ({"when": lambda amont: True}, "`when` function's parameter `amont` is not an argument"),
        ({"scopes": "finance"}, "`scopes` must be a list"),
        ({"scopes": ["finance team"]}, "without spaces"),
        ({"scopes": lambda total: []}, "`scopes` function's parameter `total`"),
        ({"min_approvers": 0}, "above 0, not 0"),
        ({"min_approvers": True}, "above 0, not True"),
        ({"min_approvers": lambda amount, /: 1}, "passed by name"),
        ({"allow_requester": lambda: False}, "`allow_requester` must be True or False"),
        ({"editable": "amountCents"}, "`editable` must be a list"),
        ({"editable": ["amount"]}, "no field `amount`"),
        ({"editable": ["payee.name"]}, "no field `name`"),
        ({"editable": ["payee", "payee.name"]}, "would bypass its rule"),
        ({"editable": {"payee": "decrease"}}, "not a number"),
        ({"editable": {"amountCents": "lower"}}, "not 'lower'"),
        ({"editable": {"amountCents": lambda new: True}}, "function of the old and the new value"),
        ({"editable": {"amountCents": compare_async}}, "a sync function"),
    ],
)
def test_an_invalid_policy_is_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        Agent("ledger", "Pays.").skill(pay, approval=ApprovalPolicy(**options))


def test_a_policy_must_fit_the_kind_of_skill():
    async def reply(message: Message) -> str:
        """Reply."""

    with pytest.raises(DefinitionError, match="A pure skill never requires approval"):
        Agent("ledger", "Pays.").skill(pay, effect="pure", approval=ApprovalPolicy())
    with pytest.raises(DefinitionError, match="Pass an instance"):
        Agent("ledger", "Pays.").skill(pay, approval=ApprovalPolicy)
    with pytest.raises(DefinitionError, match="cannot have `editable`"):
        Agent("ledger", "Pays.").on_message(reply, approval=ApprovalPolicy(editable=["message"]))


def test_an_edit_rule_reads_a_parameter_by_its_alias():
    agent = Agent("ledger", "Pays.")
    agent.skill(pay, approval=ApprovalPolicy(editable={"amountCents": "decrease"}))
    skill = agent.skills["pay"]
    assert skill.get_argument(skill.read_arguments({"payee": "acme", "amountCents": 7}), "amountCents") == 7
