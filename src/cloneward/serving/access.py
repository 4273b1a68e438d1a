"""Who may call the server."""

import hmac
import ipaddress
import os

from cloneward.errors import InputError
from cloneward.options.serving import TOKEN_VARIABLE, ServeOptions


def required_token(options: ServeOptions) -> str | None:
    """The token that callers must present. Beyond loopback there is one, unless the owner waives it."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} cannot be sent in a header. Use printable ASCII characters.")
    if not (token or options.allow_no_token or _is_loopback(options.host)):
        raise InputError(
            f"On {options.host}, others could query the model. Put a bearer token in {TOKEN_VARIABLE}, "
            "or pass --allow-no-token if something in front of the server checks callers."
        )
    return token or None


def presents(authorization: str, token: str) -> bool:
    scheme, _, presented = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(presented.strip().encode(), token.encode())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
