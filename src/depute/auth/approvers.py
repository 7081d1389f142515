"""Who may approve a call, and when two names are the same person."""

import unicodedata
from collections.abc import Awaitable, Callable, Collection

from depute.auth.caller import OIDC_PREFIX, Caller
from depute.protocol.approvals import describe_scopes
from depute.protocol.errors import Forbidden


def get_person_key(name: str) -> str:
    """Return the value by which approvers are told apart. `ada`, `Ada` and `oidc:ada` count as one person."""
    return unicodedata.normalize("NFKC", name.removeprefix(OIDC_PREFIX)).strip().casefold()


def holds_approver_scopes(caller: Caller, scopes: Collection[str] | None) -> bool:
    """Whether a policy names `scopes`, and `caller` is a person who holds them all. An agent never approves."""
    return bool(scopes) and caller.kind == "person" and caller.scopes.issuperset(scopes or ())


def may_decide(caller: Caller, scopes: Collection[str] | None) -> bool:
    """Whether `caller` may approve or deny a call whose policy names `scopes`."""
    return holds_approver_scopes(caller, scopes) if scopes else caller.approver


def check_may_decide(caller: Caller, scopes: list[str] | None) -> None:
    """Raise Forbidden unless `may_decide` is true."""
    if may_decide(caller, scopes):
        return
    if not scopes:
        raise Forbidden("Only a person with an approver's token may do this: `depute token NAME --approver`.")
    options = " ".join(f"--scope {scope}" for scope in scopes)
    raise Forbidden(
        f"Only a person with {describe_scopes(scopes)} may approve or deny this call: `depute token NAME {options}`."
    )


def is_requester(name: str, person: str | None) -> bool:
    """Whether the approver `name` is the `person` who started the task tree."""
    return person is not None and get_person_key(name) == get_person_key(person)


async def find_held_scopes(caller: Caller, list_stored: Callable[[], Awaitable[list[str]]]) -> list[str]:
    """Return the stored approver scopes through which `caller` may list tasks. Each is a space-separated set."""
    if caller.approver or caller.kind != "person" or not caller.scopes:
        return []
    return [scopes for scopes in await list_stored() if holds_approver_scopes(caller, scopes.split())]
