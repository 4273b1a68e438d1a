"""Where the server listens, how much it takes on, and how it treats its clients."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cloneward.errors import InputError
from cloneward.settings import Count, Settings, UserPath
from cloneward_runtime.database import is_url
from cloneward_runtime.ties import DAYS, MEGABYTES

TOKEN_VARIABLE = "CLONEWARD_TOKEN"
OWNER_TOKEN_VARIABLE = "CLONEWARD_OWNER_TOKEN"

OnAlarm = Literal["log", "throttle", "block"]
QuotaPeriod = Literal["day", "month"]
_Expanded = AfterValidator(lambda text: str(text) if is_url(text) or not text else Path(text).expanduser())
StatePlace = Annotated[Path | str, _Expanded]
"""An empty text stays as it is, for the state to refuse. As a path, it would be the current folder."""


class ServeOptions(Settings):
    """These options say where the server listens, and how it treats its clients."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs --clients, or a bearer token in CLONEWARD_TOKEN."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    name: str = Field("model", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """The model's name in URLs."""
    device: str = "cpu"
    """auto, cpu, cuda, cuda:N or mps."""
    max_batch: Count = 256
    """The most images in one request."""
    max_body_mb: float = Field(64.0, gt=0, le=4096)
    """The largest request body, in MiB, after decompression too."""
    max_megapixels: float = Field(64.0, gt=0, le=150)
    """The largest image in a file, in millions of pixels."""
    max_queue: Count = 64
    """The requests that may wait at once. Past that, a client who has its share gets 503 with Retry-After."""
    allow_no_token: bool = False
    """Listen beyond loopback without a token, as behind a gateway that checks callers itself."""
    clients: UserPath | None = None
    """The file of clients and their tokens' hashes, which `cloneward token` writes."""
    client_header: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]+$")
    """The header in which a gateway that you trust names each request's client."""
    rate_limit: float | None = Field(None, gt=0)
    """The images a second that a client may send, unless the file of clients says otherwise."""
    quota: Count | None = None
    """The images that a client may send in each period, unless the file of clients says otherwise."""
    quota_period: QuotaPeriod = "month"
    """Quotas start again with each of these, in UTC."""
    on_alarm: OnAlarm = "log"
    """What follows when the monitor accuses a client. A client can tell that it is throttled or blocked."""
    alarm_webhook: str | None = Field(None, repr=False)
    """A URL to which each alarm is posted as JSON."""
    state: StatePlace | None = Field(None, repr=False)
    """A folder or a postgresql:// URL that keeps counts and alarms. Default: a folder beside --clients."""
    mark_clients: bool = False
    """Give each client a watermark of its own, so that `verify` can name the client."""
    keep_evidence: bool = False
    """Break near ties by the key, and keep those images in the state, for `verify --state`."""
    evidence_mb: float = Field(MEGABYTES, gt=0)
    """The most that the kept images may take, in MiB. The oldest go first."""
    evidence_days: float = Field(DAYS, gt=0)
    """The days for which an image is kept."""

    @property
    def names_clients(self) -> bool:
        return self.clients is not None or self.client_header is not None

    @property
    def state_place(self) -> Path | str | None:
        """What `--state` names, or else a folder beside the file of clients that can be written."""
        if self.state is not None or not self.clients:
            return self.state
        folder = self.clients.with_name(f"{self.clients.stem}-{self.name}.state")
        return folder if folder.exists() or os.access(folder.parent, os.W_OK) else None

    @model_validator(mode="after")
    def _check_clients(self) -> Self:
        if self.clients and self.client_header:
            raise ValueError("Give --clients or --client-header, not both")
        acting = {"--rate-limit": self.rate_limit, "--quota": self.quota}
        acting |= {"--on-alarm": self.on_alarm != "log", "--mark-clients": self.mark_clients}
        if not self.names_clients and (flags := [flag for flag, given in acting.items() if given]):
            raise ValueError(f"{flags[0]} acts on each client. Name them with --clients or --client-header")
        return self


class TokenOptions(Settings):
    """These options set a client's limits, or revoke its token."""

    rate_limit: float | None = Field(None, gt=0)
    """The images a second that this client may send. Default: as before, or the server's."""
    quota: Count | None = None
    """The images that this client may send in each period. Default: as before, or the server's."""
    revoke: bool = False
    """Withdraw the client's token, and give no new one. Its name stays in the file, for `verify`."""


def token_in(variable: str) -> str:
    """Return the token in an environment variable, which is empty if there is none."""
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{variable} cannot be sent in a header. Use printable ASCII characters.")
    return token
