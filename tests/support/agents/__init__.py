"""Agents that tests import, or load by path in a subprocess."""
