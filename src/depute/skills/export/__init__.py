"""Exports skills in the tool formats of model providers and of MCP."""

from depute.skills.export.formats import Format, export
from depute.skills.export.names import tool_names
from depute.skills.export.root import arguments_for, get_model_schema, get_parameters_schema

__all__ = ["Format", "arguments_for", "export", "get_model_schema", "get_parameters_schema", "tool_names"]
