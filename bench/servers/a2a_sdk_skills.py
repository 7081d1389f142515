"""The payload and delegation skills on a2a-sdk, in its `tuned` configuration."""

import asyncio
import os

from a2a.helpers import new_artifact, new_data_part
from a2a.server.agent_execution import RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part, Task, TaskState, TaskStatus
from starlette.applications import Starlette

from bench import sdk_client
from bench.model import Endpoint
from bench.servers import a2a_sdk_adder


def _build_task(context: RequestContext, state: TaskState, *parts: Part) -> Task:
    artifacts = [new_artifact([part], "result") for part in parts]
    return Task(id=context.task_id, context_id=context.context_id, status=TaskStatus(state=state), artifacts=artifacts)


class PayloadExecutor(a2a_sdk_adder.Adder):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        arguments = context.message.parts[0].data.struct_value.fields
        if "value" in arguments:
            await event_queue.enqueue_event(
                _build_task(context, TaskState.TASK_STATE_COMPLETED, Part(data=arguments["value"]))
            )
        elif "chunk_count" in arguments:
            await event_queue.enqueue_event(task := _build_task(context, TaskState.TASK_STATE_WORKING))
            updater = TaskUpdater(event_queue, task.id, task.context_id)
            for number in range(int(arguments["chunk_count"].number_value)):
                await updater.add_artifact([Part(text=f"{number} ")], artifact_id="result", append=number > 0)
            await updater.complete()
        else:
            await super().execute(context, event_queue)


class DelegatingExecutor(a2a_sdk_adder.Adder):
    def __init__(self) -> None:
        endpoints = Endpoint(os.environ["BENCH_NEXT_URL"]), Endpoint(os.environ["BENCH_ADDER_URL"])
        self._next_client, self._adder_client = (
            sdk_client.create_client(endpoint, sdk_client.create_http_client(endpoint)) for endpoint in endpoints
        )

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        a, b = (int(context.message.parts[0].data.struct_value.fields[name].number_value) for name in "ab")
        if context.message.metadata["skillId"] == "fan_out":
            sums = await asyncio.gather(
                *(sdk_client.call_add(self._adder_client, a, b + offset) for offset in range(50))
            )
            total = (sum(sums) - sum(range(50))) // 50
        else:
            total = await sdk_client.call_add(self._next_client, a, b)
        await event_queue.enqueue_event(_build_task(context, TaskState.TASK_STATE_COMPLETED, new_data_part(total)))


def create_memory_payload_app() -> Starlette:
    return a2a_sdk_adder.create_memory_app("tuned", PayloadExecutor())


def create_sqlite_payload_app() -> Starlette:
    return a2a_sdk_adder.create_sqlite_app("tuned", PayloadExecutor())


def create_delegator_app() -> Starlette:
    return a2a_sdk_adder.create_memory_app("tuned", DelegatingExecutor())
