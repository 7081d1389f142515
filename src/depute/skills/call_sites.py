"""Finds the string literals and f-strings that a skill's source passes to `ask_caller` and `is_patched`."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from depute.protocol.base import compute_digest

_METHODS = ("ask_caller", "is_patched")
_DIGEST_LENGTH = 8


class TextTemplate(NamedTuple):
    """A string literal or an f-string."""

    literals: tuple[str, ...]
    """The text before, between and after the `expressions`."""
    expressions: tuple[str, ...]
    function: str
    """The name of the function that contains the call."""

    @property
    def digest(self) -> str:
        """A short hash of `literals`."""
        return compute_digest(self.literals)[:_DIGEST_LENGTH]

    def extract_values(self, text: str) -> list[str] | None:
        """Return the values for which this template produces `text`, or None if there are none."""
        if not self.expressions:
            return [] if text == self.literals[0] else None
        prefix, *separators, suffix = self.literals
        start, end, values = len(prefix), len(text) - len(suffix), []
        if start > end or not (text.startswith(prefix) and text.endswith(suffix)):
            return None
        for separator in separators:  # a regular expression would backtrack on a long value
            if (index := text.find(separator, start, end)) < 0:
                return None
            values.append(text[start:index])
            start = index + len(separator)
        return [*values, text[start:end]]


class CallSites(NamedTuple):
    """The templates in a skill's file, and in the files beside it that it imports, in source order."""

    questions: list[TextTemplate]
    patch_ids: list[TextTemplate]


def find_call_sites(function: Callable[..., Any]) -> CallSites:
    """Read the source now, since a deploy may replace the files while the process runs."""
    variables = getattr(function, "__globals__", {})
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    modules = (
        value if inspect.ismodule(value) else sys.modules.get(value.__module__)
        for value in variables.values()
        if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)
    )
    imported_files = {vars(module).get("__file__") or "" for module in modules if module}
    sites = CallSites([], [])
    for path in sorted(other for other in {file, *imported_files} if Path(other).parent == Path(file).parent):
        linecache.checkcache(path)
        questions, patch_ids = _parse_call_sites("".join(linecache.getlines(path)))
        sites.questions.extend(questions)
        sites.patch_ids.extend(patch_ids)
    return sites


def find_templates(templates: Sequence[TextTemplate], text: str) -> list[TextTemplate]:
    """Return those of `templates` that can produce `text`, the one with the most literal text first."""
    matches = (template for template in templates if template.extract_values(text) is not None)
    return sorted(matches, key=lambda template: -sum(map(len, template.literals)))


@lru_cache(maxsize=256)
def _parse_call_sites(source: str) -> CallSites:
    sites = CallSites([], [])
    if not any(method in source for method in _METHODS):
        return sites
    try:
        module = ast.parse(source)
    except SyntaxError:
        return sites
    templates_by_method = dict(zip(_METHODS, sites, strict=True))

    def visit_scope(scope: ast.AST, outer_assignments: Mapping[str, list[ast.expr]]) -> None:
        nodes, assignments = list(_iter_scope_nodes(scope)), dict[str, list[ast.expr]]()
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    assignments.setdefault(name, []).append(value)
        assignments = {**outer_assignments, **assignments}
        for node in nodes:
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    visit_scope(node, assignments)
                case ast.Call(ast.Attribute(_, method), arguments, keywords) if method in _METHODS:
                    for text in arguments[:1] or [
                        item.value for item in keywords if item.arg in ("question", "patch_id")
                    ]:
                        templates_by_method[method] += _iter_templates(text, assignments, getattr(scope, "name", ""))

    visit_scope(module, {})
    return sites


def _iter_scope_nodes(parent: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `parent` in source order, without those inside its nested functions."""
    for node in ast.iter_child_nodes(parent):
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _iter_scope_nodes(node)


def _iter_templates(node: ast.expr, assignments: Mapping[str, list[ast.expr]], function: str) -> Iterator[TextTemplate]:
    match node:
        case ast.Constant(str(text)):
            yield TextTemplate((text,), (), function)
        case ast.JoinedStr(parts):
            literals, expressions = [""], []
            for part in parts:
                if isinstance(part, ast.FormattedValue):
                    expressions.append(ast.unparse(part.value))
                    literals.append("")
                else:
                    literals[-1] += ast.literal_eval(part)
            if any(literals):
                yield TextTemplate(tuple(literals), tuple(expressions), function)
        case ast.IfExp(_, body, alternative):
            for branch in (body, alternative):
                yield from _iter_templates(branch, assignments, function)
        case ast.Name(name):
            for value in assignments.get(name, ()):
                yield from _iter_templates(value, {}, function)
