"""Runs agents inside a test, with scripted approvals, answers and signals, skipped time and restarts."""

from depute.testing.network import running
from depute.testing.script import Script

__all__ = ["Script", "running"]
