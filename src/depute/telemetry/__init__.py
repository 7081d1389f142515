"""Traces, metrics and logs."""

from depute.telemetry.logs import add_task

__all__ = ["add_task"]
