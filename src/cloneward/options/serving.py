"""Where the server listens, and how much it takes on."""

from pydantic import Field

from cloneward.settings import Count, Settings

TOKEN_VARIABLE = "CLONEWARD_TOKEN"


class ServeOptions(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a bearer token in CLONEWARD_TOKEN."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    name: str = Field("model", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    """The model's name in URLs."""
    max_batch: Count = 256
    """The most images in one request."""
    max_body_mb: float = Field(64.0, gt=0, le=4096)
    """The largest request body, in MiB, after decompression too."""
    max_queue: Count = 64
    """The most requests in the server at once. Any more get 503 with Retry-After."""
    allow_no_token: bool = False
    """Listen beyond loopback without a token, as behind a gateway that checks callers itself."""
