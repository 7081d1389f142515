"""The broker: agent directory, skill ranking, gateway, external agents, MCP endpoint and web console."""
