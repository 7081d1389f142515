"""REST services for tests: a FastAPI application, and a server that records requests and responds as it is told."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated

import uvicorn
from fastapi import APIRouter, Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, Response, UploadFile
from fastapi.security import APIKeyHeader
from pydantic import BaseModel

from support.servers import run_http_server
from support.waiting import wait_until

BANK_KEY = "bank-key-0123456789"
STATEMENT = b"%PDF-1.7\n\xff\x00"


class Transfer(BaseModel):
    account: str
    amount: Decimal
    reference: int | None = None


def create_bank():
    """Return an application whose `state.transfers` lists the transfers that it has executed."""

    def check_key(key: Annotated[str, Depends(APIKeyHeader(name="X-Bank-Key"))]):
        if key != BANK_KEY:
            raise HTTPException(401, f"The key {key} is unknown.")

    app = FastAPI(title="Bank")
    router = APIRouter(dependencies=[Depends(check_key)], generate_unique_id_function=lambda route: route.name)
    app.state.transfers = []

    @router.get("/accounts/summary")
    def get_summary() -> str:
        return "summary"

    @router.get("/accounts/{account}")
    def get_account(
        account: str,
        tag: Annotated[list[str] | None, Query()] = None,
        x_trace: Annotated[str | None, Header()] = None,
        locale: Annotated[str | None, Cookie()] = None,
    ) -> dict:
        return {"account": account, "tag": tag, "trace": x_trace, "locale": locale}

    @router.get("/accounts/{account}/statement")
    def get_statement(account: str):
        headers = {"content-disposition": f'attachment; filename="../{account}.pdf"'}
        return Response(STATEMENT, media_type="application/pdf", headers=headers)

    @router.post("/transfers", status_code=201)
    def create_transfer(transfer: Transfer) -> Transfer:
        if transfer.account == "closed":
            raise HTTPException(409, "The account is closed.")
        app.state.transfers.append(transfer)
        return transfer

    @router.post("/notes")
    def create_note(text: Annotated[str, Form()], labels: Annotated[list[str], Form()]) -> list[str]:
        return [text, *labels]

    @router.post("/receipts")
    async def upload_receipts(scans: list[UploadFile], note: Annotated[str, Form()]) -> list:
        return [note, *[[scan.filename, scan.content_type, (await scan.read()).hex()] for scan in scans]]

    app.include_router(router)
    return app


@contextmanager
def serve_fastapi(app):
    """Serve `app` with uvicorn on a thread, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", 0, log_config=None, lifespan="off", loop="asyncio"))
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    try:
        wait_until(lambda: server.started, 30)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@dataclass
class RecordedRequest:
    method: str
    target: str
    headers: Message
    body: bytes


@dataclass
class ScriptedResponse:
    """With `status=None` the connection is closed instead. `release` delays the response until it is set."""

    status: int | None = 200
    body: object = b"{}"
    headers: dict = field(default_factory=dict)
    release: threading.Event | None = None


class RecordingServer(ThreadingHTTPServer):
    """Responds with the next of `responses`, or else by `routes`, or else with `{}`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RecordingHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.responses, self.routes = [], [], {}

    def reset(self, *responses):
        self.requests, self.responses = [], list(responses)


class _RecordingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        server.requests.append(request := RecordedRequest(self.command, self.path, self.headers, body))
        route = server.routes.get(self.path, lambda _: ScriptedResponse())
        response = server.responses.pop(0) if server.responses else route(request)
        if response.release:
            response.release.wait(30)
        if response.status is None:
            self.close_connection = True
            return
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        headers = {"content-type": "application/json", "content-length": str(len(content))} | response.headers
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    def log_message(self, *_):
        pass


def serve_recorder():
    return run_http_server(RecordingServer())


def build_document(paths, *, version="3.1.0", **fields):
    return {"openapi": version, "info": {"title": "Shop", "version": "1"}, "paths": paths, **fields}


def build_content(schema, media_type="application/json", **fields):
    return {"content": {media_type: {"schema": schema, **fields}}}
