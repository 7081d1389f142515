"""A call of a skill, with validated arguments."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from types import MappingProxyType
from typing import Any

from depute.engine.log.events import ArgumentsResolved
from depute.engine.resources import AgentResources
from depute.protocol.blobs import BlobReference
from depute.protocol.delegation import CallOptions, TaintLabel
from depute.protocol.errors import Forbidden, InvalidParams, TooLarge
from depute.protocol.files import iter_files
from depute.protocol.models import Message
from depute.skills.defaults import DataPath, split_defaults
from depute.skills.skill import KeywordValidator, MessageHandler, ResolvedArguments, Skill

_MAX_FILE_URLS = 100


def check_access(skill: Skill, scopes: Collection[str], options: CallOptions) -> None:
    """Raise Forbidden unless a caller with `scopes` may call `skill` with `options`."""
    if skill.scopes and (missing := set(skill.scopes).difference(scopes)):
        raise Forbidden(f"{skill.full_name} needs a token with the scope {', '.join(sorted(missing))}.")
    if options.only_pure and skill.policy.has_effect:
        raise Forbidden(f"The call may only reach a pure skill, and {skill.full_name} is {skill.effect}.")


class SkillInvocation:
    """Raises InvalidParams if `data` or the call's context does not fit the skill.

    Args:
        is_inferred: The skill or its arguments were inferred from the caller's text.
        default_paths: For stored data, the locations of the defaults that were resolved at admission.
    """

    __slots__ = (
        "arguments",
        "context",
        "data",
        "default_paths",
        "is_inferred",
        "options",
        "request",
        "shown_data",
        "skill",
    )

    def __init__(
        self,
        skill: Skill,
        data: Any,
        request: Message,
        options: CallOptions,
        *,
        is_inferred: bool = False,
        default_paths: Sequence[DataPath] = (),
    ) -> None:
        self.skill, self.request, self.options, self.is_inferred = skill, request, options, is_inferred
        if isinstance(skill, MessageHandler):
            resolved = ResolvedArguments(skill.read_arguments(request), data, ())
        else:
            resolved = skill.restore_arguments(data, default_paths) if default_paths else skill.resolve_arguments(data)
        self.arguments, self.data, self.default_paths = resolved
        self.shown_data = self.data
        """What an approver sees: `data`, with the values that a framework's validators changed."""
        if skill.validate_keywords:
            self._apply_validator(skill.validate_keywords)
        self.context: Any = None
        if skill.context:
            self.context = skill.context.parse(options.context or {}, f"Bad context for {skill.full_name}")
        elif skill.runtime_parameter:
            self.context = MappingProxyType(deepcopy(options.context or {}))

    def _apply_validator(self, validate: KeywordValidator) -> None:
        self.arguments, changed = validate(self.get_explicit_data(), self.arguments)
        if not changed:
            return
        self.shown_data = self.data | changed
        # Store the validated values if they validate to themselves, so that a generated one survives a restart.
        with suppress(InvalidParams):
            if validate(self.shown_data, self.skill.read_arguments(self.shown_data))[0] == self.arguments:
                self.data, self.default_paths = self.shown_data, ()

    def may_need_approval(self, taint_labels: Collection[TaintLabel] | None) -> bool:
        """Whether the skill's `approval` option, or a forced approval such as by `taint_labels`, can apply."""
        return self.skill.approval.mode != "never" or self.get_forced_approval_reason(taint_labels) is not None

    def get_forced_approval_reason(self, taint_labels: Collection[TaintLabel] | None) -> str | None:
        """Return why the call needs approval regardless of the skill's `approval` option."""
        skill = self.skill
        if not skill.policy.has_effect:
            return None
        # The skill's own `untrusted` label describes its result, which does not exist before the approval.
        if taint_labels and "untrusted" in taint_labels and "sensitive" in {*taint_labels, *skill.taint_labels}:
            return "its delegation tree has read untrusted content and accesses private data"
        if self.is_inferred:
            return "the skill was guessed from the caller's words"
        if self.options.is_picked and skill.is_external:
            return "it calls an external agent, and a model or a ranking picked it"
        return None

    def to_event(self, time: datetime) -> ArgumentsResolved:
        """Return the event from which recovery rebuilds exactly these arguments."""
        return ArgumentsResolved(self.data, self.is_inferred, time, list(self.default_paths) or None)

    def get_sent_data(self) -> Any:
        """Return the data without the resolved defaults."""
        return split_defaults(self.data, self.default_paths)[0]

    def get_explicit_data(self) -> Any:
        """Return the data for a function that validates it again, and so evaluates the defaults again."""
        return self.skill.get_explicit_data(self.data, self.default_paths)

    async def validate_files(self, resources: AgentResources, task_id: str) -> None:
        """Refuse a call whose files were not uploaded, or point to an address that callers may not reach."""
        files = iter_files(self.arguments) if self.skill.takes_files else ()
        references = {file.url: BlobReference.from_url(file.url) for file in files if file.url is not None}
        urls = [url for url, reference in references.items() if reference is None]
        if len(urls) > _MAX_FILE_URLS:
            raise TooLarge(f"The call has {len(urls)} files by URL. A call has at most {_MAX_FILE_URLS} files by URL.")
        await asyncio.gather(*(resources.ssrf_policy.validate_url(url, "url") for url in urls))
        if len(urls) < len(references):
            await resources.files.accept_uploads(task_id, filter(None, references.values()))
