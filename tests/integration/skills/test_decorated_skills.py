"""Skills behind decorators, partials, bound methods and callable objects."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial, update_wrapper, wraps

import pytest

from depute import Agent, DefinitionError, InvalidParams
from depute.protocol.tools import extract_tools
from depute.testing import running


def forward(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def forward_async(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def run_blocking(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    return wrapper


def collect(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return list(function(*args, **kwargs))

    return wrapper


def iterate_async(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        for item in function(*args, **kwargs):
            yield item

    return wrapper


def inject_tenant(function):
    @wraps(function)
    def wrapper(year):
        return function("own", year)

    return wrapper


class AsyncDecorator:
    def __init__(self, function):
        update_wrapper(self, function)

    async def __call__(self, *args, **kwargs):
        asyncio.get_running_loop()
        return self.__wrapped__(*args, **kwargs)


def list_invoices(tenant: str, year: int) -> str:
    """Use to list invoices."""
    return f"{tenant}/{year}"


async def list_invoices_async(tenant: str, year: int) -> str:
    return f"{tenant}/{year}"


class Ledger:
    @forward
    def list_invoices(self, tenant: str, year: int) -> str:
        return f"{tenant}/{year}"

    @forward
    async def __call__(self, tenant: str, year: int) -> str:
        return f"{tenant}/{year}"


def count(year: int) -> Iterator[int]:
    assert threading.current_thread() is not threading.main_thread()
    yield from (year, year + 1)


async def count_async(year: int) -> AsyncIterator[int]:
    yield year
    yield year + 1


def list_years(year: int) -> list[int]:
    return [year, year + 1]


BOUND = {
    "keyword": forward(partial(list_invoices, tenant="own")),
    "positional": forward(forward(partial(list_invoices, "own"))),
    "nested": partial(forward(partial(forward(list_invoices), tenant="own"))),
    "updated_keyword": update_wrapper(partial(list_invoices, tenant="own"), list_invoices),
    "updated_positional": forward(update_wrapper(partial(list_invoices, "own"), list_invoices)),
    "method": forward(partial(Ledger().list_invoices, "own")),
    "object": forward(partial(Ledger(), tenant="own")),
    "cached": cache(partial(list_invoices, tenant="own")),
    "injected": inject_tenant(list_invoices),
    "async_over_sync": forward(partial(forward_async(list_invoices), tenant="own")),
    "async_object_over_sync": AsyncDecorator(partial(list_invoices, tenant="own")),
    "sync_over_async": forward(partial(list_invoices_async, tenant="own")),
    "blocking_over_async": run_blocking(partial(list_invoices_async, tenant="own")),
}
STREAMS = {
    "sync_over_generator": forward(count),
    "sync_over_async_generator": forward(count_async),
    "async_over_generator": forward_async(count),
    "async_over_async_generator": forward_async(count_async),
    "collected": collect(count),
    "async_generator_over_generator": iterate_async(count),
    "async_generator_over_list": iterate_async(list_years),
}


def accept_any(**arguments) -> dict:
    return arguments


@pytest.fixture(scope="module")
def network():
    agent = Agent("billing", "Lists invoices.")
    for name, function in (BOUND | STREAMS).items():
        agent.skill(function, name=name, description="Lists.", effect="pure")
    agent.skill(forward(partial(accept_any, tenant="own")), description="Lists.", effect="pure", args_schema={})
    with running(agent) as network:
        yield network


@pytest.mark.parametrize("name", BOUND)
def test_a_bound_argument_cannot_be_overridden(network, name):
    assert network.call(f"billing.{name}", {"year": 2026}) == "own/2026"
    with pytest.raises(InvalidParams, match="tenant: Unknown field"):
        network.call(f"billing.{name}", {"year": 2026, "tenant": "other"})


def test_a_bound_argument_cannot_be_overridden_through_kwargs(network):
    assert network.call("billing.accept_any", {"year": 2026}) == {"tenant": "own", "year": 2026}
    with pytest.raises(InvalidParams, match="tenant: Unknown field"):
        network.call("billing.accept_any", {"tenant": "other"})


def test_args_schema_cannot_publish_a_bound_argument():
    function, schema = partial(accept_any, tenant="own"), {"properties": {"tenant": {}}}
    with pytest.raises(DefinitionError, match="`tenant`, which `partial` binds"):
        Agent("billing", "Lists invoices.").skill(function, description="Lists.", args_schema=schema)


@pytest.mark.parametrize("name", STREAMS)
def test_a_decorated_generator_streams_its_items(network, name):
    assert network.call(f"billing.{name}", {"year": 1}) == [1, 2]


def test_a_decorated_partial_has_the_name_and_docstring_of_its_function():
    agent = Agent("billing", "Lists invoices.")
    agent.skill(BOUND["keyword"])
    [tool] = extract_tools(agent.card())
    assert (tool.skill, tool.description) == ("list_invoices", "Use to list invoices.")
