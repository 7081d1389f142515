"""The agent directory: which agents are registered, and which of their replicas are live."""
