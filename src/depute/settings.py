"""Server settings. Each field is also a `DEPUTE_*` environment variable and an option of `depute serve`."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from depute.errors import SetupError
from depute.options import (
    DEFAULT_MAX_JSON_VALUES,
    DEFAULT_MAX_NESTING,
    MAX_TOKENS,
    MAX_TURNS,
    NESTING_HARD_LIMIT,
    parse_duration,
    parse_embeddings,
    parse_url,
)


def parse_database_url(url: SecretStr) -> SecretStr:
    """Return the stripped PostgreSQL `url`. Raises ValueError, which never quotes the URL, if it is malformed."""
    # A password that is misparsed as a host or a port would leak into connection errors, so the pattern is strict.
    text = url.get_secret_value().strip()
    if not re.fullmatch(
        r"postgres(ql)?://([^@/?#]*@)?[^@#]*", re.sub(r"(/[^@/?#]*\?(?:[^@#]*&)?user=)[^&#]*", r"\1", text)
    ):
        raise ValueError(
            "the URL must have the form postgresql://USER:PASSWORD@HOST/NAME, with any @ / ? # percent-encoded"
        )
    return SecretStr(text)


def parse_blob_store_url(value: str) -> str:
    """Return the stripped URL `value`. Raises ValueError, which never quotes it, unless it is an S3 or file URL."""
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#]*)?|file:///[^?#]+", url := value.strip()):
        raise ValueError(
            "the URL must have the form s3://BUCKET/PREFIX or file:///DIRECTORY. Credentials and the endpoint go in "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    return url


def parse_oidc_url(value: str) -> str:
    """Return the stripped URL `value`. Raises ValueError unless it uses https or a loopback host."""
    parts = urlsplit(parse_url(value))
    if parts.scheme != "https" and parts.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise ValueError(
            f"{value!r} must use https, since a man-in-the-middle could otherwise replace the signing keys"
        )
    return value.strip()


def split_urls(value: Any) -> Any:
    """Split text, such as an environment variable, at its whitespace. A comma can be part of a URL."""
    return value.split() if isinstance(value, str) else value


StrippedString = Annotated[str, AfterValidator(str.strip)]
ExpandedPath = Annotated[Path, AfterValidator(Path.expanduser)]
Url = Annotated[str, AfterValidator(parse_url)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
_MIN_SHARED_TASK_LIMIT = 100
"""A lower total is a deliberate throttle, all of which one caller may use."""
_CASE_INSENSITIVE = BeforeValidator(lambda value: str(value).strip().lower())


class Settings(BaseSettings):
    """Server settings. Durations are in seconds, and accept text such as `15m`. Field docstrings are the CLI help."""

    model_config = SettingsConfigDict(
        env_prefix="DEPUTE_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port to listen on. Defaults to 8000, or to a free port for an agent that registers with a broker."""
    data: ExpandedPath = Path(".depute")
    """The data directory for keys and tasks. It has one subdirectory for each agent."""
    database: Annotated[SecretStr, AfterValidator(parse_database_url)] | None = None
    """A postgresql:// URL. Stores tasks in PostgreSQL, where replicas share them. Requires the `postgres` extra."""
    blob_store: Annotated[str, AfterValidator(parse_blob_store_url)] | None = None
    """Where to keep large files: s3://BUCKET/PREFIX or file:///DIRECTORY. By default, with the tasks."""
    anonymous: bool = False
    """Accept requests without a token. They share one identity, which cannot approve calls."""
    broker: Url | None = None
    """The URL of the broker that the agent registers with."""
    public_url: Url | None = None
    """The URL that clients use to reach this server, for example through a reverse proxy."""
    tls_cert: ExpandedPath | None = None
    """Serve HTTPS, WebSocket and gRPC over TLS with this PEM certificate, followed by any intermediate ones."""
    tls_key: ExpandedPath | None = None
    """The certificate's PEM private key, without a password."""
    grpc_port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """Also serve gRPC on this port; 0 selects a free port. Requires the `grpc` extra."""
    grpc_address: StrippedString | None = None
    """The HOST:PORT that clients use to reach the gRPC port, for example through a reverse proxy."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Also serve metrics on this port, without authentication. Requires the `metrics` extra."""
    log_format: Annotated[Literal["text", "json"], _CASE_INSENSITIVE] = "text"
    """The log format: text or json."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _CASE_INSENSITIVE] | None = None
    """The log level: debug, info, warning or error. Defaults to info for Depute, and warning for other loggers."""
    embeddings: Annotated[str, AfterValidator(parse_embeddings)] = "hub"
    """The source of the embedding model for skill ranking: hub, a directory, or off for lexical ranking only."""

    deadline: Seconds = timedelta(hours=1).total_seconds()
    """The execution timeout of a task, including its child tasks. Waits are not counted. If set, caps a skill's own."""
    wait_expiry: Seconds = timedelta(days=7).total_seconds()
    """The timeout of a pending input request or approval request."""
    patience: Seconds = 30.0
    """The retry timeout: how long a delegation retries an agent that has not accepted the call."""
    drain: Seconds = 8.0
    """The graceful shutdown timeout for running tasks. Docker kills a container after 10 s by default."""
    retention: Seconds = timedelta(days=30).total_seconds()
    """The retention period of a finished task."""
    key_retention: Seconds = timedelta(days=400).total_seconds()
    """How long the idempotency key of a non-pure task is kept after the retention period, to deduplicate retries."""
    audit_retention: Seconds = timedelta(days=400).total_seconds()
    """The retention period of audit records. Unless it is set, a shortened `retention` also erases their arguments."""
    max_open_tasks: PositiveInt = 20_000
    """The maximum number of open tasks in the memory of one process. Further tasks are rejected."""
    max_open_per_caller: PositiveInt = 15_000
    """The maximum number of open tasks of one caller in the memory of one process."""
    max_evicted_tasks: PositiveInt = 2_000_000
    """The maximum number of one process's open tasks that wait only in the store. Further tasks are rejected."""
    max_evicted_per_caller: PositiveInt = 1_500_000
    """The maximum number of evicted tasks of one caller in one process."""
    max_depth: PositiveInt = 8
    """The maximum delegation depth of a task tree."""
    max_delegations: PositiveInt = 200
    """The maximum total number of delegations in a task tree. If set, caps a skill's own `max_delegations`."""
    separate_approver: bool = False
    """Enforce separation of duties: reject an approval from the user who started the task."""
    notify: Annotated[tuple[SecretStr, ...], NoDecode, BeforeValidator(split_urls)] = ()
    """Where to report approvals, blocked tasks and unknown outcomes: an Apprise URL, or https://...#whsec_SECRET."""
    allow_hosts: str = ""
    """The SSRF allowlist: comma-separated private hosts and networks that webhook and file URLs may point to."""
    card_refresh: Seconds = 60.0
    """The interval at which a broker checks the health of each external agent and refreshes its card."""
    max_request_bytes: PositiveInt = 32 * 1024 * 1024
    """The maximum size of a request body, in bytes."""
    max_inflight_request_bytes: PositiveInt = 128 * 1024**2
    """The maximum total size, in bytes, of the large requests that one process is reading. One caller gets half."""
    max_inflight_response_bytes: PositiveInt = 512 * 1024**2
    """The maximum total size, in bytes, of the large responses that one process is sending. One caller gets half."""
    max_open_task_bytes: PositiveInt = 1024**3
    """The maximum total size, in bytes, of the large requests of the tasks in memory. One caller gets half."""
    max_upload_bytes: PositiveInt = 16 * 1024**3
    """The maximum size, in bytes, of one caller's uploads that no task has accepted, and of a streamed download."""
    max_header_bytes: PositiveInt = 64 * 1024
    """The maximum combined size of a request's URL and headers, in bytes."""
    header_timeout: Seconds = 10.0
    """The time in which a connection must send a request's complete headers."""
    body_timeout: Seconds = 60.0
    """The time in which a client must send or read the next 64 KiB of a body."""
    max_connections: PositiveInt = 25_000
    """The maximum number of HTTP connections to one process. Half of the file descriptor limit also caps it."""
    max_values: PositiveInt = DEFAULT_MAX_JSON_VALUES
    """The maximum number of JSON values in a request."""
    max_nesting: Annotated[int, Field(ge=8, le=NESTING_HARD_LIMIT)] = DEFAULT_MAX_NESTING
    """The maximum nesting depth of arrays and objects in a request. gRPC supports no more than the default."""
    max_parts: PositiveInt = 10_000
    """The maximum number of parts in a message."""
    max_rate: PositiveInt = 50_000
    """The rate limit of one caller, in requests per second. Task reads, answers, approvals and cancels are exempt."""

    model: StrippedString | None = None
    """The agents' language model, as PROVIDER:NAME. Requires the `models` extra."""
    model_url: Url | None = None
    """The base URL of the model's API, for example an OpenAI-compatible server."""
    provider_tools: str = ""
    """The provider's built-in tools that the model may use, comma-separated: web_search, web_fetch, code_execution."""
    max_turns: PositiveInt = MAX_TURNS
    """The maximum number of model turns for one request."""
    max_tokens: PositiveInt = MAX_TOKENS
    """The maximum total number of input and output tokens for one request."""

    oidc_issuer: Annotated[str, AfterValidator(parse_oidc_url)] | None = None
    """The issuer URL of an OpenID Connect provider whose user tokens are also accepted."""
    oidc_audience: StrippedString | None = None
    """The audience that the aud claim of an OIDC token must include."""
    oidc_name_claim: StrippedString = "sub"
    """The OIDC claim that contains the user name."""
    oidc_approver_claim: StrippedString | None = None
    """The OIDC claim for approvers, such as groups or realm_access.roles. If unset, no OIDC user may approve."""
    oidc_approver_value: StrippedString = "true"
    """The value that the approver claim must equal or contain for a user to be an approver."""
    oidc_scopes_claim: StrippedString | None = None
    """The OIDC claim that contains the user's scopes. If unset, it is scope, or scp in a token without scope."""

    def resolve_deadline(self, declared: float | None) -> float:
        """Return the deadline of a skill that declares `declared` seconds. An explicit setting caps it."""
        return self._resolve_limit("deadline", self.deadline, declared)

    def resolve_max_delegations(self, declared: int | None) -> int:
        """Return the delegation limit of a skill that declares `declared`. An explicit setting caps it."""
        return self._resolve_limit("max_delegations", self.max_delegations, declared)

    def resolve_audit_retention(self) -> tuple[float, float]:
        """Return the retention period of audit records, and that of the arguments and comments in them."""
        if "audit_retention" in self.model_fields_set:
            return self.audit_retention, self.audit_retention
        seconds = max(self.audit_retention, self.retention)
        return seconds, self.retention if self.retention < Settings.model_fields["retention"].default else seconds

    def resolve_caller_task_limits(self) -> tuple[int, int]:
        """Return one caller's limits on tasks in memory and on evicted tasks. A default follows a lowered total."""

        def resolve_share(name: str, limit: int, total: int) -> int:
            is_derived = name not in self.model_fields_set and total >= _MIN_SHARED_TASK_LIMIT
            return min(limit, total * 3 // 4) if is_derived else limit

        return (
            resolve_share("max_open_per_caller", self.max_open_per_caller, self.max_open_tasks),
            resolve_share("max_evicted_per_caller", self.max_evicted_per_caller, self.max_evicted_tasks),
        )

    def _resolve_limit[T: (int, float)](self, name: str, configured: T, declared: T | None) -> T:
        if declared is None:
            return configured
        return min(declared, configured) if name in self.model_fields_set else declared

    @model_validator(mode="after")
    def _check_tls_files(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("Invalid setting. --tls-cert and --tls-key must be set together. They may name one file.")
        return self

    @model_validator(mode="after")
    def _check_oidc_audience(self) -> Self:
        if self.oidc_issuer and not self.oidc_audience:
            raise SetupError(
                f"Invalid setting. oidc_issuer={self.oidc_issuer!r} requires oidc_audience, without which tokens for "
                "any application would be accepted. Set --oidc-audience."
            )
        return self


def load_settings(**options: Any) -> Settings:
    """Build settings from the `options` that are not None, then the environment, then the defaults.

    Raises:
        SetupError: A value is invalid.
    """
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        messages = [f"{detail['loc'][0]}: {detail['msg'].removeprefix('Value error, ')}" for detail in error.errors()]
        raise SetupError(f"Invalid setting. {'; '.join(messages)}") from None
