"""Calls to remote agents, shared by the engine and the client: directory, task watchers, results and errors."""
