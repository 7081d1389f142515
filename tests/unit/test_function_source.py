"""What is derived from a function's source and scope: lambda digests, string annotations and the calling thread."""

import asyncio
import copy
from functools import wraps

import pytest
from pydantic import BaseModel

from depute import Agent, DefinitionError
from depute.engine.replay.objects import OmittedValue
from depute.engine.replay.shared_objects import compute_function_digest
from depute.skills.callables import is_async
from depute.skills.type_hints import evaluate_type_hints


class Order(BaseModel):
    module_field: int


def test_a_lambda_is_identified_by_its_own_source_and_not_by_its_line():
    first, second, outer = lambda: abs(1), lambda: abs(2), lambda: lambda: abs(1)
    assert len({compute_function_digest(function) for function in (first, second, outer)}) == 3
    assert compute_function_digest(outer()) == compute_function_digest(first)
    assert compute_function_digest(second) == compute_function_digest(lambda: abs(2))


def test_lambdas_without_source_have_different_digests():
    first, second = (eval(compile(text, "<generated>", "eval")) for text in ("lambda: pay()", "lambda: refund()"))
    assert compute_function_digest(first) != compute_function_digest(second)


@pytest.mark.parametrize("call_index", range(2))
def test_a_string_annotation_names_the_class_of_the_current_call(call_index):
    class Order(BaseModel):
        local_field: int

    amount_type = int

    def place(order: "Order", amount: "amount_type") -> list["Order"]:  # noqa: UP037
        return [amount_type(amount)]

    assert evaluate_type_hints(place) == {"order": Order, "amount": int, "return": list[Order]}


def test_a_string_annotation_with_an_unreachable_name_is_a_definition_error():
    from decimal import Decimal

    def pay(amount: "Decimal") -> None: ...  # noqa: UP037

    with pytest.raises(DefinitionError, match=r"'Decimal' is not defined.*at module level"):
        Agent("bank", "Pays.").skill(pay, description="Pays.")


def test_only_a_wrapper_that_runs_an_event_loop_is_called_in_a_thread():
    async def fetch(): ...

    @wraps(fetch)
    def schedule():
        async def run():
            await asyncio.get_running_loop().run_in_executor(None, int)
            return await fetch()

        return asyncio.ensure_future(run())

    @wraps(fetch)
    def block():
        return asyncio.new_event_loop().run_until_complete(fetch())

    assert (is_async(schedule), is_async(block)) == (True, False)


def test_an_omitted_value_can_be_copied():
    assert repr(copy.deepcopy(OmittedValue("socket"))) == "<omitted socket>"
