"""Task records for storage tests, and a fault-injecting proxy to PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager, suppress

from depute.storage.interfaces import TaskRecord

WORKING, COMPLETED = "TASK_STATE_WORKING", "TASK_STATE_COMPLETED"


def build_record(task_id, start=0, entries=b"first", state=WORKING, owner="ada", context="c", updated=1):
    return TaskRecord(task_id, owner, context, state, updated, f"{task_id} {state}".encode(), start, entries, True)


async def claim_active_ids(storage):
    return (await storage.tasks.claim_orphaned()).active_ids


class DatabaseProxy:
    """A loopback TCP proxy that can hang, add `latency` in seconds, or disrupt the next statement containing `marker`.

    `fault` selects the disruption, and `intercepted` is set when the statement arrives:

    - "dropped": the connection closes, and the statement never reaches the database.
    - "unanswered": the database executes the statement, and the response is discarded.
    - "late": the client's connection closes at once, and the statement is forwarded when `release` is set.
    - "slow": the statement is forwarded when `release` is set, and its response is delivered.

    `executed` is set once the database has executed the statement.
    """

    def __init__(self, port):
        self.port, self.fault, self.marker, self.hangs = port, None, b"doomed", False
        self.latency = 0
        self.intercepted, self.release, self.executed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def forward_connection(self, client_reader, client_writer):
        database_reader, database_writer = await asyncio.open_connection("127.0.0.1", self.port)

        fault, is_sent = None, False

        async def forward_responses():
            with suppress(ConnectionError):
                while data := await database_reader.read(65536):
                    await asyncio.sleep(self.latency)
                    if is_sent and b"Z\0\0\0\5I" in data:  # ready for the next statement
                        self.executed.set()
                    if fault not in ("late", "unanswered"):
                        client_writer.write(data)

        response_task = asyncio.create_task(forward_responses())
        with suppress(ConnectionError):
            while data := await client_reader.read(65536):
                if self.fault and self.marker in data:
                    fault, self.fault = self.fault, None
                    self.intercepted.set()
                    if fault == "dropped":
                        break
                    if fault == "late":
                        client_writer.close()
                    if fault != "unanswered":
                        await self.release.wait()
                    database_writer.write(data)
                    is_sent = True
                    await self.executed.wait()
                    if fault != "slow":
                        break
                elif not self.hangs:
                    database_writer.write(data)
        response_task.cancel()
        client_writer.close()
        database_writer.close()


@asynccontextmanager
async def run_database_proxy(postgres, url):
    proxy = DatabaseProxy(postgres.port)
    server = await asyncio.start_server(proxy.forward_connection, "127.0.0.1", 0)
    proxy.url = url.replace(f":{postgres.port}/", f":{server.sockets[0].getsockname()[1]}/")
    yield proxy
    server.close()
