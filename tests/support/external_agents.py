"""External agents: one built on a2a-sdk, one on fasta2a, and a scripted fake that can violate the protocol."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager, contextmanager

from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard
from anyio.from_thread import start_blocking_portal
from fasta2a import FastA2A, Worker
from fasta2a.broker import InMemoryBroker
from fasta2a.storage import InMemoryStorage
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from support.peers import build_card, serve_with_uvicorn


@contextmanager
def serve_asgi_app(create_app, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(serve_with_uvicorn(create_app, **options)) as url,
    ):
        yield url


class ScriptedExecutor(AgentExecutor):
    """Selects its behaviour by the text of the user's message."""

    async def execute(self, context, event_queue):
        text, task = context.get_user_input(), context.current_task
        if text == "greet":
            return await event_queue.enqueue_event(new_text_message("hello"))
        if task is None:
            await event_queue.enqueue_event(task := new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, task.id, task.context_id)

        def build_message(content):
            return updater.new_agent_message([new_text_part(content)])

        match text:
            case "fail" | "reject" | "cancel":
                await {"fail": updater.failed, "reject": updater.reject, "cancel": updater.cancel}[text](
                    build_message("no cloth")
                )
            case "order" | "unsure":
                await updater.requires_input(build_message("which size?"))
            case "log in":
                await updater.requires_auth(build_message("sign in first"))
            case "sleep":
                await updater.start_work(build_message("sleeping"))
                await asyncio.Event().wait()
            case "spell":
                await updater.start_work(build_message("spelling"))
                for letter in "abc":
                    await updater.add_artifact([new_text_part(letter)], artifact_id="word", append=letter != "a")
                await updater.complete()
            case "nothing":
                await updater.complete()
            case _:
                first = task.history[0].parts[0].text
                await updater.complete(build_message(task.context_id if text == "context" else f"{first}: {text}"))
        return None

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def build_sdk_app_factory(name, *, streaming, version="1.0", binding="JSONRPC"):
    def create_app(url):
        card = ParseDict(
            build_card((url, binding, version), name=name, capabilities={"streaming": streaming}), AgentCard()
        )
        handler = DefaultRequestHandler(ScriptedExecutor(), InMemoryTaskStore(), card)
        routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=version == "0.3")
        return Starlette(routes=[*routes, *create_agent_card_routes(card), *create_rest_routes(handler)])

    return create_app


class UppercaseWorker(Worker):
    async def run_task(self, params):
        text = params["message"]["parts"][0]["text"]
        if text == "fail":
            raise RuntimeError("hoarse")
        await self.storage.update_task(params["id"], "completed", new_artifacts=self.build_artifacts(text.upper()))

    async def cancel_task(self, params):
        """Do nothing: every task completes immediately."""

    def build_message_history(self, history):
        return history

    def build_artifacts(self, result):
        return [{"artifact_id": "shout", "parts": [{"text": result}]}]


def build_fasta2a_app(url):
    worker = UppercaseWorker(InMemoryBroker(), InMemoryStorage())

    @asynccontextmanager
    async def lifespan(app):
        async with app.task_manager, worker.run():
            yield

    return FastA2A(name="shouter", url=url, storage=worker.storage, broker=worker.broker, lifespan=lifespan)


def build_status(state, text=None):
    message = text and {"messageId": uuid.uuid4().hex, "role": "ROLE_AGENT", "parts": [{"text": text}]}
    return {"state": f"TASK_STATE_{state}", "message": message}


def build_task(state, result=None, text=None):
    artifacts = result and [{"artifactId": "a", "parts": [{"text": result}]}]
    return {"id": "t1", "contextId": "c1", "status": build_status(state, text), "artifacts": artifacts}


def build_status_update(state, text=None):
    return {"statusUpdate": {"taskId": "t1", "contextId": "c1", "status": build_status(state, text)}}


def build_artifact_update(text, append=True):
    artifact = {"artifactId": "a", "parts": [{"text": text}]}
    return {"artifactUpdate": {"taskId": "t1", "contextId": "c1", "artifact": artifact, "append": append}}


def build_error_response(code, message):
    return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}})


DROP_CONNECTION = object()


class FakeAgent:
    """`script` maps a method or a path to a result, a Response, a list of events, or a function that returns one.

    Among events, a number is a delay in seconds, and DROP_CONNECTION aborts the connection.
    """

    def __init__(self, url, **card):
        self.url = url
        self.card = build_card((url, "JSONRPC", "1.0"), **card)
        self.script = {"/.well-known/agent-card.json": lambda _: JSONResponse(self.card)}
        self.requests = []

    def get_requests(self, method):
        return [request for request in self.requests if request.state.key == method]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        request.state.body = await request.body()
        is_rpc = request.method == "POST" and request.url.path == "/"
        request.state.key = key = (await request.json())["method"] if is_rpc else request.url.path
        self.requests.append(request)
        response = self.script.get(
            key, build_error_response(-32601, "no such method") if is_rpc else Response(status_code=404)
        )
        if callable(response) and not isinstance(response, Response):
            response = response(request)
        if isinstance(response, list):
            response = StreamingResponse(self._stream_events(response), media_type="text/event-stream")
        elif isinstance(response, dict):
            response = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": response})
        await response(scope, receive, send)

    async def _stream_events(self, events):
        for event in events:
            if event is DROP_CONNECTION:
                raise ConnectionAbortedError
            if isinstance(event, dict):
                body = event if "error" in event else {"result": event}
                yield f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, **body})}\n\n"
            else:
                await asyncio.sleep(event)


@contextmanager
def run_fake_agent(**card):
    agents = []
    with serve_asgi_app(lambda url: agents.append(FakeAgent(url, **card)) or agents[0], lifespan="off"):
        yield agents[0]
