"""Reads the syntax tree of a function from its source file."""

import ast
import inspect
from collections.abc import Iterator
from types import CodeType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def list_syntax_nodes(code: CodeType) -> list[ast.AST]:
    """Return every node in the source of `code`, breadth first, or an empty list if the source is unavailable."""
    try:
        source = inspect.getsource(code)
        # Dedenting would fail on a multi-line string that is indented less than its `def`.
        return list(ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)))
    except OSError, SyntaxError:  # the lines of a lambda need not be a complete statement
        return []


def iter_body_nodes(code: CodeType) -> Iterator[ast.AST]:
    """Yield the nodes in the body of the function of `code`, without those of its nested functions."""
    function = next((node for node in list_syntax_nodes(code) if isinstance(node, _SCOPES)), None)
    if function is None:
        return
    pending: list[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else [*function.body]
    while pending:
        if not isinstance(node := pending.pop(), _SCOPES):
            yield node
            pending.extend(ast.iter_child_nodes(node))
