"""The adder on a2a-sdk, in three configurations, because its speed depends strongly on how it is used.

`default` publishes each state transition through TaskUpdater, and uses the default store settings. `tuned` publishes
one completed task, disables copying in the memory store, and sizes the connection pool for the database. `legacy` is
`tuned` with the SDK's older and faster LegacyRequestHandler.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from a2a.helpers import new_data_artifact, new_data_part, new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore, TaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Task, TaskState, TaskStatus
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from starlette.applications import Starlette
from starlette.routing import Route


def _compute_sum(context: RequestContext) -> int:
    assert context.message
    operands = context.message.parts[0].data.struct_value.fields
    return int(operands["a"].number_value) + int(operands["b"].number_value)


class Adder(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        task = Task(
            id=context.task_id,
            context_id=context.context_id,
            status=TaskStatus(state=TaskState.TASK_STATE_COMPLETED),
            artifacts=[new_data_artifact("sum", _compute_sum(context))],
        )
        await event_queue.enqueue_event(task)

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """No-op: an addition completes before it can be cancelled."""


class TaskUpdaterAdder(Adder):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        await updater.add_artifact([new_data_part(_compute_sum(context))])
        await updater.complete()


def _create_routes(configuration: str, store: TaskStore, executor: Adder | None) -> list[Route]:
    card = AgentCard(name="adder", capabilities=AgentCapabilities(streaming=True))
    handler_class = LegacyRequestHandler if configuration == "legacy" else DefaultRequestHandler
    handler = handler_class(executor or (TaskUpdaterAdder() if configuration == "default" else Adder()), store, card)
    return [*create_jsonrpc_routes(handler, "/"), *create_agent_card_routes(card)]


def create_memory_app(configuration: str, executor: Adder | None = None) -> Starlette:
    store = InMemoryTaskStore() if configuration == "default" else InMemoryTaskStore(use_copying=False)
    return Starlette(routes=_create_routes(configuration, store, executor))


def create_sqlite_app(configuration: str, executor: Adder | None = None) -> Starlette:
    """The database is in the working directory. Each commit is fsynced (SQLite's default), as in Depute."""
    # With one connection, writers queue in the pool instead of sleeping on SQLite's lock.
    pool_options = {} if configuration == "default" else {"pool_size": 1, "max_overflow": 0}
    return _create_database_app(
        configuration, create_async_engine("sqlite+aiosqlite:///tasks.db", **pool_options), executor
    )


def _create_postgres_app(configuration: str) -> Starlette:
    # The default pool closes all but five connections after use, and opening one is slow.
    pool_options = {} if configuration == "default" else {"pool_size": 32, "max_overflow": 0}
    url = os.environ["DEPUTE_DATABASE"].replace("postgresql:", "postgresql+asyncpg:", 1)
    return _create_database_app(configuration, create_async_engine(url, **pool_options))


def _create_database_app(configuration: str, engine: AsyncEngine, executor: Adder | None = None) -> Starlette:
    store = DatabaseTaskStore(engine)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        if engine.name == "sqlite":
            async with engine.connect() as connection:
                await connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        await store.initialize()
        yield
        await engine.dispose()

    return Starlette(routes=_create_routes(configuration, store, executor), lifespan=lifespan)


_CONFIGURATIONS = ("default", "tuned", "legacy")
create_memory_default_app, create_memory_tuned_app, create_memory_legacy_app = (
    partial(create_memory_app, configuration) for configuration in _CONFIGURATIONS
)
create_sqlite_default_app, create_sqlite_tuned_app, create_sqlite_legacy_app = (
    partial(create_sqlite_app, configuration) for configuration in _CONFIGURATIONS
)
create_postgres_default_app, create_postgres_tuned_app, create_postgres_legacy_app = (
    partial(_create_postgres_app, configuration) for configuration in _CONFIGURATIONS
)
