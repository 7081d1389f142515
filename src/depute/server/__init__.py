"""Serves an agent over A2A. `agent_service.AgentService` is the composition root, and `lifecycle` starts it."""

from depute.server.mounting import mount

__all__ = ["mount"]
