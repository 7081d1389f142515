"""What skills keep beyond one task: the state of a conversation, and long-term memory."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from depute.auth.caller import SCHEDULE_PREFIX
from depute.clock import to_microseconds
from depute.engine.context import ExecutionContext
from depute.engine.journal import Operation, SimpleCall, run_journaled
from depute.engine.operations.awaiting import AwaitChecker, must_be_awaited
from depute.engine.operations.compensation import get_active_context
from depute.engine.operations.history import load_conversation_messages
from depute.errors import DeputeError
from depute.protocol.base import Json, Model, compute_digest
from depute.protocol.delegation import TaintLabel
from depute.protocol.errors import InternalError
from depute.protocol.models import Message
from depute.remote.file_transfer import find_reference
from depute.remote.messages import to_json_data
from depute.remote.results import get_type_adapter
from depute.retry import call_with_retry
from depute.skills.signature import Injected
from depute.storage.checksums import append_checksum, has_wrong_checksum
from depute.storage.interfaces import ConditionalWrite

MAX_VALUE_BYTES = 1024 * 1024

Namespace = str | Sequence[str]


class _Document(Model):
    value: Any
    taint_labels: list[TaintLabel] | None = Field(None, alias="marks")
    """Those of its writers, which its readers inherit."""
    cleared_at: int | None = Field(None, alias="since")
    """When a conversation was last cleared, in microseconds."""
    write_ids: list[str] | None = Field(None, alias="writes")
    """The last writes by format 1, which committed a write before its journal entry."""


class _JournaledValues(Injected):
    """A replay sees the values that the first run saw. A write commits in one transaction with its journal entry."""

    def __init__(self, context: ExecutionContext, await_checker: AwaitChecker, namespace: str, scope: str) -> None:
        self._function_context = context
        self._await_checker = await_checker
        self._namespace = namespace
        self._scope = scope

    @property
    def _context(self) -> ExecutionContext:
        return get_active_context(self._function_context)

    async def _run_call(self, action: str, arguments: Any, execute: Callable[[Operation], Awaitable[None]]) -> Any:
        call = SimpleCall("step", f"{self._namespace}.{action}", [self._scope, arguments], execute)
        return await run_journaled(self._context, call)

    async def _read_once(self, action: str, arguments: Any, read: Callable[[], Awaitable[Any]]) -> Any:
        async def execute(operation: Operation) -> None:
            operation.record_result(value=await call_with_retry(read, float("inf")))

        return await self._run_call(action, arguments, execute)

    async def _load_documents(self, prefix: str = "") -> dict[str, _Document]:
        stored = await self._context.resources.storage.values.list_prefix(self._namespace, self._scope + prefix)
        documents = {key: self._decode_document(data) for key, data in stored.items()}
        for document in documents.values():
            self._context.add_taint_labels(document.taint_labels)
        return documents

    async def _write_once(
        self,
        action: str,
        arguments: Any,
        path: str,
        update: Callable[[_Document | None], _Document | None],
        get_result: Callable[[Any], Any] = lambda _: None,
    ) -> Any:
        """Replace a document by compare-and-set, which holds across replicas. A lock spares local tasks the retries.

        Args:
            update: Maps the document to its replacement. None stands for no document.
            get_result: Maps the new value to the call's result.
        """
        context, key = self._context, self._scope + path
        load = partial(context.resources.storage.values.get, self._namespace, key)
        task_id = context.header.id if self._namespace == "state" else None  # the state is deleted with its last writer

        async def execute(operation: Operation) -> None:
            async with context.resources.value_locks.setdefault(key, asyncio.Lock()):
                while True:
                    expected = await call_with_retry(load, float("inf"))
                    old = self._decode_document(expected) if expected else None
                    if (
                        old
                        and old.write_ids
                        and compute_digest([context.header.id, operation.key])[:16] in old.write_ids
                    ):
                        return operation.record_result(value=get_result(old.value))
                    new = update(old)
                    data = self._encode_document(new, old) if new else None
                    write = ConditionalWrite(self._namespace, key, expected, data, task_id)
                    if await operation.record_result_with_write(write, new and get_result(new.value)):
                        return None

        return await self._run_call(action, arguments, execute)

    def _decode_document(self, data: bytes) -> _Document:
        if has_wrong_checksum(data):
            raise InternalError(
                f"A value in runtime.{self._namespace} does not match its checksum, so the agent's database is "
                "damaged. Restore it from a backup."
            )
        return _Document.model_validate_json(data)

    def _encode_document(self, document: _Document, previous: _Document | None) -> bytes:
        if reference := find_reference(document.value):
            raise DeputeError(
                f"runtime.{self._namespace} cannot hold the file {reference.urn}, because no other task could read "
                "it. Copy it to your own storage with runtime.save_file, and store that location."
            )
        document.taint_labels = sorted({*(document.taint_labels or ()), *(self._context.taint_labels or ())}) or None
        document.write_ids = previous.write_ids if previous else None
        if len(data := document.to_json()) > MAX_VALUE_BYTES:
            raise DeputeError(
                f"A value in runtime.{self._namespace} may take {MAX_VALUE_BYTES} bytes at most, and this one takes "
                f"{len(data)}."
            )
        return append_checksum(data)


def get_caller_scope(context: ExecutionContext) -> str:
    """An agent calls on behalf of many people, so private data belongs to the caller and the person together."""
    owner, partition = context.header.owner, context.invocation.options.partition
    # A schedule has one scope, whoever triggers it.
    person = owner if owner.startswith(SCHEDULE_PREFIX) else context.header.person
    return compute_digest([owner, person, partition] if partition else [owner, person])


def _convert_value(value: Any, returns: Any) -> Any:
    return value if returns is None else get_type_adapter(returns).validate_json(to_json(value))


class State(_JournaledValues):
    """One caller's conversation with this agent: its messages, and fields that the skills define.

    Values are JSON data. All fields together may take 1 MiB; a larger write raises DeputeError.
    """

    def __init__(self, context: ExecutionContext, await_checker: AwaitChecker) -> None:
        scope = compute_digest([get_caller_scope(context), context.header.context_id])
        super().__init__(context, await_checker, "state", scope)

    @property
    def id(self) -> str:
        """Identifies this caller's conversation, for state that is kept elsewhere. No other caller has the same id."""
        return self._scope

    @must_be_awaited
    async def fields(self) -> Json:
        """Return all fields, by name."""
        fields: Json = await self._read_once("fields", None, self._load_fields)
        return fields

    @must_be_awaited
    async def get(self, name: str, default: Any = None, *, returns: Any = None) -> Any:
        """Return the field `name` as the type `returns`, or `default` if it is not set."""

        async def read() -> Json:
            return {key: value for key, value in (await self._load_fields()).items() if key == name}

        is_format_1 = self._context.header.version == 1  # whose journals hold all fields for each read
        fields = await (self.fields() if is_format_1 else self._read_once("get", name, read))
        return _convert_value(fields[name], returns) if name in fields else default

    @must_be_awaited
    async def update(self, fields: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Set the fields in `fields` and `more`, and leave the others unchanged."""
        data = to_json_data({**(fields or {}), **more}, "The state")
        await self._edit_fields("update", data, lambda old: old | data)

    @must_be_awaited
    async def change(self, name: str, function: Callable[[Any], Any], default: Any = None) -> Any:
        """Atomically replace the field `name` by `function` of its value, and return the new value.

        Args:
            function: May be called more than once, so it must have no side effects.
            default: What `function` receives if the field is not set.
        """

        def edit(old: Json) -> Json:
            return old | {name: to_json_data(function(deepcopy(old.get(name, default))), f"The field {name}")}

        return (await self._edit_fields("change", name, edit, result_field=name)).get(name)

    @must_be_awaited
    async def delete(self, *names: str) -> None:
        """Remove the fields `names`, if they are set."""
        await self._edit_fields("delete", names, lambda old: {name: old[name] for name in old if name not in names})

    @must_be_awaited
    async def clear(self) -> None:
        """Remove all fields, and exclude the tasks before this one from `messages`."""
        cleared_at = to_microseconds(self._context.header.created)
        await self._write_once("clear", None, "", lambda _: _Document(value={}, cleared_at=cleared_at))

    @must_be_awaited
    async def messages(self, tasks: int = 20) -> list[Message]:
        """Return the request and outcome of the last `tasks` tasks that ran and ended, then this task's request.

        The list suits a language model: it has no approval notices, and no request that was never approved.
        """

        async def read() -> list[Json]:
            cleared_at = next((document.cleared_at for document in (await self._load_documents()).values()), None)
            messages = await load_conversation_messages(self._context, tasks, cleared_at or 0)
            return [message.to_dict() for message in messages]

        return [Message.model_validate(message) for message in await self._read_once("messages", tasks, read)]

    async def _load_fields(self) -> Json:
        return next((document.value for document in (await self._load_documents()).values()), {})

    async def _edit_fields(
        self, action: str, arguments: Any, edit: Callable[[Json], Json], result_field: str | None = None
    ) -> Json:
        def update(old: _Document | None) -> _Document:
            if old and result_field is not None:
                self._context.add_taint_labels(old.taint_labels)
            return old.model_copy(update={"value": edit(old.value)}) if old else _Document(value=edit({}))

        def get_result(fields: Json) -> Json:
            return {} if result_field is None else {result_field: fields.get(result_field)}

        result: Json = await self._write_once(action, arguments, "", update, get_result)
        return result


class Memory(_JournaledValues):
    """JSON values of up to 1 MiB by namespace and key, kept until they are deleted.

    A namespace is a string or a tuple of strings. Any other namespace or key raises DeputeError.
    """

    def __init__(self, context: ExecutionContext, await_checker: AwaitChecker, *, is_shared: bool = False) -> None:
        super().__init__(context, await_checker, "store", "shared" if is_shared else get_caller_scope(context))

    @property
    def shared(self) -> Memory:
        """The memory that all of this agent's callers have in common."""
        return Memory(self._context, self._await_checker, is_shared=True)

    @must_be_awaited
    async def get(self, namespace: Namespace, key: str, default: Any = None, *, returns: Any = None) -> Any:
        """Return the value as the type `returns`, or `default` if there is none."""
        path = _build_path(namespace, key)

        async def read() -> Any:
            return [document.value for document in (await self._load_documents(path)).values()]

        values = await self._read_once("get", path, read)
        return _convert_value(values[0], returns) if values else default

    @must_be_awaited
    async def put(self, namespace: Namespace, key: str, value: Any) -> None:
        """Set the value, replacing any earlier one."""
        path, data = _build_path(namespace, key), to_json_data(value, f"The value for {key}")
        await self._write_once("put", [path, data], path, lambda _: _Document(value=data))

    @must_be_awaited
    async def delete(self, namespace: Namespace, key: str) -> None:
        """Remove the value, if there is one."""
        path = _build_path(namespace, key)
        await self._write_once("delete", path, path, lambda _: None)

    @must_be_awaited
    async def list(self, namespace: Namespace, *, returns: Any = None) -> Json:
        """Return the values in `namespace` by key, each as the type `returns`."""
        prefix = _build_path(namespace)

        async def read() -> Json:
            documents = await self._load_documents(prefix)
            return {json.loads(key.removeprefix(self._scope + prefix)): item.value for key, item in documents.items()}

        values = await self._read_once("list", prefix, read)
        return {key: _convert_value(value, returns) for key, value in sorted(values.items())}


def _build_path(namespace: Namespace, key: str | None = None) -> str:
    """The parts are JSON, so that no name is a prefix of another."""
    names = [namespace] if isinstance(namespace, str) else list(namespace)
    if not all(isinstance(name, str) for name in [*names, "" if key is None else key]):
        raise DeputeError("A namespace is a string or a tuple of strings, and a key is a string.")
    return json.dumps(names) + ("" if key is None else json.dumps(key))
