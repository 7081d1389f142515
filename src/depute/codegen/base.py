"""The base classes of generated clients and models. Users commit code that imports these names."""

import copy
import inspect
from collections.abc import Coroutine
from datetime import datetime
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Final, Self

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

from depute.client.handle import Handle
from depute.client.network import Context, Network
from depute.client.sync import BlockingNetwork, SyncHandle
from depute.errors import DeputeError
from depute.protocol.base import Json
from depute.protocol.directory import Match
from depute.remote.results import get_type_adapter
from depute.skills.delegating_client import DelegatingClient

if TYPE_CHECKING:
    from depute.engine.runtime import Runtime

type _AsyncCaller = Network | Runtime
type _SyncCaller = BlockingNetwork | Runtime


class Omitted(Enum):
    """The type of `OMITTED`."""

    OMITTED = "OMITTED"

    def __repr__(self) -> str:
        return "OMITTED"


OMITTED: Final = Omitted.OMITTED
"""The default of an optional argument. It is not sent, so the agent applies its own default."""


class TypedModel(BaseModel):
    """A generated model. It keeps the fields that a newer agent has added in `model_extra`."""

    model_config = ConfigDict(
        extra="allow", validate_by_name=True, serialize_by_alias=True, protected_namespaces=(), defer_build=True
    )

    __identifying_fields__: ClassVar[list[list[str]]] = []
    """The fields that select this model in a union. If none of a list is set, the default of its first is sent."""


def is_none(value: object) -> bool:
    """The `exclude_if` of an optional field whose schema does not allow null."""
    return value is None


def _convert_models(value: Any) -> Any:
    """Replace each generated model with a dict of the fields that were set, since its defaults may be outdated."""
    if isinstance(value, TypedModel):
        members = {}
        identifying_names = {
            names[0] for names in value.__identifying_fields__ if value.model_fields_set.isdisjoint(names)
        }
        for name, field in type(value).model_fields.items():
            member = getattr(value, name)
            is_set = name in value.model_fields_set or name in identifying_names or _is_mutated_default(member, field)
            if is_set and not (field.exclude_if and field.exclude_if(member)):
                members[field.serialization_alias or name] = member
        value = (value.model_extra or {}) | members
    if type(value) is dict:
        return {key: _convert_models(member) for key, member in value.items()}
    return [_convert_models(item) for item in value] if type(value) in (list, tuple) else value


def _is_mutated_default(value: Any, field: FieldInfo) -> bool:
    is_mutable = isinstance(value, list | dict | tuple | TypedModel)
    annotation: Any = field.annotation
    return is_mutable and value != get_type_adapter(annotation).validate_python(field.default)


class _SkillCaller[CallerT]:
    _default_agent: ClassVar[str]
    _caller_description: ClassVar[str]

    def __init__(self, caller: CallerT, *, agent: str | None = None) -> None:
        if not self._accepts_caller(caller):
            raise TypeError(
                f"{type(self).__name__} takes {self._caller_description}, not a {type(caller).__name__}. "
                "The generated module has a client and a starter for a Network, and a Sync version of each."
            )
        self._caller = caller
        self._agent = agent or self._default_agent
        self._skill: str | Match | None = None
        self._options: Json = {}

    @staticmethod
    def _accepts_caller(caller: object) -> bool:
        raise NotImplementedError

    def _copy_with_options(self, skill: str | Match | None, **options: Any) -> Self:
        options = {name: value for name, value in options.items() if value is not None}
        if options and _is_runtime(self._caller):
            raise DeputeError(
                f"A delegation has no option {', '.join(options)}. Its idempotency key is derived from the task, and "
                f"a timeout or retries are set with {type(self).__name__}(runtime.with_options(...))."
            )
        client = copy.copy(self)
        client._skill, client._options = skill or self._skill, self._options | options
        return client

    def _build_call(self, skill_id: str, arguments: Any) -> tuple[str | Match, Any]:
        if type(arguments) is dict:
            arguments = {name: value for name, value in arguments.items() if value is not OMITTED}
        return self._skill or f"{self._agent}.{skill_id}", _convert_models(arguments)


def _is_runtime(caller: object) -> bool:
    """`isinstance` would make every script that uses a client import the engine."""
    return hasattr(caller, "delegate")


class _Client[CallerT](_SkillCaller[CallerT], DelegatingClient):
    def with_options(
        self,
        *,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        timeout: float | None = None,
        skill: str | Match | None = None,
    ) -> Self:
        """Return a client whose calls use these options. An omitted option keeps its value.

        Args:
            key: An idempotency key. Calls by one caller with the same key are one task.
            context: Read-only data for every skill in the task's tree.
            conversation: The `context_id` of an earlier task, to continue its conversation.
            timeout: The maximum wait in seconds. It does not limit the task.
            skill: The skill to call instead of the method's own, such as the result of `choose`. It must accept the
                same arguments and return the same fields.

        Raises:
            DeputeError: The client has a `Runtime`, and an option other than `skill` is given.
        """
        return self._copy_with_options(skill, key=key, context=context, conversation=conversation, timeout=timeout)


class TypedClient(_Client[_AsyncCaller]):
    """A generated client. Each method calls one skill, and raises what `Network.call` or `Runtime.delegate` raises.

    Args:
        caller: A `Network`, or the `Runtime` of an `async def` skill.
        agent: The agent's name in the network, if it is not the name that the client was generated for.

    Raises:
        TypeError: `caller` has another type.
    """

    _caller_description = "a Network or a Runtime"

    def __init_subclass__(cls) -> None:
        # A method is a plain `def` that returns the runtime's own coroutine, so a missing `await` fails the task.
        # Frameworks and `create_autospec` must still see a coroutine function.
        if TypedClient in cls.__bases__:
            for name, member in vars(cls).items():
                if inspect.isfunction(member) and not name.startswith("_"):
                    inspect.markcoroutinefunction(member)

    @staticmethod
    def _accepts_caller(caller: object) -> bool:
        return isinstance(caller, Network) or _is_runtime(caller)

    def _send(self, skill_id: str, arguments: Any, returns: Any) -> Coroutine[Any, Any, Any]:
        call = self._caller.call if isinstance(self._caller, Network) else self._caller.delegate
        return call(*self._build_call(skill_id, arguments), returns=returns, **self._options)


class SyncTypedClient(_Client[_SyncCaller]):
    """A blocking `TypedClient`, whose `caller` is a `SyncNetwork` or the `Runtime` of a plain `def` skill."""

    _caller_description = "a SyncNetwork or a Runtime"

    @staticmethod
    def _accepts_caller(caller: object) -> bool:
        return isinstance(caller, BlockingNetwork) or _is_runtime(caller)

    def _send(self, skill_id: str, arguments: Any, returns: Any) -> Any:
        caller, call = self._caller, self._build_call(skill_id, arguments)
        if isinstance(caller, BlockingNetwork):
            return caller.call(*call, returns=returns, **self._options)
        return caller.sync(caller.delegate(*call, returns=returns))


class _Starter[CallerT](_SkillCaller[CallerT]):
    def with_options(
        self,
        *,
        key: str | None = None,
        context: Context = None,
        conversation: str | None = None,
        start_at: datetime | None = None,
        skill: str | Match | None = None,
    ) -> Self:
        """As `TypedClient.with_options`. The skill does not start before `start_at`, which must have a time zone."""
        return self._copy_with_options(skill, key=key, context=context, conversation=conversation, start_at=start_at)


class TypedStarter(_Starter[Network]):
    """As `TypedClient`, for a `Network` only. Each method returns a `Handle` once the agent has stored the task."""

    _caller_description = "a Network"

    @staticmethod
    def _accepts_caller(caller: object) -> bool:
        return isinstance(caller, Network)

    async def _send(self, skill_id: str, arguments: Any, returns: Any) -> Handle[Any]:
        return await self._caller.start(*self._build_call(skill_id, arguments), returns=returns, **self._options)


class SyncTypedStarter(_Starter[BlockingNetwork]):
    """A blocking `TypedStarter`, whose `caller` is a `SyncNetwork`."""

    _caller_description = "a SyncNetwork"

    @staticmethod
    def _accepts_caller(caller: object) -> bool:
        return isinstance(caller, BlockingNetwork)

    def _send(self, skill_id: str, arguments: Any, returns: Any) -> SyncHandle[Any]:
        return self._caller.start(*self._build_call(skill_id, arguments), returns=returns, **self._options)
