"""LangChain adapters: skills as tools, a tool as a skill, and a graph as an agent. Requires `depute[langchain]`."""

from depute.integrations.langchain.graph import as_agent
from depute.integrations.langchain.tools import network_tools

__all__ = ["as_agent", "network_tools"]
