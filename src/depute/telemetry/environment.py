"""OpenTelemetry's environment variables."""

import os


def get_otel_variable(name: str) -> str:
    """Return `OTEL_<name>`, stripped and in lowercase, or an empty string if it is unset."""
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
