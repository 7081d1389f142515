"""`ApprovalPolicy`: which calls of a skill need approval, from whom, and what an approver may edit."""

import inspect
from annotationlib import Format
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from depute.errors import DefinitionError, suggest_names
from depute.protocol.approvals import ApprovalRules
from depute.protocol.delegation import ApprovalMode
from depute.skills.callables import is_async
from depute.skills.signature import Signature

type EditRule = Literal["any", "decrease", "increase"] | Callable[[Any, Any], bool]

_EDIT_RULE_NAMES = ("any", "decrease", "increase")
_MAX_SCOPES_LENGTH = 200
"""The stores index the joined names."""
_COLLECTION_TYPES = (list, tuple, set, frozenset)
_WIRE_KEYS = {"when": "when", "scopes": "scopes", "min_approvers": "minApprovers"}


@dataclass(frozen=True, kw_only=True)
class ApprovalPolicy:
    """The value of a skill's `approval` option that says who must approve a call.

    `when`, `scopes` and `min_approvers` may be functions, sync or async, that receive any of the validated arguments
    by name. They are called again after an edit or a restart. If one raises, the call does not run.

    Args:
        when: Whether a call needs approval. A function's result of None counts as True. The other rules also apply
            to an approval that is forced, for example by taint tracking.
        scopes: The scopes, all of which a person must hold to approve or deny. With none, any approver may.
        min_approvers: How many different people must approve.
        allow_requester: Whether the person who started the task tree may be one of them.
        editable: The fields that an approver may change, as names or dotted paths such as `"claim.amount"`. A mapping
            gives each a rule: `"any"`, `"decrease"`, `"increase"`, or a sync function of the old and the new value
            that returns whether the edit is allowed.

    Raises:
        DefinitionError: An argument is invalid.
    """

    when: bool | Callable[..., bool | Awaitable[bool]] = True
    scopes: Collection[str] | Callable[..., Collection[str] | Awaitable[Collection[str]]] = ()
    min_approvers: int | Callable[..., int | Awaitable[int]] = 1
    allow_requester: bool = True
    editable: Collection[str] | Mapping[str, EditRule] = ()

    def __post_init__(self) -> None:
        errors = [
            error
            for name in _WIRE_KEYS
            if not callable(value := getattr(self, name)) and (error := _find_value_error(name, value))
        ]
        if not isinstance(self.allow_requester, bool):
            errors.append(f"`allow_requester` must be True or False, not {self.allow_requester!r}.")
        if errors := errors + _list_editable_errors(self.editable):
            raise DefinitionError("\n  - ".join(["The ApprovalPolicy cannot be used:", *errors]))


def _find_value_error(name: str, value: Any) -> str | None:
    if name == "when":
        is_valid, expected = isinstance(value, bool), "True or False"
    elif name == "min_approvers":
        is_valid, expected = type(value) is int and value > 0, "an integer above 0"
    else:
        expected = 'a list of scope names without spaces, such as ["finance"]'
        is_valid = isinstance(value, _COLLECTION_TYPES) and all(
            isinstance(scope, str) and scope.isprintable() and scope.split() == [scope] for scope in value
        )
        if is_valid and len(" ".join(value)) > _MAX_SCOPES_LENGTH:
            is_valid, expected = False, f"at most {_MAX_SCOPES_LENGTH} characters long in all"
    return None if is_valid else f"`{name}` must be {expected}, not {value!r}."


def _list_editable_errors(editable: Any) -> list[str]:
    if not isinstance(editable, (Mapping, *_COLLECTION_TYPES)) or not all(isinstance(path, str) for path in editable):
        return [f'`editable` must be a list of fields or a mapping such as {{"amount": "decrease"}}, not {editable!r}.']
    errors = [
        f"`editable` has both {path!r} and its parent {other!r}, which would bypass its rule. Remove one."
        for path in editable
        for other in editable
        if path.startswith(f"{other}.")
    ]
    for path, rule in editable.items() if isinstance(editable, Mapping) else ():
        if not (_is_binary_function(rule) if callable(rule) else rule in _EDIT_RULE_NAMES):
            errors.append(
                f'editable[{path!r}] must be "any", "decrease", "increase" or a sync function of the old and the new '
                f"value, not {rule!r}."
            )
    return errors


def _is_binary_function(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(None, None)
    except TypeError, ValueError:
        return False
    return not is_async(function)


class SkillApproval:
    """Evaluates a skill's `approval` option. A bool or a function is a policy that has only `when`."""

    def __init__(self, option: Any) -> None:
        self.has_policy = isinstance(option, ApprovalPolicy)
        policy = option if self.has_policy else ApprovalPolicy(when=option if callable(option) else bool(option))
        self._option, self._policy = option, policy
        self.mode: ApprovalMode = "depends" if callable(policy.when) else "always" if policy.when else "never"
        editable = policy.editable
        self.edit_rules: dict[str, EditRule] = (
            dict(editable) if isinstance(editable, Mapping) else dict.fromkeys(sorted(editable), "any")
        )
        self._parameters = {
            name: inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
            for name in _WIRE_KEYS
            if callable(function := getattr(policy, name))
        }

    def list_errors(self, signature: Signature) -> list[str]:
        """Return the definition errors of the option, for a skill with `signature`."""
        if not (self.has_policy or isinstance(self._option, bool) or callable(self._option)):
            return [
                "`approval` must be True, False or a function of the arguments, or an ApprovalPolicy, "
                f"not {self._option!r}."
            ]
        if self._option is ApprovalPolicy:
            return ["`approval` is the class ApprovalPolicy. Pass an instance: `approval=ApprovalPolicy(...)`."]
        errors = []
        for function_name, parameters in self._parameters.items():
            subject = f"The `{function_name if self.has_policy else 'approval'}` function's parameter"
            for name, parameter in parameters.items():
                if parameter.kind is parameter.VAR_KEYWORD or parameter.default is not parameter.empty:
                    continue
                if name not in signature.parameters and not signature.has_var_keyword:
                    hint = suggest_names(name, signature.parameters)
                    errors.append(f"{subject} `{name}` is not an argument of the skill. {hint}")
                elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                    errors.append(f"{subject} `{name}` is passed by name, so make it an ordinary parameter.")
        return errors

    def describe_for_card(self) -> ApprovalRules | None:
        """Return the policy as a card publishes it, or None if the option is no `ApprovalPolicy`."""
        if not self.has_policy:
            return None
        scopes, count = self._policy.scopes, self._policy.min_approvers
        rules = self._build_rules(() if callable(scopes) else scopes, None if callable(count) else count)
        rules.depends_on = {
            _WIRE_KEYS[function_name]: [name for name, item in parameters.items() if item.kind is not item.VAR_KEYWORD]
            for function_name, parameters in self._parameters.items()
        } or None
        return rules

    async def is_required(self, arguments: dict[str, Any]) -> bool:
        """Return whether `when` requires approval for a call with these validated `arguments`."""
        result = await self._evaluate("when", arguments)
        return result is None or bool(result)  # a missing `return` must not skip the approval

    async def evaluate_rules(self, arguments: dict[str, Any]) -> ApprovalRules:
        """Return the rules for these validated `arguments`. Raises TypeError if a function's result is invalid."""
        values = {name: await self._evaluate(name, arguments) for name in ("scopes", "min_approvers")}
        for name, value in values.items():
            if error := _find_value_error(name, value):
                raise TypeError(f"A function of the ApprovalPolicy returned an invalid value: {error}")
        return self._build_rules(**values)

    def _build_rules(self, scopes: Collection[str], min_approvers: int | None) -> ApprovalRules:
        return ApprovalRules(
            scopes=sorted(set(scopes)) or None,
            min_approvers=min_approvers,
            allow_requester=self._policy.allow_requester,
            editable={path: rule if isinstance(rule, str) else "custom" for path, rule in self.edit_rules.items()}
            or None,
        )

    async def _evaluate(self, name: str, arguments: dict[str, Any]) -> Any:
        option = getattr(self._policy, name)
        if (parameters := self._parameters.get(name)) is None:
            return option
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        result = option(**arguments)
        return await result if inspect.isawaitable(result) else result
