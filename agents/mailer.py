"""Sends mail over SMTP if a server is configured, and otherwise stores it in a Maildir."""

import os
import re
import smtplib
import ssl
from collections.abc import Buffer
from contextlib import closing, suppress
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from mailbox import Maildir
from pathlib import Path
from typing import Annotated, Literal, Self

from email_validator import validate_email
from pydantic import AfterValidator, BaseModel, EmailStr, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from depute import Agent, OutcomeUnknown, SkillError

DEFAULT_PORTS = {"starttls": 587, "tls": 465, "none": 25}


class Settings(BaseSettings):
    """The agent's configuration, read from `MAILER_*` environment variables."""

    model_config = SettingsConfigDict(
        env_prefix="MAILER_", env_ignore_empty=True, str_strip_whitespace=True, hide_input_in_errors=True
    )

    domain: str = "example.com"
    sender: EmailStr | None = None
    smtp_host: str = ""
    smtp_port: int | None = None
    smtp_security: Literal["starttls", "tls", "none"] = "starttls"
    smtp_user: str = ""
    smtp_password: SecretStr = SecretStr("")

    @model_validator(mode="after")
    def validate_smtp_settings(self) -> Self:
        """Reject incomplete SMTP settings, and a password without TLS."""
        if not self.smtp_host and any(name.startswith("smtp_") for name in self.model_fields_set):
            raise ValueError("Set MAILER_SMTP_HOST too, or none of the MAILER_SMTP_ variables")
        if bool(self.smtp_user) != bool(self.smtp_password):
            raise ValueError("Set both MAILER_SMTP_USER and MAILER_SMTP_PASSWORD, or neither")
        if self.smtp_user and self.smtp_security == "none":
            raise ValueError("A password is sent only over TLS. Set MAILER_SMTP_SECURITY to starttls or tls")
        return self


settings = Settings()
agent = Agent("mailer", "Sends plain-text email.")


def validate_header(text: str) -> str:
    """Return `text`, or raise `ValueError` if it could inject a header."""
    # The email package would decode an RFC 2047 encoded word, including any line break or address in it.
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]|=\?", text):
        raise ValueError("A mail header cannot contain line breaks, control characters or `=?`. Remove them")
    return text


def is_external_address(to: str) -> bool:
    """Return whether mail to `to` may leave MAILER_DOMAIN."""
    # Only a simple local part is internal: some servers relay `ada%elsewhere.org@` and `elsewhere.org!ada@`.
    return not re.fullmatch(rf"[\w.+'-]+@{re.escape(settings.domain)}", to, re.ASCII | re.IGNORECASE)


class Sent(BaseModel):
    message_id: str
    via: Literal["smtp", "maildir"] = Field(description="`maildir` means stored on this machine, and not sent on.")


@agent.skill(
    effect="consequential",
    approval=is_external_address,
    tags=["email", "notify"],
    examples=["Email ada@example.com that her claim was paid"],
)
def send(
    to: Annotated[EmailStr, AfterValidator(validate_header)],
    subject: Annotated[str, Field(min_length=1, max_length=300), AfterValidator(validate_header)],
    body: Annotated[str, Field(max_length=1_000_000)],
) -> Sent:
    """Use to send one plain-text email to one person. Mail that leaves the company's domain waits for approval.

    Do not use to read mail, to send attachments or to write to several people at once.

    Args:
        to: One email address.
        subject: One line.
        body: The message, as plain text.
    """
    message, message_id = EmailMessage(), make_msgid(domain=settings.domain)
    to = encode_address(to)
    message["From"] = encode_address(settings.sender) if settings.sender else f"depute@{settings.domain}"
    message["To"] = to
    message["Subject"] = subject
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = message_id
    message.set_content(body, cte="quoted-printable")
    if not settings.smtp_host:
        store_in_maildir(message)
        return Sent(message_id=message_id, via="maildir")
    try:
        send_over_smtp(message, to)
    except OSError as error:  # the base class of the errors of smtplib and ssl
        raise SkillError(f"The mail server did not confirm the message to {to}: {error}") from error
    return Sent(message_id=message_id, via="smtp")


def encode_address(address: str) -> str:
    """EmailStr decodes a punycode domain. Encode it again, so that only a non-ASCII local part needs SMTPUTF8."""
    return validate_email(address, check_deliverability=False).ascii_email or address


class SmtpClient(smtplib.SMTP):
    def data(self, msg: Buffer | str) -> tuple[int, bytes]:
        """Raises OutcomeUnknown if the server gives no valid reply, since it may have accepted the message."""
        try:
            code, reply = super().data(msg)
        except smtplib.SMTPServerDisconnected as error:  # also raised for a timeout
            raise OutcomeUnknown(f"The connection to the mail server was lost after DATA: {error}") from error
        if code == -1:  # smtplib's value for a reply without a status code
            raise OutcomeUnknown("The mail server's reply to DATA has no status code")
        return code, reply


class SmtpTlsClient(SmtpClient, smtplib.SMTP_SSL):
    """`SmtpClient` over implicit TLS."""


def store_in_maildir(message: EmailMessage) -> None:
    """Add `message` to the Maildir in the agent's data directory."""
    directory = Path(os.environ.get("DEPUTE_DATA") or ".depute").expanduser() / agent.name / "Maildir"
    for subdirectory in ("tmp", "new", "cur"):  # Maildir's own creation of them races between concurrent calls
        (directory / subdirectory).mkdir(mode=0o700, parents=True, exist_ok=True)
    Maildir(directory).add(message)


def send_over_smtp(message: EmailMessage, to: str) -> None:
    """Submit `message` to the configured SMTP server, for the recipient `to`."""
    host, port = settings.smtp_host, settings.smtp_port or DEFAULT_PORTS[settings.smtp_security]
    tls_context = ssl.create_default_context()  # smtplib's default context does not verify certificates
    if settings.smtp_security == "tls":
        client: SmtpClient = SmtpTlsClient(host, port, timeout=30, context=tls_context)
    else:
        client = SmtpClient(host, port, timeout=30)
    with closing(client):
        if settings.smtp_security == "starttls":
            client.starttls(context=tls_context)
        if settings.smtp_user:
            client.login(settings.smtp_user, settings.smtp_password.get_secret_value())
        client.send_message(message, to_addrs=[to])
        with suppress(OSError):  # the server has accepted the message, even if QUIT fails
            client.quit()
