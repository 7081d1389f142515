"""Sends notices to the `--notify` URLs: signed webhooks directly, and every other service through Apprise."""

import asyncio
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from urllib.parse import unquote

import apprise
import httpx
from pydantic import SecretStr
from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

from depute.errors import DeputeError, SetupError, Unreachable
from depute.protocol.notices import Notice, NoticeTarget
from depute.transport.outbound import create_httpx_client, get_tls_context
from depute.transport.urls import strip_url_secrets

_WEBHOOK_TIMEOUT = 15.0
_SECRET_PREFIX = "whsec_"
_MIN_SECRET_LENGTH = 32
"""24 bytes in base64, the minimum of Standard Webhooks."""
_LIBRARY_LOGGERS = (
    *("apprise", "httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"),
    *("urllib3.connection", "urllib3.connectionpool", "urllib3.poolmanager", "urllib3.response", "urllib3.util.retry"),
    *("requests_oauthlib.oauth1_auth", "requests_oauthlib.oauth1_session", "oauthlib.oauth1.rfc5849"),
)
"""They log URLs, paths and payloads, which hold a target's credentials."""
_captured_warnings: ContextVar[list[str] | None] = ContextVar("captured_warnings", default=None)


class NoticeNotSent(DeputeError):
    """A target did not accept a notice. The message contains no part of its URL."""


def create_targets(urls: Sequence[SecretStr]) -> list[NoticeTarget]:
    """Return the target of each of `urls`. Raises SetupError, which never quotes a URL, if one is invalid."""
    for logger_name in _LIBRARY_LOGGERS:
        logging.getLogger(logger_name).addFilter(_filter_record)
    targets: list[NoticeTarget] = []
    for number, secret_url in enumerate(urls, 1):
        url = secret_url.get_secret_value()
        scheme = match[1].lower() if (match := re.match(r"([A-Za-z0-9]{1,20})://", url)) else "no scheme"
        name = f"--notify URL {number} ({scheme})"
        is_webhook = scheme in ("http", "https") and f"#{_SECRET_PREFIX}" in url
        with _capture_library_logs():
            targets.append(_WebhookTarget(name, url) if is_webhook else _AppriseTarget(name, url))
    return targets


def _filter_record(record: logging.LogRecord) -> bool:
    if (warnings := _captured_warnings.get()) is not None and record.levelno >= logging.WARNING:
        warnings.append(record.getMessage())
    return warnings is None


@contextmanager
def _capture_library_logs() -> Iterator[list[str]]:
    """Drop what the libraries log in this context alone, since skills may use them too. Yields their warnings."""
    warnings: list[str] = []
    with _captured_warnings.set(warnings):
        yield warnings


class _WebhookTarget:
    def __init__(self, name: str, url: str) -> None:
        self.name = name
        self._url, _, secret = url.partition("#")
        try:
            self._signer = Webhook(secret)
            is_valid = len(secret.removeprefix(_SECRET_PREFIX)) >= _MIN_SECRET_LENGTH and httpx.URL(self._url).host
        except ValueError, EmptyWebhookSecretError, httpx.InvalidURL:
            is_valid = False
        if not is_valid:
            raise SetupError(
                f"{name} must have the form https://HOST/PATH#whsec_SECRET, where SECRET is at least 24 bytes in "
                "base64. Create one with `openssl rand -base64 32`."
            )
        get_tls_context()  # reports an unreadable SSL_CERT_FILE at startup

    async def send(self, notice: Notice) -> None:
        body, now = notice.to_json(), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(notice.id, now, body),
        }
        try:
            with _capture_library_logs():
                async with (
                    asyncio.timeout(_WEBHOOK_TIMEOUT),
                    create_httpx_client(timeout=None) as client,
                    client.stream("POST", self._url, headers=headers, content=body) as response,
                ):
                    if not response.is_success:
                        raise NoticeNotSent(f"HTTP {response.status_code}")
        except Unreachable as error:
            url = httpx.URL(self._url)
            text = str(error).replace(strip_url_secrets(url), "the webhook")
            raise NoticeNotSent(text.replace(url.host, "***").rstrip(".")) from None
        except (httpx.HTTPError, TimeoutError) as error:
            raise NoticeNotSent(type(error).__name__) from None


class _AppriseTarget:
    def __init__(self, name: str, url: str) -> None:
        self.name, self._url = name, url
        if not self._create_client():
            raise SetupError(
                f"{name} is not valid. Use an Apprise URL, such as mailtos://USER:PASSWORD@HOST?to=ADDRESS or "
                "slack://TOKEN_A/TOKEN_B/TOKEN_C, or for a signed webhook https://HOST/PATH#whsec_SECRET."
            )

    def _create_client(self) -> apprise.Apprise:
        """Each send has its own, because Apprise's services keep state and are not thread-safe."""
        asset = apprise.AppriseAsset(app_id="Depute", app_desc="Depute", async_mode=False, interpret_emojis=False)
        client = apprise.Apprise(asset=asset)
        client.add([self._url])  # a string would be split at its commas
        return client

    async def send(self, notice: Notice) -> None:
        await asyncio.to_thread(self._send_blocking, notice)

    def _send_blocking(self, notice: Notice) -> None:
        with _capture_library_logs() as warnings:
            # With the format declared, Apprise escapes the text for HTML mail, Slack and Markdown.
            if not self._create_client().notify(notice.text, notice.title, body_format=apprise.NotifyFormat.TEXT):
                raise NoticeNotSent(self._redact_url_parts(warnings[0]) if warnings else "Apprise reported a failure")

    def _redact_url_parts(self, text: str) -> str:
        address = self._url.partition("://")[2]
        parts = {part for form in (address, unquote(address)) for part in re.findall(r"[^/:@?&=#,]{2,}", form)}
        pattern = "|".join(map(re.escape, sorted(parts, key=len, reverse=True)))
        return re.sub(pattern, "***", text) if parts else text
