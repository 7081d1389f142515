"""The adder on fasta2a in its fastest configuration: in memory, with one write and one worker event per task."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fasta2a import FastA2A, Worker
from fasta2a.broker import InMemoryBroker
from fasta2a.schema import Artifact, Message, TaskIdParams, TaskSendParams
from fasta2a.storage import InMemoryStorage


class Adder(Worker[None]):
    async def run_task(self, params: TaskSendParams) -> None:
        operands = params["message"]["parts"][0]["data"]
        artifacts = self.build_artifacts(operands["a"] + operands["b"])
        await self.storage.update_task(params["id"], "completed", new_artifacts=artifacts)
        # The final status event, which fasta2a publishes itself, does not contain the result.
        await self.publish_artifact(params["id"], params["context_id"], artifacts[0])

    async def cancel_task(self, params: TaskIdParams) -> None:
        """No-op: an addition completes before it can be cancelled."""

    def build_message_history(self, history: list[Message]) -> list[Any]:
        return history

    def build_artifacts(self, result: Any) -> list[Artifact]:
        return [{"artifact_id": "sum", "parts": [{"data": result}]}]


def create_app() -> FastA2A:
    worker = Adder(InMemoryBroker(), InMemoryStorage())

    @asynccontextmanager
    async def lifespan(app: FastA2A) -> AsyncIterator[None]:
        async with app.task_manager, worker.run():
            yield

    return FastA2A(storage=worker.storage, broker=worker.broker, lifespan=lifespan)
