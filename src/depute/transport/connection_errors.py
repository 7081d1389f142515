"""Converts the errors of an outbound connection to `Unreachable`, with their cause and its fix."""

import ssl

import aiohttp
import httpx

from depute.errors import Unreachable
from depute.transport.urls import get_redacted_url

# OpenSSL's X509_V_ERR_* codes
_VALIDITY_PERIOD_CODES = (9, 10)
_NAME_MISMATCH_CODES = (62, 64)
_UNKNOWN_ISSUER_CODES = (2, 7, 18, 19, 20, 21)
_PLAINTEXT_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG")
_SQUID_UNSENT_ERRORS = ("ERR_CONNECT_FAIL", "ERR_DNS_FAIL")


class ConnectionSetupFailed(Unreachable):
    """A TLS handshake or a proxy failed, so the request was not sent although the server may be running."""

    def __init__(self, message: str) -> None:
        super().__init__(message, sent=False)


def to_unreachable_error(request: httpx.Request, error: BaseException, proxy_name: str | None = None) -> Unreachable:
    """Convert a transport `error` to `Unreachable`, with `sent=False` if the connection was never established.

    Args:
        proxy_name: Describes the proxy through which `request` was sent.
    """
    url, cause = get_redacted_url(request), error if isinstance(error, aiohttp.ClientError) else error.__cause__
    route = f"{url} through the proxy {proxy_name}" if proxy_name else url
    if isinstance(cause, aiohttp.ClientSSLError):
        return ConnectionSetupFailed(f"Cannot connect to {route}: {describe_tls_error(cause.os_error)}")
    if proxy_name and isinstance(cause, aiohttp.ClientHttpProxyError):
        return _build_proxy_refusal(request, proxy_name, cause.status)
    if not isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return Unreachable(f"The connection to {route} was lost ({type(error).__name__}).")
    if proxy_name:
        return ConnectionSetupFailed(
            f"Cannot connect to {route}. Check the proxy, or add {request.url.host} to NO_PROXY."
        )
    return Unreachable(f"Cannot connect to {url}.", sent=False)


def detect_proxy_failure(request: httpx.Request, response: httpx.Response, proxy_name: str) -> Unreachable | None:
    """Return the error for a `response` that a proxy generated for a request without a tunnel, or else None.

    Such a response looks like the server's, unless it has the headers of Squid's or tinyproxy's error pages.
    """
    status, headers = response.status_code, response.headers
    if status < 400:
        return None
    is_squid_refusal = headers.get("x-squid-error", "").startswith(_SQUID_UNSENT_ERRORS)
    is_tinyproxy_page = headers.get("server", "").startswith("tinyproxy")
    if (
        status == 407
        or (status == 403 and "json" not in headers.get("content-type", ""))
        or is_squid_refusal
        or (is_tinyproxy_page and (status == 401 or response.reason_phrase == "Unable to connect"))
    ):
        return _build_proxy_refusal(request, proxy_name, status)
    if is_tinyproxy_page and status == 503:  # from the server itself, 503 would mean that nothing was run
        return Unreachable(f"The connection to {get_redacted_url(request)} through the proxy {proxy_name} was lost.")
    return None


def _build_proxy_refusal(request: httpx.Request, proxy_name: str, status: int) -> ConnectionSetupFailed:
    """Return the error for a proxy that responded with `status` instead of forwarding `request`."""
    if status in (401, 407):  # tinyproxy responds with 401 to a wrong password
        hint = "Put a valid USER:PASSWORD in the proxy's URL"
    else:
        hint = "Check that the server is running and that the proxy may reach it"
    return ConnectionSetupFailed(
        f"The request to {get_redacted_url(request)} through the proxy {proxy_name} was refused with HTTP {status}. "
        f"{hint}, or add {request.url.host} to NO_PROXY."
    )


def describe_tls_error(error: OSError) -> str:
    """Return the cause of a failed TLS handshake and its fix, as the end of a sentence."""
    if not isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "reason", None) or error
        hint = " The port does not serve TLS: use http://, or start the server with --tls-cert."
        return f"the TLS handshake failed ({reason}).{hint if reason in _PLAINTEXT_REASONS else ''}"
    if error.verify_code in _VALIDITY_PERIOD_CODES:
        hint = "Renew the certificate, or correct this machine's clock."
    elif error.verify_code in _NAME_MISMATCH_CODES:
        hint = "Use a host name that the certificate lists."
    elif error.verify_code in _UNKNOWN_ISSUER_CODES:
        hint = (
            "For a private CA or a self-signed certificate, set SSL_CERT_FILE to its PEM file. Otherwise the server "
            "must send its intermediate certificates."
        )
    else:
        hint = "Replace the certificate."
    cause = error.verify_message.rstrip(".")
    return f"the TLS certificate was rejected (CERTIFICATE_VERIFY_FAILED: {cause}). {hint}"
