"""The process's use of operating system resources: file descriptors, connections and freed memory."""

import ctypes
import sys
from contextlib import suppress

from depute.settings import Settings

if sys.platform != "win32":
    import resource

_SOFT_LIMITS = (1_048_576, 65_536, 10_240)
"""In order of preference. macOS reports no hard limit, but rejects a soft limit above its kernel's maximum."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_RETAINED_BLOCK_BYTES = 16 * 1024 * 1024


def limit_retained_memory() -> None:
    """Make glibc return large freed blocks. By default it adapts to them, and keeps up to 64 MiB for each thread."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for parameter in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
            mallopt(parameter, _MAX_RETAINED_BLOCK_BYTES)


def raise_descriptor_limit() -> None:
    """Raise the soft limit, which is often 1,024, toward the hard limit."""
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for preferred in _SOFT_LIMITS:
        limit = preferred if hard == resource.RLIM_INFINITY else min(preferred, hard)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and limit > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def compute_max_connections(settings: Settings) -> int:
    """Return the limit on incoming connections. Half of the descriptors remain for stores and outgoing calls."""
    if sys.platform == "win32":
        return settings.max_connections
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return settings.max_connections if soft == resource.RLIM_INFINITY else min(settings.max_connections, soft // 2)
