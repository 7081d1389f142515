"""Benchmarks of Depute and other A2A servers. Run `python -m bench --help` from the repository root."""

import os

# a2a-sdk traces every call unless this is set before it is imported. The server processes inherit the variable.
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
