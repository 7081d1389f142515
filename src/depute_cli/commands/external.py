"""The `register` and `unregister` commands, for external agents, MCP servers and REST services."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from charset_normalizer import from_bytes

from depute.auth.data_directory import BROKER_NAME
from depute.auth.issuer import Issuer
from depute.auth.keystore import KEYSTORE_FILE
from depute.protocol.card_reader import parse_card
from depute.protocol.errors import parse_params
from depute.protocol.external import StdioCommand
from depute_cli.arguments import read_bytes, read_document
from depute_cli.command_line import split_command_line
from depute_cli.connection import ConnectionOptions, add_connection_options
from depute_cli.exit_status import UsageError
from depute_cli.options import JsonOption
from depute_cli.terminal import format_json, print_message

commands = typer.Typer(rich_markup_mode=None)

_MAX_LISTED_SKILLS = 30


def _make_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@commands.command("register")
@add_connection_options
def register_agent(
    connection: ConnectionOptions,
    source: Annotated[str, typer.Argument(metavar="URL|FILE", help="An agent's or a broker's URL, or a card file.")],
    mcp: Annotated[bool, typer.Option("--mcp", help="Register an MCP server, by its URL or quoted command.")] = False,
    openapi: Annotated[
        bool, typer.Option("--openapi", help="Register a REST service, by the URL or file of its OpenAPI document.")
    ] = False,
    base_url: Annotated[str | None, _make_option("URL", "The REST service's URL. Default: the document's.")] = None,
    server_variable: Annotated[list[str] | None, _make_option("NAME=VALUE", "A variable in that default URL.")] = None,
    include: Annotated[
        list[str] | None, _make_option("PATTERN", "Select operations by name, 'METHOD /path' or tag:NAME, with *.")
    ] = None,
    exclude: Annotated[list[str] | None, _make_option("PATTERN", "Omit these operations.")] = None,
    ungated: Annotated[list[str] | None, _make_option("PATTERN", "Require no approval for these operations.")] = None,
    request_timeout: Annotated[
        float | None, _make_option("SECONDS", "The timeout of one request to the REST service. Default: 60.")
    ] = None,
    env: Annotated[
        list[str] | None,
        _make_option("NAME[=VALUE]", "An environment variable for the command. A bare NAME is copied as a secret."),
    ] = None,
    trust_annotations: Annotated[
        bool, typer.Option("--trust-annotations", help="Treat MCP tools that are annotated read-only as pure.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The agent's name. Default: derived from its card.")
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option("--prefix", metavar="NAME", help="A network's agents become NAME-AGENT. Default: from its host."),
    ] = None,
    require_approval: Annotated[
        bool, typer.Option("--gate", help="Require approval for each call that is not pure.")
    ] = False,
    bearer: Annotated[str | None, _make_option("SECRET", "A bearer token.")] = None,
    api_key: Annotated[str | None, _make_option("SECRET", "An API key, sent as the card specifies.")] = None,
    api_key_header: Annotated[str | None, _make_option("NAME", "Send the API key in this header.")] = None,
    api_key_query: Annotated[str | None, _make_option("NAME", "Send the API key in this query parameter.")] = None,
    basic: Annotated[str | None, _make_option("SECRET", "USER:PASSWORD for a REST service.")] = None,
    credential: Annotated[
        list[str] | None, _make_option("LOCATION:NAME=SECRET", "A REST service's key in a header, query or cookie.")
    ] = None,
    client_id: Annotated[str | None, _make_option("ID", "The OAuth client id.")] = None,
    client_secret: Annotated[str | None, _make_option("SECRET", "The OAuth client secret.")] = None,
    token_url: Annotated[str | None, _make_option("URL", "The OAuth token endpoint. Default: discovered.")] = None,
    oauth_scope: Annotated[list[str] | None, _make_option("SCOPE", "An OAuth scope to request.")] = None,
    oauth_resource: Annotated[
        str | None, _make_option("URI", "The OAuth resource to request. Default for an MCP server: its URL.")
    ] = None,
    oauth_audience: Annotated[str | None, _make_option("ID", "The OAuth audience to request, as for Auth0.")] = None,
    token_auth_method: Annotated[
        str | None, _make_option("METHOD", "client_secret_basic or client_secret_post. Default: each in turn.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _make_option("URL", "Another origin that may receive the credentials.")
    ] = None,
    signing_key: Annotated[
        str | None, _make_option("FILE", "A public JWK or JWK set that must verify the card's signature.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Add another network, an external A2A agent, an MCP server or a REST service to the network.

    Write a SECRET as env:VARIABLE or @FILE, to keep it out of the process list and the shell's history.
    """
    agent: Any = source.strip()
    if mcp and not re.match(r"\w{2,}://", agent):
        agent = _build_mcp_command(agent, env or [], connection.data)
    elif env:
        raise UsageError("--env applies only to an MCP server's command. Pass --mcp and a command, or omit --env.")
    elif openapi:
        agent = agent if "://" in agent else read_bytes(agent)
    elif "://" not in agent:
        parse_card(agent := read_document(agent), source)
    jwk = signing_key and read_document(signing_key)
    is_key_set = isinstance(jwk, dict) and "keys" in jwk
    options: dict[str, Any] = {
        "name": name and name.strip(),
        "prefix": prefix and prefix.strip(),
        "gate": require_approval,
        "mcp": mcp,
        "trust_annotations": trust_annotations,
        "bearer": _resolve_secret(bearer),
        "api_key": _resolve_secret(api_key),
        "api_key_header": api_key_header,
        "api_key_query": api_key_query,
        "client_id": client_id,
        "client_secret": _resolve_secret(client_secret),
        "token_url": token_url,
        "oauth_scopes": oauth_scope or [],
        "oauth_resource": oauth_resource,
        "oauth_audience": oauth_audience,
        "token_auth_method": token_auth_method,
        "allow_origins": allow_origin or [],
        "signing_keys": jwk if signing_key is None or is_key_set else {"keys": [jwk]},
    }
    service_options = {
        "base_url": base_url,
        "server_variables": _parse_assignments(server_variable, "--server-variable NAME=VALUE"),
        "include": include,
        "exclude": exclude,
        "ungated": ungated,
        "timeout": request_timeout,
        "basic": _resolve_secret(basic),
        "credentials": {
            location: _resolve_secret(secret)
            for location, secret in _parse_assignments(credential, "--credential LOCATION:NAME=SECRET").items()
        },
    }
    if openapi:
        options |= service_options | {"openapi": True}
    elif names := [option for option, value in service_options.items() if value]:
        raise UsageError(f"The options for a REST service ({', '.join(names)}) require --openapi.")
    registration = connection.run_with_network(lambda network: network.register(agent, **options))
    skill_names = ", ".join(f"{registration.name}.{skill}" for skill in registration.skills[:_MAX_LISTED_SKILLS])
    if (unlisted_count := len(registration.skills) - _MAX_LISTED_SKILLS) > 0:
        skill_names += f" and {unlisted_count} more"
    if registration.agents is None:
        print_message(f"Registered, with {skill_names}.", style="green")
    else:
        print_message(f"Registered the network, with {', '.join(registration.agents) or 'no agents'}.", style="green")
    for warning in registration.warnings:
        print_message(warning, style="yellow")
    print(format_json(registration.to_dict()) if json else registration.name)


@commands.command("unregister")
@add_connection_options
def unregister_agent(
    connection: ConnectionOptions,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An external agent, or a network's prefix.")],
) -> None:
    """Remove an external agent or an imported network, and its credentials."""
    connection.run_with_network(lambda network: network.unregister(name))
    print_message(f"Removed {name}.")


def _parse_assignments(assignments: list[str] | None, usage: str) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments or ()):
        raise UsageError(f"Write the option as {usage}.")  # the value may be a secret, so it is not shown
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def _build_mcp_command(command_line: str, variables: list[str], data_directory: Path) -> StdioCommand:
    try:
        fields = {"words": split_command_line(command_line), "folder": str(Path.cwd())}
    except ValueError as error:  # the message omits the command, which may contain a secret
        raise UsageError(f"Cannot parse the --mcp command: {error}. Check its quotes and backslashes.") from None
    env = dict(variable.split("=", 1) for variable in variables if "=" in variable)
    secrets = {name: _resolve_secret(f"env:{name}") for name in variables if "=" not in name}
    command = parse_params(StdioCommand, fields | {"env": env, "secrets": secrets})
    issuer_directory = data_directory / BROKER_NAME
    if (issuer_directory / KEYSTORE_FILE).exists():  # otherwise the broker rejects the command, and gives the reason
        issuer = Issuer(issuer_directory, create=False)
        command.authorization_token = issuer.issue_token("local", audience=command.audience, lifetime=60)
    return command


def _resolve_secret(reference: str | None) -> str | None:
    """Return the content of `@FILE`, the value of `env:VARIABLE`, or else `reference` itself."""
    if reference and reference.startswith("@"):
        return str(from_bytes(read_bytes(reference[1:])).best() or "")
    if reference and reference.startswith("env:"):
        if not (value := os.environ.get(name := reference.removeprefix("env:"))):
            raise UsageError(f"The environment variable {name} is not set. Export it, and run the command again.")
        return value
    return reference
