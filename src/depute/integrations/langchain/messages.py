"""Converts text, files and conversations to LangChain messages."""

from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.messages.content import create_file_block, create_image_block

from depute.engine.runtime import Runtime
from depute.integrations.conversation import load_conversation
from depute.planning.tool_calls import encode_base64, is_image
from depute.protocol.files import File


def build_content(text: str, files: list[File]) -> str | list[Any]:
    """Return the `content` of a LangChain message: `text` alone, or content blocks if there are `files`.

    Args:
        text: The message's text.
        files: Images and PDF documents with inline content.
    """
    return [{"type": "text", "text": text}, *map(_create_attachment_block, files)] if files else text


def _create_attachment_block(file: File) -> Any:
    if is_image(file):
        return create_image_block(base64=encode_base64(file), mime_type=file.media_type)
    return create_file_block(base64=encode_base64(file), mime_type=file.media_type, filename=file.name or "file.pdf")


async def load_messages(runtime: Runtime) -> list[BaseMessage]:
    """Return the conversation as LangChain messages, ending with this task's request.

    Args:
        runtime: The runtime of the current task.
    """
    return [
        (HumanMessage if message.is_from_caller else AIMessage)(build_content(message.text, message.files))
        for message in await load_conversation(runtime)
    ]
