"""Refuses a step that would reuse an idempotency key from an enclosing scope, and so lose its effect."""

import ast
import builtins
import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from types import CodeType
from typing import Any

from depute.engine.replay.sequencer import CallIdentity
from depute.engine.replay.shared_objects import find_lambda_sources
from depute.errors import DeputeError
from depute.protocol.base import compute_digest
from depute.skills.callables import unwrap_callable

_FRAGMENT_LENGTH = 8
"""Hexadecimal digits. An unrelated string contains so many at a given index with a probability of 2**-32."""
_URL_ORIGIN = re.compile(r"https?://[^/?#]+")
_HTTP_METHODS = {"get", "post", "put", "patch", "delete", "request"}


class KeyMatcher(frozenset[str]):
    """A set of idempotency keys that also matches a string built from one, such as `f"pay-{key}"` or `key[:16]`."""

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, str):
            return False
        text = value.lower()
        return any(key[:_FRAGMENT_LENGTH] in text or key[-_FRAGMENT_LENGTH:] in text for key in self)


class SharedKeyGuard:
    """Tracks the steps of one task that receive the key of an enclosing scope. A replay reaches the same decisions."""

    def __init__(self) -> None:
        self.exposed_keys: set[str] = set()
        """The keys that skill code has read."""
        self._first_uses: dict[tuple[str, str], CallIdentity] = {}
        self._last_call: dict[str, str] = {}
        """By call: the last delivered journal key at which an identical call can be neither a retry nor a poll."""

    def select_keys(self, function: Callable[..., Any], found_strings: Collection[str]) -> set[str]:
        """Return those of `found_strings`, the key-derived inputs of `function`, that it must use as its key."""
        candidates = {text for text in found_strings if any(key in text for key in self.exposed_keys)}
        if not (candidates or uses_names(function, {"idempotency_key"})):  # or the fragment is only a label
            candidates = set(found_strings)
        # Of several derived keys among the inputs, the step may use another one in each call.
        return candidates if len(candidates) == 1 else candidates & self.exposed_keys

    def check_other_arguments(self, key: str, receiver: str, name: str, identity: CallIdentity) -> None:
        """Raise DeputeError if `key` has reached `receiver` before, with other inputs."""
        first = self._first_uses.setdefault((key, receiver), identity)
        if first.digest != identity.digest or not identity.agrees_with(first.captured):
            raise _build_error(name, "an earlier call with different arguments")

    def check_identical_call(self, name: str, identity: CallIdentity, last_delivered_key: str) -> None:
        """Raise DeputeError if the skill has received no result or timer since an identical call that may repeat."""
        if self._last_call.get(_get_call_digest(identity)) == last_delivered_key:
            raise _build_error(name, "an identical call that has not failed")
        self._last_call[_get_call_digest(identity)] = last_delivered_key

    def record_success(self, function: Callable[..., Any], identity: CallIdentity, journal_key: str) -> None:
        """A function that is declared to return None reports no status that the skill could poll or retry."""
        if get_annotations(unwrap_callable(function), format=Format.STRING).get("return") == "None":
            self._last_call[_get_call_digest(identity)] = journal_key


def identify_receiver(function: Callable[..., Any], arguments: Iterable[Any], name: str, identity: CallIdentity) -> str:
    """Return a digest that is equal for steps that pass their key to the same service.

    The service is the function, or the one that a lambda calls. An HTTP request adds its client and its host.
    """
    captured, code = identity.captured or {}, getattr(function, "__code__", None)
    if code and code.co_name == "<lambda>" and (callee := _read_callee(code, code.co_filename)):
        return compute_digest(callee)
    receiver = [name, captured.get("function")]
    if name.rpartition(".")[2] in _HTTP_METHODS:
        origins = (match[0] for item in arguments if isinstance(item, str) and (match := _URL_ORIGIN.match(item)))
        receiver += [captured.get("function.<self>"), next(origins, None)]
    return compute_digest(receiver)


@lru_cache(maxsize=1024)
def _read_callee(code: CodeType, file_name: str) -> str | None:
    """Return the name of the only function, apart from built-ins and classes, that the lambda with `code` calls."""
    names = [
        ast.unparse(node.func)
        for source in find_lambda_sources(code, file_name)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
    ]
    names = [name for name in names if not (hasattr(builtins, name) or name[0].isupper())]
    # The arguments of an HTTP request or of a wrapper, such as `asyncio.to_thread`, select the service.
    is_generic = any(name.rpartition(".")[2] in (*_HTTP_METHODS, "to_thread", "sync") for name in names)
    return names[0] if len(names) == 1 and not is_generic else None


def uses_names(function: Callable[..., Any], names: set[str], *, default: bool = False) -> bool:
    """Whether the source of `function` has one of the identifiers `names`, or `default` if it is unavailable."""
    code = getattr(unwrap_callable(function), "__code__", None)
    identifiers = _read_identifiers(code) if code else None
    return default if identifiers is None else not names.isdisjoint(identifiers)


@lru_cache(maxsize=1024)
def _read_identifiers(code: CodeType) -> frozenset[str] | None:
    try:
        source = inspect.getsource(code)
    except OSError:
        return None
    return frozenset(re.findall(r"(?<=\.)\w+|\w+(?=\()", source))  # attributes and calls, so not parameters


def _get_call_digest(identity: CallIdentity) -> str:
    return compute_digest([identity.digest, identity.captured])


def _build_error(name: str, earlier_call: str) -> DeputeError:
    return DeputeError(
        f"Step `{name}` was not run: it received the same runtime.idempotency_key, or the same string built from it, "
        f"as {earlier_call}, so a service that deduplicates would drop its effect. Read runtime.idempotency_key inside "
        'the step, where it is unique to that step, or derive a distinct key for each call, such as f"{key}-{index}".'
    )
