"""Adapters for MCP and for agent frameworks. Each requires its optional dependency group."""
