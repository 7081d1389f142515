"""A five-step DBOS workflow on SQLite, behind a minimal HTTP handler for the request that wrk sends."""

import sqlite3
from contextlib import closing

from dbos import DBOS
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


@DBOS.step()
def add(a: int, b: int) -> int:
    return a + b


@DBOS.workflow()
def add_in_steps(a: int, b: int) -> int:
    for term in (b, 1, 2, 3, -6):
        a = add(a, term)
    return a


async def _handle_send(request: Request) -> Response:
    call = await request.json()
    total = await run_in_threadpool(add_in_steps, **call["params"]["message"]["parts"][0]["data"])
    task = {"status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": [{"data": total}]}]}
    return JSONResponse({"id": call["id"], "result": {"task": task}})


def create_app() -> Starlette:
    """Enables WAL mode, which DBOS does not. With one connection, writers queue instead of polling SQLite's lock."""
    with closing(sqlite3.connect("dbos.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "adder", "system_database_url": "sqlite:///dbos.db", "sys_db_pool_size": 1})
    DBOS.launch()
    card_route = Route("/.well-known/agent-card.json", JSONResponse({}))
    return Starlette(routes=[Route("/", _handle_send, methods=["POST"]), card_route])
