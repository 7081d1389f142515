"""A function together with the options and schemas that publish it as a skill."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypedDict, get_args

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from depute.errors import DefinitionError, suggest_names
from depute.protocol.base import Json
from depute.protocol.delegation import TaintLabel
from depute.protocol.effects import Effect, get_effect_policy
from depute.protocol.errors import InvalidParams
from depute.protocol.files import FILE_FORMAT
from depute.protocol.tools import MESSAGE_SCHEMA, TOOL_NAME_PATTERN
from depute.retry import RetryPolicy
from depute.skills.approval_policy import ApprovalPolicy, SkillApproval
from depute.skills.argument_edits import get_nested_field, list_aliases, list_field_errors
from depute.skills.callables import get_name
from depute.skills.defaults import DataPath, Defaults, split_defaults
from depute.skills.result import ResultSerializer
from depute.skills.schema import InputParser, find_file_fields, generate_schema
from depute.skills.signature import Signature, describe_unresolved_annotation

_MEDIA_RANGE = re.compile(r"\*/\*|[a-z0-9.+-]+/(\*|[a-z0-9_.+-]+)")


class SkillOptions(TypedDict, total=False):
    """The keyword options of `Agent.skill` and `Agent.on_message`. An invalid one raises DefinitionError."""

    name: str
    """The skill's name: up to 64 letters, digits, `_` and `-`. The default is the function's name."""
    description: str
    """The text by which callers and models select the skill. The default is the function's docstring."""
    args_schema: type[BaseModel] | Json
    """A pydantic model or a JSON Schema that replaces the schema of the signature.

    The function receives its fields by name, or the model as its only parameter.
    """
    effect: Effect
    """What running the skill again would do, which determines crash recovery.

    `pure` only reads, and `idempotent` is safe to repeat: both are replayed after a crash. `consequential`, the
    default, never runs again, and its task fails with an unknown outcome.
    """
    approval: bool | Callable[..., bool | Awaitable[bool]] | ApprovalPolicy
    """Whether a call waits for a person's approval. The default is True, except for pure skills and message handlers.

    A function, sync or async, receives any of the validated arguments by name, and returns whether this call requires
    approval. A result of None counts as True. An `ApprovalPolicy` also says who must approve, and what they may edit.
    """
    examples: Sequence[str]
    """Example requests, which are published on the card and used for ranking."""
    tags: Sequence[str]
    """Keywords, which are published on the card and used for ranking."""
    timeout: float
    """The maximum execution time in seconds. Time spent waiting for a person is not counted."""
    deadline: float | timedelta
    """The working time of a task and its descendants, in seconds. It replaces the server's default `deadline`.

    A `deadline` that the operator sets explicitly, and the remaining time of the caller, still cap it.
    """
    max_delegations: int
    """The number of delegations of a task and its descendants. It replaces the server's default `max_delegations`.

    A `max_delegations` that the operator sets explicitly, and the budget of the task's ancestors, still cap it.
    """
    retry: RetryPolicy
    """Run the function again after it raises. Finished steps and children are not repeated.

    Requires `effect="pure"` or `effect="idempotent"`.
    """
    concurrency: int
    """The maximum number of calls that run at once. A call releases its permit while it sleeps or waits for input."""
    scopes: Sequence[str]
    """The scopes that the caller's token must have."""
    untrusted: bool
    """Whether the result contains untrusted content, such as a web page. This adds a taint label to the task tree."""
    sensitive: bool
    """Whether the skill accesses private data. In a task tree with both taint labels, effects require approval."""
    evictable: bool
    """Whether the function is evicted from memory while it sleeps or waits for a person. The default is False.

    When the wait ends, the function is replayed from its start, and completed runtime calls return their journaled
    results. Requires `effect="pure"` or `effect="idempotent"`.
    """
    input_modes: Sequence[str]
    """For a message handler: the media types of the files that it accepts, such as `image/*`. The default is `*/*`."""
    deduplicate: bool
    """False creates a task for every message, for clients that reuse message ids. Only a pure skill may set it."""


type KeywordValidator = Callable[[Json, dict[str, Any]], tuple[dict[str, Any], Json]]
"""A framework's own validation. It takes a call's data and keywords, and returns the keywords to run with and the
JSON form of those that it changed. It raises InvalidParams."""


class ResolvedArguments(NamedTuple):
    """A call's arguments with every default filled in."""

    keywords: dict[str, Any]
    """What the function is called with."""
    data: Any
    """The same values as JSON data."""
    default_paths: Sequence[DataPath]
    """The locations in `data` of the values that the caller did not send."""


class Skill:
    """A function with its validated options, its arguments parser and its result serializer.

    Args:
        agent: The agent's name.
        function: The callable to publish.
        options: The options that were passed to `Agent.skill`.

    Raises:
        DefinitionError: The function or an option is invalid. The message lists every error.
    """

    is_typed = True
    is_external = False
    """Whether this skill is a proxy for a skill of an external agent."""

    def __init__(self, agent: str, function: Callable[..., Any], options: SkillOptions) -> None:
        self.function = function
        self.validate_keywords: KeywordValidator | None = getattr(function, "_depute_validate_keywords", None)
        self.name: str = options.get("name") or get_name(function)
        self.full_name = f"{agent}.{self.name}"
        self.effect = options.get("effect", "consequential")
        self.policy = get_effect_policy(str(self.effect))
        self.evictable = options.get("evictable", False)
        self.declares_effect = "effect" in options
        self.timeout = options.get("timeout")
        deadline = options.get("deadline")
        self.deadline = deadline.total_seconds() if isinstance(deadline, timedelta) else deadline
        self.max_delegations = options.get("max_delegations")
        self.retry = options.get("retry")
        self.concurrency = options.get("concurrency")
        self.examples = options.get("examples", ())
        self.tags = options.get("tags", ())
        self.scopes = options.get("scopes", ())
        self.taint_labels: frozenset[TaintLabel] = frozenset(
            label for label in get_args(TaintLabel) if options.get(label)
        )
        self.input_modes = options.get("input_modes", ("*/*",))
        self._args_schema = options.get("args_schema")
        self.deduplicate = options.get("deduplicate", True)
        self.input_mode = f"application/vnd.depute.{self.full_name}.input.v1+json".lower()
        self.output_mode = f"application/vnd.depute.{self.full_name}.output.v1+json".lower()
        self.approval = SkillApproval(options.get("approval", self.policy.has_effect))

        try:
            signature = self._signature = self._read_signature()
            self.input = self._build_input_parser(options)
            self._defaults = Defaults(self.input.adapter, self.input.schema)
            self.output = self._build_result_serializer()
            self.context: InputParser | None = None
            if signature.context_type is not Any:  # extra fields are allowed: a task tree shares one context
                adapter: TypeAdapter[Any] = TypeAdapter(signature.context_type)
                self.context = InputParser(adapter, generate_schema(adapter, "validation", closed=False))
        except NameError as error:
            raise self._build_definition_error(describe_unresolved_annotation(error)) from None
        except PydanticUserError as error:
            raise self._build_definition_error(
                f"A type has no JSON form: {error.message.partition('. Set `')[0].splitlines()[0]}. "
                "Use JSON types, dates, Decimal, enums, File, or pydantic models of these."
            ) from None
        except (ValueError, TypeError) as error:
            raise self._build_definition_error(f"The schema is invalid: {str(error).splitlines()[0]}.") from None
        self.description = options.get("description") or signature.description
        self.is_async = signature.is_async
        self.streams = signature.streams
        self.runtime_parameter = signature.runtime_parameter
        self.file_fields = find_file_fields(self.input.schema)
        """The parameters that file parts fill, and whether each takes a list."""
        self.takes_files = not self.is_typed or FILE_FORMAT.encode() in to_json(self.input.schema)
        if errors := signature.errors + self._list_option_errors(options):
            raise self._build_definition_error(*errors)

    def read_arguments(self, data: Any) -> dict[str, Any]:
        """The keyword arguments for the function. Raises InvalidParams, naming each bad field."""
        return self._to_keywords(self._validate_arguments(data))

    def resolve_arguments(self, data: Any) -> ResolvedArguments:
        """Validates the caller's `data` and evaluates each default once. Raises InvalidParams."""
        if not self._defaults.exist:
            return ResolvedArguments(self.read_arguments(data), data, ())
        value = self._validate_arguments(data)
        return ResolvedArguments(self._to_keywords(value), *self._defaults.resolve(data, value))

    def restore_arguments(self, data: Any, default_paths: Sequence[DataPath]) -> ResolvedArguments:
        """Rebuilds the arguments from an earlier `resolve_arguments`, with the defaults that it evaluated.

        The data differs only if the skill has gained or lost a defaulted field since. Raises InvalidParams.
        """
        sent, stored = split_defaults(data, default_paths)
        try:
            value = self._validate_arguments(sent)
        except InvalidParams:
            if not stored:
                raise
            return self.resolve_arguments(data)  # a field that had a default may be required now
        value, data, default_paths = self._defaults.restore(sent, value, stored)
        return ResolvedArguments(self._to_keywords(value), data, default_paths)

    def get_explicit_data(self, data: Any, default_paths: Sequence[DataPath]) -> Any:
        """For a function that validates the data itself: resolved `data` without the defaults that it would repeat."""
        sent, stored = split_defaults(data, default_paths)
        return self._defaults.make_explicit(sent, self._validate_arguments(sent), stored) if stored else sent

    def _validate_arguments(self, data: Any) -> Any:
        subject = f"Bad arguments for {self.full_name}"
        value = self.input.parse(data, subject)
        bound_keywords = self._signature.bound_keywords
        if bound_keywords and (overridden := bound_keywords.intersection(self._to_keywords(value))):  # via `**kwargs`
            raise InvalidParams.from_violations(subject, dict.fromkeys(sorted(overridden), "Unknown field"))
        return value

    def _to_keywords(self, value: Any) -> dict[str, Any]:
        return {self._signature.model_parameter: value} if self._signature.model_parameter else dict(value)

    def get_argument(self, keywords: dict[str, Any], path: str) -> Any:
        """Return the validated value in `keywords` of the field with the dotted schema `path`, or None."""
        first, *nested = path.split(".")
        if model_parameter := self._signature.model_parameter:
            return get_nested_field(keywords[model_parameter], [first, *nested])
        names = {alias: name for name, field in self._list_top_level_fields() for alias in list_aliases(field)}
        return get_nested_field(keywords.get(names.get(first, first)), nested)

    def _list_top_level_fields(self) -> list[tuple[str, FieldInfo]]:
        if isinstance(self._args_schema, type):
            return list(self._args_schema.model_fields.items())
        return self._signature.list_fields()

    def _read_signature(self) -> Signature:
        return Signature(self.function)

    def _build_result_serializer(self) -> ResultSerializer:
        return ResultSerializer(self._signature.returns, raw=not self.is_typed)

    def _build_input_parser(self, options: SkillOptions) -> InputParser:
        return self._signature.build_input_parser(options.get("args_schema"))

    def _list_option_errors(self, options: SkillOptions) -> list[str]:
        valid_options = SkillOptions.__annotations__
        errors = [
            f"There is no option `{name}`. {suggest_names(name, valid_options)}"
            for name in options
            if name not in valid_options
        ]
        if not re.fullmatch(TOOL_NAME_PATTERN, self.name):
            errors.append(f"name={self.name!r} is invalid. Pass `name=` with up to 64 letters, digits, `_` and `-`.")
        if not self.description:
            errors.append("The skill has no description. Write a docstring, or pass `description=`.")
        if self.effect not in get_args(Effect):
            errors.append(f"`effect` cannot be {self.effect!r}. {suggest_names(str(self.effect), get_args(Effect))}")
        if not self.policy.has_effect and options.get("approval"):
            errors.append('A pure skill never requires approval. Remove `approval`, or use effect="idempotent".')
        if self.evictable and not self.policy.is_replayable:
            errors.append(
                '`evictable` replays the function after each wait, so it needs effect="pure" or "idempotent".'
            )
        if self.retry is not None and not isinstance(self.retry, RetryPolicy):
            errors.append(f"`retry` must be a RetryPolicy, not {self.retry!r}.")
        if self.retry and not self.policy.is_replayable:
            errors.append(
                '`retry` would repeat a consequential effect, so it needs effect="pure" or "idempotent". To retry one '
                "step, use `runtime.with_options(retry=...)`."
            )
        if "input_modes" in options and self.is_typed:
            errors.append("`input_modes` applies only to a message handler. A `File` parameter accepts any type.")
        if not isinstance(self.input_modes, list | tuple) or not all(
            isinstance(mode, str) and _MEDIA_RANGE.fullmatch(mode) for mode in self.input_modes
        ):
            errors.append(
                f"`input_modes` must be a list of lowercase media types, such as image/*, not {self.input_modes!r}."
            )
        if not self.deduplicate and self.policy.has_effect:
            errors.append("With deduplicate=False a retry would repeat the effect, so only a pure skill may set it.")
        errors += self.approval.list_errors(self._signature)
        if self.is_typed:
            errors += list_field_errors(self.approval.edit_rules, self.input.schema)
        elif self.approval.edit_rules:
            errors.append("A message handler has no fields, so its ApprovalPolicy cannot have `editable`.")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            errors.append(f"`timeout` must be a number of seconds above 0, not {self.timeout!r}.")
        if self.deadline is not None and not (type(self.deadline) in (int, float) and 0 < self.deadline < math.inf):
            errors.append(f"`deadline` must be a timedelta or a number of seconds above 0, not {self.deadline!r}.")
        if self.max_delegations is not None and not (type(self.max_delegations) is int and self.max_delegations > 0):
            errors.append(f"`max_delegations` must be an integer above 0, not {self.max_delegations!r}.")
        if self.concurrency is not None and not (isinstance(self.concurrency, int) and self.concurrency > 0):
            errors.append(f"`concurrency` must be an integer above 0, not {self.concurrency!r}.")
        for name, values in (("examples", self.examples), ("tags", self.tags), ("scopes", self.scopes)):
            if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
                errors.append(f"`{name}` must be a list of strings, not {values!r}.")
        return errors

    def _build_definition_error(self, *errors: str) -> DefinitionError:
        return DefinitionError("\n  - ".join([f"The skill {self.full_name} cannot be used:", *errors]))


class MessageHandler(Skill):
    """A skill that receives the `Message` itself, and therefore has no schema."""

    is_typed = False

    def read_arguments(self, data: Any) -> dict[str, Any]:
        """Return a copy of the message `data` as the handler's keyword argument."""
        return dict.fromkeys(self._signature.parameters, data.model_copy(deep=True))

    def _build_input_parser(self, options: SkillOptions) -> InputParser:
        if len(self._signature.parameters) != 1 or "args_schema" in options:
            self._signature.errors.append(
                "A message handler takes one parameter, the `Message`, and optionally a `Runtime`."
            )
        return InputParser(TypeAdapter(Any), MESSAGE_SCHEMA)
