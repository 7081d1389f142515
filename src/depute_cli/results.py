"""Prints a task's result. Its files are written only to the `--output` directory or to a pipe."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from depute.client.network import Network
from depute.errors import DeputeError
from depute.protocol.blobs import LINK_PATTERN, BlobReference
from depute.protocol.delegation import Wait
from depute.protocol.errors import parse_response
from depute.protocol.files import File
from depute_cli.schema import SchemaView
from depute_cli.terminal import escape_controls, format_json, print_message


async def print_result(
    network: Network,
    value: Any,
    schema: SchemaView,
    output_directory: Path | None,
    save_hint: str,
    *,
    quiet: bool = False,
) -> None:
    """Print `value` on stdout, with a summary instead of each file's content.

    Args:
        network: Downloads the large files.
        value: The result. If it is a single file and stdout is not a terminal, its raw content is written.
        schema: The result's schema, which identifies the files in `value`.
        output_directory: Where to save the files, if anywhere.
        save_hint: How to save the files. It is printed if there are files and no `output_directory`.
        quiet: Save the files, but do not print `value`.
    """
    if (
        isinstance(value, File)
        and _get_file_size(value) is not None
        and output_directory is None
        and not sys.stdout.isatty()
    ):
        async for chunk in network.stream_file(value):
            sys.stdout.buffer.write(chunk)
        return
    unsaved_files: list[File] = []

    async def summarize_files(node: Any, schema: SchemaView) -> Any:
        if (
            schema.is_file
            and isinstance(node, dict)
            and ("content" in node or LINK_PATTERN.fullmatch(str(node.get("url"))))
        ):
            node = parse_response(File, node)
        if isinstance(node, dict):
            return {key: await summarize_files(item, schema.get_field(key)) for key, item in node.items()}
        if isinstance(node, list):  # the schema of a streaming skill describes one chunk, not the list
            is_array = "array" in schema.types
            return [
                await summarize_files(item, schema.get_item(index) if is_array else schema)
                for index, item in enumerate(node)
            ]
        if not isinstance(node, File):
            return node
        summary = node.model_copy(update={"content": None}).to_dict()
        if (byte_count := _get_file_size(node)) is None:
            return summary
        if output_directory is None:
            unsaved_files.append(node)
            return summary | {"bytes": byte_count}
        path = await _save_file(network, node, output_directory.expanduser())
        summary.pop("url", None)
        return summary | {"bytes": byte_count, "path": str(path)}

    printable = await summarize_files(value, schema)
    if not quiet:
        print(escape_controls(printable) if isinstance(printable, str) else format_json(printable))
    if unsaved_files:
        print_message(f"To save the files: {save_hint}")


def list_review_files(wait: Wait) -> list[File]:
    """Return the files in the arguments of the approval `wait` that are inline or in its task's blob store."""

    def iter_files(node: Any) -> Iterator[File]:
        if isinstance(node, dict) and ("mediaType" in node or BlobReference.from_url(node.get("url"))):
            with suppress(ValidationError):
                if (file := File.model_validate(node)).url is None or BlobReference.from_url(file.url):
                    yield file
                return
        for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from iter_files(item)

    return list(iter_files(wait.arguments))


async def save_review_files(network: Network, waits: list[Wait], output_directory: Path) -> None:
    """Save the files that the approvals among `waits` cover, and print their paths on stderr."""
    for wait in waits:
        for file in list_review_files(wait):
            path = await _save_file(network, file, output_directory.expanduser(), wait.task_id)
            print_message(f"Saved {path} for review.")


def _get_file_size(file: File) -> int | None:
    """Return None for a file that is neither inline nor in an agent's blob store, and so is not downloaded."""
    if file.content is not None:
        return len(file.content)
    match = LINK_PATTERN.fullmatch(file.url or "")
    return BlobReference.from_name(match["name"]).size if match else None


async def _save_file(network: Network, file: File, directory: Path, task_id: str | None = None) -> Path:
    """The name comes from the agent, so only its sanitized base name is used, and no file is overwritten."""
    base_name = Path(re.sub(r"[^\w. -]", "_", re.split(r"[/\\]", file.name or "")[-1])[-60:].strip(". -") or "result")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        names = (f"{base_name.stem}-{number}{base_name.suffix}" if number > 1 else base_name for number in count(1))
        path = next(directory / candidate for candidate in names if not (directory / candidate).exists())
        path.touch(exist_ok=False)
        try:
            await network.save_file(file, path, task_id=task_id)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise DeputeError(f"Cannot write to {directory} ({error.strerror}). Pass another --output.") from None
    return path
