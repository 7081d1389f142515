"""The large files in the arguments and results of `Network`."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic_core import to_json

from depute.errors import DeputeError, UnknownSkill
from depute.protocol.blobs import LINK_PATTERN, BlobReference
from depute.protocol.delegation import DELEGATION_URI, STORES_FILES_PARAMETER, CallOptions, get_agent_name
from depute.protocol.files import File, address_large_files, get_local_content
from depute.protocol.models import generate_id
from depute.remote.agent_client import AgentClient
from depute.remote.directory import AgentDirectory
from depute.remote.file_transfer import MAX_INLINE_ARGUMENT_BYTES, download_parts, iter_url_objects, send_files
from depute.remote.messages import to_json_data
from depute.transport.ssrf import SsrfPolicy

_MAX_EXTERNAL_FILE_BYTES = 16 * 1024**3


async def prepare_arguments(
    directory: AgentDirectory,
    client: AgentClient,
    name: str,
    arguments: Any,
    options: CallOptions | None,
    message_id: str | None,
) -> Any:
    """Return the `arguments` for the skill `name` as JSON data, after an upload of their large files.

    An upload belongs to an idempotency key, so `options` gets `message_id` or a random one if it has none.
    """
    subject, retry_timeout = f"The arguments for {name}", directory.http.limits.patience
    arguments, local_contents = address_large_files({} if arguments is None else arguments, MAX_INLINE_ARGUMENT_BYTES)
    data = to_json_data(arguments, subject)
    readers: dict[BlobReference, Callable[[], AsyncGenerator[bytes]]] = {
        content.reference: content.iter_parts for content in local_contents
    }
    if b"/blobs/" in to_json(data):  # the result of an earlier call, whose URL the agent may be unable to reach
        for node in iter_url_objects(data):
            if source := await _find_source(directory, node["url"]):
                owner, task_id, reference = source
                node["url"] = reference.urn
                readers[reference] = partial(download_parts, owner, task_id, reference, retry_timeout)
    if not readers:
        return data
    key = options.key if options and options.key else message_id or generate_id()
    if options:
        options.key = key

    def read_parts(reference: BlobReference) -> AsyncGenerator[bytes]:
        if reference not in readers:
            raise DeputeError(f"The content of {reference.urn} is not in this process. Use File.from_path.")
        return readers[reference]()

    return await send_files(client, key, data, read_parts, retry_timeout)


async def stream_file(directory: AgentDirectory, file: File, task_id: str | None) -> AsyncGenerator[bytes]:
    """See `Network.stream_file`."""
    url, retry_timeout = file.url or "", directory.http.limits.patience
    if file.content is not None:
        yield file.content
        return
    if content := get_local_content(file):
        chunks = content.iter_parts()
    elif reference := BlobReference.from_url(url):
        if task_id is None:
            raise DeputeError(f"{url} does not name its task. Pass task_id=, such as the task_id of the approval.")
        chunks = download_parts(await directory.find_task_owner(task_id), task_id, reference, retry_timeout)
    elif source := await _find_source(directory, url):
        chunks = download_parts(*source, retry_timeout)
    else:  # an agent chose the URL
        chunks = SsrfPolicy("").stream_content(url, _MAX_EXTERNAL_FILE_BYTES)
    async with aclosing(chunks):
        async for chunk in chunks:
            yield chunk


async def _find_source(directory: AgentDirectory, url: str) -> tuple[AgentClient, str, BlobReference] | None:
    """Return the agent, the task and the file of a download URL from this network. Its host is not contacted."""
    if match := LINK_PATTERN.fullmatch(url):
        with suppress(UnknownSkill):
            client = await directory.find_agent(get_agent_name(match["task_id"]))
            params = client.card.get_extension_params(DELEGATION_URI)
            if params is not None and (STORES_FILES_PARAMETER in params or not client.endpoint.listing.is_external):
                return client, match["task_id"], BlobReference.from_name(match["name"])
    return None
