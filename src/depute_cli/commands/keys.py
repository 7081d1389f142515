"""The `token` and `keys` commands. They use the data directory, and need no running server."""

import math
import re
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import typer

from depute.auth.agent_identity import CREDENTIALS_FILE, enroll_agent, enroll_agents
from depute.auth.data_directory import BROKER_NAME
from depute.auth.issuer import Issuer
from depute.auth.keystore import KEYSTORE_FILE, PROPAGATION_SECONDS, edit_keystore, read_keystore
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience, get_revocation_subject, read_unverified_claims
from depute.errors import DeputeError, SetupError
from depute.options import parse_duration
from depute.protocol.delegation import AGENT_NAME_PATTERN
from depute_cli.exit_status import UsageError
from depute_cli.options import DEFAULT_DATA_DIRECTORY, DataOption, JsonOption
from depute_cli.terminal import escape_controls, format_json, print_message

ScopesOption = Annotated[
    list[str] | None, typer.Option("--scope", metavar="SCOPE", help="Grant a scope. May be repeated.")
]
StandaloneAgentOption = Annotated[
    str | None, typer.Option("--agent", metavar="AGENT", help="Use the keys of this standalone agent.")
]

_PROPAGATION_NOTICE = "A server that runs on this data directory propagates the change within seconds."
_MAX_TIMESTAMP = datetime(9999, 1, 1, tzinfo=UTC).timestamp()

commands = typer.Typer(rich_markup_mode=None)
key_commands = typer.Typer(help="Manage the keys of a network.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(key_commands, name="keys")


@commands.command("token")
def issue_token(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The person or program that will use the token.")],
    approver: Annotated[bool, typer.Option("--approver", help="Allow it to approve and read every task.")] = False,
    scopes: ScopesOption = None,
    expires: Annotated[str, typer.Option(metavar="TIME", help="The token's lifetime, such as 15m or 12h.")] = "30d",
    audience: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Issue it for direct calls to this agent of the network.")
    ] = None,
    agent: StandaloneAgentOption = None,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Print a new token for a person or a program."""
    name = _validate_person_name(name)
    try:
        lifetime = parse_duration(expires)
    except ValueError as error:
        raise UsageError(f"--expires: {error}.") from None
    if not lifetime:
        raise UsageError(f"--expires must be more than zero, not {expires!r}.")
    if not expires.strip()[-1].isalpha():  # a bare number is parsed as seconds, but users usually mean days
        raise UsageError(f"--expires needs a unit (d, h, m or s), as in {expires.strip()}d.")
    audience = get_agent_audience(_validate_agent_name(audience)) if audience else ISSUER_AUDIENCE
    issuer = Issuer(_find_issuer_directory(data, agent), create=False)
    print(issuer.issue_token(name, approver=approver, scopes=scopes or (), lifetime=lifetime, audience=audience))


@key_commands.command("issue")
def issue_keys(
    names: Annotated[list[str], typer.Argument(metavar="NAME", help="The agents' names.")],
    scopes: ScopesOption = None,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Issue each agent a key for the broker's network, unless it has one."""
    names = [_validate_agent_name(name) for name in names]
    issuer = Issuer(data / BROKER_NAME)
    enroll_agents(data, [name for name in names if not issuer.is_agent_revoked(name)], issuer, scopes or ())
    for name in names:
        if issuer.is_agent_revoked(name):  # only a warning, since compose runs this command at every start
            print_message(f"{name} has been revoked. `depute keys rotate {name}` re-enrolls it.", style="yellow")
        else:
            print_message(f"{name} has its key in {data / name}.")


@key_commands.command("revoke")
def revoke_subject(
    kind: Annotated[Literal["token", "person", "agent"], typer.Argument(metavar="token|person|agent")],
    subject: Annotated[
        str, typer.Argument(metavar="SUBJECT", help="The token (- for stdin), or the name of the person or agent.")
    ],
    agent: StandaloneAgentOption = None,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Revoke one token, all of a person's existing tokens, or all of an agent's keys."""
    with edit_keystore(_find_issuer_directory(data, agent)) as keystore:
        if kind == "token":
            token = (sys.stdin.read() if subject == "-" else subject).strip("\ufeff \t\r\n").split(" ")[-1]
            if not isinstance(expires_at := read_unverified_claims(token).get("exp"), int | float):
                raise UsageError("SUBJECT is not a token. Pass the whole token, as `depute token` printed it.")
            keystore.revoke_subject(get_revocation_subject(token), expires_at)
            confirmation = "The token is revoked."
        elif kind == "person":
            keystore.revoke_subject(f"person:{(name := _validate_person_name(subject))}")
            confirmation = f"Every existing token of {name} is revoked."
        else:
            if not keystore.get_keys(name := _validate_agent_name(subject)) and not keystore.is_agent_revoked(name):
                raise UsageError(f"{name} has no key in this network. See `depute keys list`.")
            keystore.revoke_subject(f"agent:{name}")
            confirmation = f"{name} is revoked. `depute keys rotate {name}` re-enrolls it."
    print_message(f"{confirmation} {_PROPAGATION_NOTICE}")


@key_commands.command("rotate")
def rotate_key(
    name: Annotated[
        str | None, typer.Argument(metavar="AGENT", help="The agent whose key to rotate. Default: the issuer.")
    ] = None,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Create a new key for the issuer or an agent. The old key stays valid until it is retired."""
    if name and name != BROKER_NAME and _is_network_member(data, _validate_agent_name(name)):
        issuer = Issuer(data / BROKER_NAME, create=False)
        if not (old_keys := issuer.keystore.get_keys(name)) and not issuer.is_agent_revoked(name):
            raise UsageError(f"{name} has no key in this network. Issue one with `depute keys issue {name}`.")
        enroll_agent(data, name, issuer, rotate_key=True)
        path = data / name / CREDENTIALS_FILE
        print_message(f"{name} has a new key in {path}. If it uses another data directory, copy the file there.")
    else:
        with edit_keystore(data / name if name else _find_issuer_directory(data, None)) as keystore:
            old_keys = keystore.get_keys(None)
            keystore.rotate_issuer_key()
        print_message(f"The issuer has a new key, and starts to sign with it in {PROPAGATION_SECONDS:.0f} seconds.")
    for key in old_keys:
        print_message(f"The old key {key.id} stays valid until you pass it to `depute keys retire`.")


@key_commands.command("retire", context_settings={"ignore_unknown_options": True})  # an id may start with a dash
def retire_key(
    key_id: Annotated[str, typer.Argument(metavar="KEY", help="The key's id, as `depute keys list` shows it.")],
    now: Annotated[
        bool, typer.Option("--now", help="Retire it even if calls fail until the new key has propagated.")
    ] = False,
    compromised: Annotated[
        bool, typer.Option("--compromised", help="Also reject the on-behalf-of assertions that open tasks hold.")
    ] = False,
    agent: StandaloneAgentOption = None,
    data: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Invalidate a key that has been rotated."""
    with edit_keystore(_find_issuer_directory(data, agent)) as keystore:
        if compromised:  # nothing is saved if a check below fails
            keystore.revoke_subject(f"assertions:{key_id.strip()}")
            if any(jwk["kid"] == key_id.strip() for jwk in keystore.retired_keys or ()):
                print_message(f"The key's assertions are revoked. {_PROPAGATION_NOTICE}")
                return
        if (key := next((key for key in keystore.keys if key.id == key_id.strip()), None)) is None:
            raise UsageError(f"No valid key has the id {key_id!r}. See `depute keys list`.")
        if (newest_key := keystore.get_keys(key.agent)[-1]) is key:
            rotate_command = f"depute keys rotate {key.agent or ''}".strip()
            raise UsageError(f"{key.id} is the newest key. First run `{rotate_command}`.")
        # Agents need one interval to receive the new key, and another to fetch certificates that it has signed.
        if not now and (remaining_seconds := newest_key.created_at + 2 * PROPAGATION_SECONDS - time.time()) > 0:
            raise DeputeError(
                f"Agents may still need the key {key.id}. Wait {math.ceil(remaining_seconds)} seconds, or pass --now."
            )
        keystore.retire_key(key)
    print_message(f"The key is retired. {_PROPAGATION_NOTICE}")
    if key.agent is None and not compromised:
        print_message("Open tasks keep their person. If the key has leaked, repeat this command with --compromised.")


@key_commands.command("list")
def list_keys(
    json: JsonOption = False, agent: StandaloneAgentOption = None, data: DataOption = DEFAULT_DATA_DIRECTORY
) -> None:
    """Show the valid keys and the revocation list."""
    keystore = read_keystore(_find_issuer_directory(data, agent))
    valid_keys = [
        {"id": key.id, "agent": key.agent, "created": _format_timestamp(key.created_at), "scopes": key.scopes}
        for key in keystore.keys
    ]
    revocations = {subject: _format_timestamp(seconds) for subject, seconds in keystore.revocation_list.items()}
    if json:
        return print(format_json({"keys": valid_keys, "revoked": revocations}))
    for key in keystore.keys:
        state = "newest" if key is keystore.get_keys(key.agent)[-1] else "old"
        owner = " ".join([key.agent or "(issuer)", *key.scopes])
        print(escape_controls(f"{key.id}  {_format_timestamp(key.created_at)}  {state:6}  {owner}"))
    for subject, timestamp in revocations.items():
        relation = "which expires" if subject.startswith("token:") else "at"
        print(escape_controls(f"revoked {subject}, {relation} {timestamp}"))
    return None


def _is_network_member(data_directory: Path, name: str) -> bool:
    return (data_directory / name / CREDENTIALS_FILE).exists() or not (data_directory / name / KEYSTORE_FILE).exists()


def _format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _MAX_TIMESTAMP), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _validate_person_name(name: str) -> str:
    if not (name := name.strip()) or not name.isprintable():
        raise UsageError(f"Invalid name {name!r}. Pass the token holder's name, as printable text on one line.")
    return name


def _validate_agent_name(name: str) -> str:
    if not re.fullmatch(AGENT_NAME_PATTERN, name) or name == BROKER_NAME:
        raise UsageError(f"Invalid agent name {name!r}. Use the name that the agent's file passes to Agent(...).")
    return name


def _find_issuer_directory(data_directory: Path, agent: str | None) -> Path:
    if agent:
        return data_directory / _validate_agent_name(agent)
    issuers = sorted(path.parent.name for path in data_directory.glob(f"*/{KEYSTORE_FILE}"))
    if not issuers:
        raise SetupError(f"There are no keys in {data_directory}. Start a server once, or pass its --data directory.")
    if BROKER_NAME not in issuers and len(issuers) > 1:
        raise UsageError(
            f"Several agents in {data_directory} sign their own tokens: {', '.join(issuers)}. Select one with --agent."
        )
    return data_directory / (BROKER_NAME if BROKER_NAME in issuers else issuers[0])
