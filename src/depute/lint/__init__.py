"""Checks agent cards for usability as tools, and for breaking changes."""

from depute.lint.findings import RULES, Finding, Severity, UnknownCode
from depute.lint.runner import lint

__all__ = ["RULES", "Finding", "Severity", "UnknownCode", "lint"]
