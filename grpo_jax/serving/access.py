"""The access token, and the login by which a browser gives a tenant's key."""

import base64
import hmac

from grpo_jax.serving.http import Headers, Refused

TOKEN_HEADER = "x-access-token"


def admitted(headers: Headers, token: str) -> Headers:
    """The headers without the token, which is ours and not the provider's. Raises `Refused`."""
    if not token:
        return headers
    forms = {TOKEN_HEADER: token, "authorization": f"Bearer {token}"}
    others = [
        (name, value)
        for name, value in headers
        if name not in forms or not hmac.compare_digest(value.encode(), forms[name].encode())
    ]
    if len(others) == len(headers):
        raise Refused(401, "access_token", f"Send the proxy's access token as {TOKEN_HEADER}.")
    return others


def logged_in(headers: Headers) -> Headers:
    """Reads a browser's login: the name is the access token, if any, and the password the key."""
    scheme, _, login = dict(headers).get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return headers
    try:
        token, _, key = base64.b64decode(login).decode().partition(":")
    except ValueError:
        raise Refused(401, "login", "The login cannot be read.") from None
    return [(TOKEN_HEADER, token), ("authorization", f"Bearer {key}")]
