"""The MCP server and client. These modules require the extra `mcp`, so import them only after `load_mcp`."""

import asyncio
from importlib import import_module

from depute.errors import SetupError


async def load_mcp() -> None:
    """Import `mcp` in a thread, since the import takes a second. Raises SetupError if it is not installed."""
    try:
        await asyncio.to_thread(import_module, "mcp")
    except ImportError as error:
        raise SetupError(f"MCP needs the extra `mcp`: pip install 'depute[mcp]'. ({error})") from None
