"""Lint codes and findings. Users refer to the codes in CI, so their names and meanings must not change."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Literal

from depute.errors import DeputeError, suggest_names
from depute.protocol.base import Model
from depute.protocol.tools import Tool

Severity = Literal["error", "warning", "note"]

_NEW_SKILL_HINT = "or publish the new version as a separate skill."

RULES: dict[str, tuple[Severity, str]] = {
    "duplicate-agent": ("error", "Rename one of them."),
    "bad-name": ("warning", "Use up to 64 letters, digits, `_` and `-`, and begin with a letter."),
    "unstable-name": ("warning", "Use a unique, descriptive id, such as `convert_currency`."),
    "thin-description": ("warning", "Describe in a sentence what the skill does and what it returns."),
    "no-when-to-use": ("note", 'Add a sentence that begins "Use when" or "Use to".'),
    "no-when-not": ("note", 'Add a sentence that begins "Do not use", naming the most similar unsupported task.'),
    "no-schema": ("note", "Publish a JSON Schema of the arguments in the media-type-schemas extension."),
    "invalid-schema": ("error", "Make the schema valid JSON Schema 2020-12."),
    "undescribed-parameter": ("warning", "Describe it under `Args:` in the docstring, or in its `description`."),
    "no-effect": ("warning", 'Declare `effect` as "pure", "idempotent" or "consequential".'),
    "misleading-effect": ("warning", 'If it has side effects, declare it "idempotent" or "consequential".'),
    "not-durable": (
        "warning",
        'Move its side effects into idempotent `runtime.step` calls, and declare it "idempotent".',
    ),
    "too-many-tools": ("note", "Export only the chooser's best matches for a task."),
    "long-name": ("note", "Shorten the name of the agent or of the skill."),
    "root-not-object": ("warning", "Accept one object of named arguments, and put any union under one of them."),
    "argument-name": ("warning", "Use up to 64 letters, digits, `_`, `.` and `-`."),
    "recursive-schema": ("note", "Flatten it, for instance to a list whose items name their parents."),
    "unportable-pattern": ("note", "Write the pattern without lookaround, back-references and `\\p{...}`."),
    "large-schema": ("warning", "Split the skill, or accept a string instead of a large enum."),
    "confusable": ("warning", "Merge them, or state in each description what distinguishes the skill."),
    "misrouted-example": ("note", "Reword the example, or move it to the skill that it belongs to."),
    "agent-removed": ("error", "Keep it under its old name until its callers have migrated."),
    "skill-removed": ("error", "Keep it under its old id until its callers have migrated."),
    "field-removed": ("error", f"Keep the field, {_NEW_SKILL_HINT}"),
    "field-required": ("error", "Give it a default."),
    "input-narrowed": ("error", f"Continue to accept the old values, {_NEW_SKILL_HINT}"),
    "result-widened": ("error", f"Return only the old values, {_NEW_SKILL_HINT}"),
    "result-removed": ("error", f"Keep the result and its schema, {_NEW_SKILL_HINT}"),
    "rule-changed": ("warning", "Verify manually that existing callers still work."),
    "effect-added": ("error", f"Keep it pure, {_NEW_SKILL_HINT}"),
    "gate-added": ("error", "First update its callers to handle approval waits."),
    "scope-added": ("error", "First issue the new credentials to its callers."),
}
"""Each code's severity and fix."""


class UnknownCode(DeputeError):
    """An `ignore` entry names a lint code that does not exist."""


class Finding(Model):
    """One lint result: `message` describes the problem, and `fix` says how to resolve it."""

    code: str
    severity: Severity
    agent: str | None = None
    """Unset for a finding about all the cards together."""
    skill: str | None = None
    """Unset for a finding about a whole agent."""
    field: str | None = None
    """A path into the arguments or the result, such as `items[].amount`."""
    message: str
    fix: str

    @property
    def subject(self) -> str:
        """`AGENT.SKILL`, `AGENT`, or an empty string for a finding about all cards."""
        return ".".join(filter(None, (self.agent, self.skill)))


def create_finding(code: str, target: Tool | str | None, message: str, field: str | None = None) -> Finding:
    """Create a finding for `target`, which is a skill, an agent's name, or None for all cards."""
    severity, fix = RULES[code]
    agent, skill = (target.agent, target.skill) if isinstance(target, Tool) else (target, None)
    return Finding(
        code=code, severity=severity, agent=agent, skill=skill, field=field or None, message=message, fix=fix
    )


def build_ignore_filter(entries: Iterable[str]) -> Callable[[Finding], bool]:
    """Return a predicate for findings that match `entries`: `CODE`, or `CODE:AGENT.SKILL` with `*` as a wildcard."""
    patterns: dict[str, list[str]] = {}
    for entry in entries:
        code, _, subject = (part.strip() for part in entry.partition(":"))
        if code not in RULES:
            raise UnknownCode(f"`ignore` contains the unknown lint code {code!r}. {suggest_names(code, RULES)}")
        patterns.setdefault(code, []).append(subject or "*")
    return lambda finding: any(
        fnmatchcase(finding.subject, pattern) or finding.agent == pattern for pattern in patterns.get(finding.code, ())
    )
