"""The `mcp` command."""

import typer

from depute.client.network import Network
from depute.integrations.mcp import load_mcp
from depute.integrations.mcp.client_state import ClientStateStore
from depute.remote.directory import BrokerDirectory
from depute_cli.connection import ConnectionOptions, add_connection_options

commands = typer.Typer(rich_markup_mode=None)


@commands.command("mcp")
@add_connection_options
def serve_mcp(connection: ConnectionOptions) -> None:
    """Serve the network's skills to an MCP client, on stdio."""

    async def serve_network(network: Network) -> None:
        await load_mcp()
        from depute.integrations.mcp.server import serve_stdio
        from depute.integrations.mcp.tool_call import McpCaller

        console_url = f"{network.url}/" if isinstance(await network.get_directory(), BrokerDirectory) else None
        await serve_stdio(McpCaller(network, ClientStateStore(), connection.format_command, console_url))

    connection.run_with_network(serve_network)
