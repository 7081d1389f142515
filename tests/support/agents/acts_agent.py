"""The agent that the ACTS conformance suite is run against. See docs/reference/compatibility.md.

The suite selects a behavior by the first word of a message. With ITK_ACTS_AUTH set, a call needs the scope `acts`.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator

import httpx

from depute import Agent, Artifact, Chunk, Limits, Message, Part, Runtime, SkillError
from depute.protocol.card_reader import parse_card
from depute.protocol.directory import DirectoryEntry
from depute.protocol.errors import ProtocolError
from depute.protocol.requests import SendMessageRequest
from depute.remote.agent_client import AgentClient, AgentEndpoint
from depute.transport.connections import ConnectionPool, TransportWrapper
from depute.transport.http import HttpClient

agent = Agent("acts", "Performs the behaviors of the ACTS conformance suite.")

AS_FILE = {"filename": "output.txt", "media_type": "text/plain"}
RESULTS = {
    "tck-artifact-text": Part(text="Generated text content"),
    "tck-artifact-data": Part(data={"key": "value", "count": 42}),
    "tck-artifact-file": Part(raw=b"A file", **AS_FILE),
    "tck-artifact-file-url": Part(url="http://127.0.0.1/output.txt", **AS_FILE),
    "tck-stream-basic": Part(text="Streamed content"),
}


class CannedTransport(TransportWrapper):
    """Answers every JSON-RPC request with `payload`, without a connection."""

    def __init__(self, payload):
        super().__init__(ConnectionPool(Limits()))
        self._payload = payload

    async def open(self, method, url, headers, body=None, *, may_idle=False):
        content = json.dumps(self._payload | {"id": json.loads(body)["id"]}).encode()
        return httpx.Response(
            200,
            headers={"content-type": "application/json"},
            stream=httpx.ByteStream(content),
            request=httpx.Request(method, url),
        )


async def get_no_credentials(url):
    return {}


async def parse_with_client(request, operation, payload):
    """Return what Depute's client makes of the response `payload`."""
    if operation.endswith("agent_card"):
        return parse_card(payload).to_dict()
    http = HttpClient(Limits(), CannedTransport(payload))
    client = AgentClient(
        AgentEndpoint(http, DirectoryEntry(name="acts", card=agent.card(), up=True)), get_no_credentials
    )
    try:
        if operation == "get_task":
            return (await client.get_task("any")).to_dict()
        return (await client.send_message(SendMessageRequest(message=request))).to_dict()
    except ProtocolError as error:
        return {"error": error.to_rpc()}
    finally:
        await http.close()


def build_artifact(part):
    return Artifact(artifact_id="output", parts=[part])


@agent.on_message(
    effect="idempotent",
    approval=lambda message: message.text.startswith("tck-auth-required"),
    scopes=["acts"] if os.environ.get("ITK_ACTS_AUTH") else [],
    input_modes=["text/plain", "application/json"],
)
async def run_behavior(message: Message, runtime: Runtime) -> AsyncIterator[Message | Artifact | Chunk]:
    match next(iter(message.text.split()), ""):
        case "tck-message-response":
            yield message.reply("Direct message response")
        case "tck-task-failure":
            raise SkillError("The task failed as requested.")
        case "tck-reject-task":
            raise SkillError("The task was rejected as requested.", state="rejected")
        case "tck-multi-turn" | "tck-input-required":
            while not (await runtime.ask_caller("What next?")).startswith("done"):
                pass
        case "tck-cancel":
            await asyncio.Event().wait()
        case "tck-long-running":
            await asyncio.sleep(1)
            yield build_artifact(Part(text="Finished"))
        case "tck-stream-chunked":
            for index in range(3):
                yield Chunk(build_artifact(Part(text=f"chunk-{index} ")), append=index > 0, last=index == 2)
        case "tck-client-parse":
            case = message.parts[1].data
            yield build_artifact(Part(data=await parse_with_client(message, case["operation"], case["wire_payload"])))
        case behavior:
            yield build_artifact(RESULTS.get(behavior, Part(text="Completed")))
