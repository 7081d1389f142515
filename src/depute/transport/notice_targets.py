"""The targets of `--notify`. Their libraries are an extra, and are imported only if there is a URL."""

from collections.abc import Sequence
from importlib.util import find_spec

from pydantic import SecretStr

from depute.errors import SetupError
from depute.protocol.notices import NoticeTarget


def load_notice_targets(urls: Sequence[SecretStr]) -> list[NoticeTarget]:
    """Return the target of each of `urls`. Raises SetupError if one is invalid, or the extra is not installed."""
    if not urls:
        return []
    if not (find_spec("apprise") and find_spec("standardwebhooks")):
        raise SetupError("--notify requires the `notify` extra: pip install 'depute[notify]'")
    from depute.transport.notice_services import create_targets

    return create_targets(urls)
