"""The TLS context for libpq's `ssl*` parameters."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import certifi

from depute.storage.postgres.connection.parameters import ConnectionRejected, Parameters


def create_tls_context(parameters: Parameters) -> ssl.SSLContext:
    """Return the context for a TCP connection. Raises ConnectionRejected if a file is missing or unusable.

    Unlike libpq, it does not ignore a missing file that a parameter names.
    """
    context, ssl_mode = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), parameters["sslmode"]
    context.check_hostname = ssl_mode == "verify-full"
    context.set_alpn_protocols(["postgresql"])
    if root_path := _find_file(parameters, "sslrootcert", "root.crt"):
        _load_roots(context, root_path, parameters)
    elif ssl_mode.startswith("verify-"):
        raise ConnectionRejected(
            f"sslmode={ssl_mode} needs a root certificate, and ~/.postgresql/root.crt does not exist. Add "
            "sslrootcert=FILE with your provider's CA, or use sslmode=verify-full&sslrootcert=system for a public CA."
        )
    else:
        context.verify_mode = ssl.CERT_NONE
    certificate_path = _find_file(parameters, "sslcert", "postgresql.crt")
    if certificate_path and parameters.get("sslcertmode") != "disable":
        key_path = _find_file(parameters, "sslkey", "postgresql.key")
        with _report_unusable_file(f"sslcert={certificate_path} with sslkey={key_path} and sslpassword"):
            context.load_cert_chain(certificate_path, key_path, parameters.get("sslpassword", ""))
    for name, attribute in (("min", "minimum_version"), ("max", "maximum_version")):
        version = parameters.get(f"ssl_{name}_protocol_version")
        # Python's minimum is TLS 1.2, and it deprecates the lower versions.
        if version and (version >= "TLSv1.2" or name == "max"):
            setattr(context, attribute, ssl.TLSVersion[version.replace(".", "_")])
    if key_log_path := parameters.get("sslkeylogfile"):
        context.keylog_filename = key_log_path
    return context


def describe_certificate_error(error: ssl.SSLCertVerificationError, parameters: Parameters) -> str:
    """Return why the server's certificate was rejected, and the fix."""
    root = parameters.get("sslrootcert", "~/.postgresql/root.crt")
    hint = (
        "Use a host that it lists, or sslmode=verify-ca with a private CA."
        if "mismatch" in error.verify_message
        else f"Check that sslrootcert={root} has its CA."
    )
    return f"The server's certificate was rejected ({error.verify_message.rstrip('.')}). {hint}"


def _load_roots(context: ssl.SSLContext, root_path: str, parameters: Parameters) -> None:
    with _report_unusable_file(f"sslrootcert={root_path}"):
        if root_path != "system":
            context.load_verify_locations(root_path)
        elif (paths := ssl.get_default_verify_paths()).cafile or paths.capath or "SSL_CERT_FILE" in os.environ:
            context.load_default_certs()
        else:  # this Python's OpenSSL does not know the system's store
            context.load_verify_locations(certifi.where())
    directory = parameters.get("sslcrldir")
    path = parameters.get("sslcrl") if directory else _find_file(parameters, "sslcrl", "root.crl")
    if path or directory:
        with _report_unusable_file(f"sslcrl={path}"):
            context.load_verify_locations(path, directory)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN


def _find_file(parameters: Parameters, name: str, default_name: str) -> str | None:
    default_path = os.path.expanduser(f"~/.postgresql/{default_name}")  # noqa: PTH111 (there may be no home)
    return parameters.get(name) or (default_path if Path(default_path).exists() else None)


@contextmanager
def _report_unusable_file(description: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.reason if isinstance(error, ssl.SSLError) else error.strerror
        raise ConnectionRejected(f"Cannot load {description} ({cause or 'wrong format or password'}).") from None
