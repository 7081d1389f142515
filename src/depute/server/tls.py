"""The certificate and key of `--tls-cert` and `--tls-key`."""

import ssl
from collections.abc import Iterable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from depute.errors import SetupError
from depute.settings import Settings


class ServerCertificate:
    """A PEM certificate chain and its private key.

    Raises:
        SetupError: A file is unreadable or malformed, or the key is encrypted or belongs to another certificate.
    """

    def __init__(self, certificate_path: Path, key_path: Path) -> None:
        from cryptography import x509  # its import is slow, and most servers have no certificate

        certificate_option, key_option = f"--tls-cert {certificate_path}", f"--tls-key {key_path}"
        self.chain_pem = _read_file(certificate_path, certificate_option)
        self.key_pem = _read_file(key_path, key_option)
        try:
            certificate = x509.load_pem_x509_certificates(self.chain_pem)[0]
        except ValueError:
            raise SetupError(f"{certificate_option} contains no PEM certificate (BEGIN CERTIFICATE).") from None
        try:
            key = load_pem_private_key(self.key_pem, password=None)
        except TypeError:
            raise SetupError(
                f"{key_option} is encrypted. Decrypt it with `openssl pkey -in {key_path} -out NEW_FILE`."
            ) from None
        except ValueError, UnsupportedAlgorithm:
            raise SetupError(f"{key_option} contains no PEM private key (BEGIN PRIVATE KEY).") from None
        if key.public_key() != certificate.public_key():
            raise SetupError(
                f"{key_option} does not match the first certificate in {certificate_option}. Use that certificate's "
                "key, and put the server's certificate before the intermediate ones."
            )
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            self.context.load_cert_chain(certificate_path, key_path)
        except ssl.SSLError as error:
            raise SetupError(f"OpenSSL rejects {certificate_option} ({error.reason}). Replace it.") from None
        self.host_names = [
            str(name.value).lower()
            for extension in certificate.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
            if isinstance(name, x509.DNSName | x509.IPAddress)
        ]
        """The names and addresses for which the certificate is valid, with any wildcards."""

    def select_host(self, preferred_hosts: Iterable[str]) -> str | None:
        """Return the first of `preferred_hosts` that the certificate covers, or else its first exact name."""
        for host in preferred_hosts:
            if host.lower() in self.host_names or f"*.{host.lower().partition('.')[2]}" in self.host_names:
                return host
        return next((name for name in self.host_names if "*" not in name), None)


def load_certificate(settings: Settings) -> ServerCertificate | None:
    """Return the certificate that `settings` names, if any. The exceptions are those of `ServerCertificate`."""
    return ServerCertificate(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None


def _read_file(path: Path, option: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {option} ({error.strerror}).") from None
