"""The agent that the official compatibility kit is run against. See docs/reference/compatibility.md.

The kit selects a behaviour by the prefix of a message's id.
"""

import asyncio
from collections.abc import AsyncIterator

from depute import Agent, Artifact, Chunk, Message, Part, Runtime, SkillError

agent = Agent("kit", "Acts out the scenarios of the A2A compatibility kit.")

AS_FILE = {"filename": "output.txt", "media_type": "text/plain"}
# The first matching prefix applies.
RESULTS = {
    "tck-artifact-text": Part(text="Generated text content"),
    "tck-artifact-file-url": Part(url="http://127.0.0.1/output.txt", **AS_FILE),
    "tck-artifact-file": Part(raw=b"A file", **AS_FILE),
    "tck-artifact-data": Part(data={"key": "value", "count": 42}),
    "tck-stream-001": Part(text="Stream hello from TCK"),
    "tck-stream-003": Part(text="Stream task lifecycle"),
    "tck-stream-ordering-001": Part(text="Ordered output"),
    "tck-stream-artifact-text": Part(text="Streamed text content"),
    "tck-stream-artifact-file": Part(raw=b"A file", **AS_FILE),
}


def build_artifact(part):
    return Artifact(artifact_id="output", parts=[part])


# The kit repeats a message to start a new task, and expects a file of an unknown type to be rejected.
@agent.on_message(effect="pure", deduplicate=False, input_modes=["text/plain"])
async def run_scenario(message: Message, runtime: Runtime) -> AsyncIterator[Message | Artifact | Chunk]:
    has_prefix = message.message_id.startswith
    if has_prefix("tck-message-response"):
        yield message.reply("Direct message response")
    elif has_prefix("tck-reject-task"):
        raise SkillError("rejected", state="rejected")
    elif has_prefix("tck-input-required"):
        # `ask_caller` does not return the message id, so the turns that keep the task open are matched by text.
        while (await runtime.ask_caller("What next?")).startswith("TCK history message"):
            pass
    elif has_prefix("tck-stream-artifact-chunked"):
        yield Chunk(build_artifact(Part(text="chunk-1 ")))
        yield Chunk(build_artifact(Part(text="chunk-2")), append=True, last=True)
    elif has_prefix("test-resubscribe-message-id"):
        await asyncio.sleep(4)
    elif not has_prefix("tck-stream-002"):
        yield build_artifact(
            next((part for prefix, part in RESULTS.items() if has_prefix(prefix)), Part(text="Hello from TCK"))
        )
