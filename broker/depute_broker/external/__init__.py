"""External agents: A2A agents, MCP servers and REST services that are registered with the broker but are not members.

The directory lists a proxy for each one: a Depute agent with the same skills, which runs on demand in the broker's
process. The proxy stores the tasks, and forwards each call with the registered credentials.
"""
