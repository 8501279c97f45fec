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


def logged_in(headers: Headers, access_token: str) -> Headers:
    """Admits a request for the status, which may come with a browser's login. Raises `Refused`.

    The name is the access token, if there is one, and the password is the key. The browser's
    cookies and other headers are left out, since the agent did not send them.
    """
    scheme, _, login = dict(headers).get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return admitted(headers, access_token)
    try:
        token, _, key = base64.b64decode(login).decode().partition(":")
    except ValueError:
        raise Refused(401, "login", "The login cannot be read.") from None
    named = [(TOKEN_HEADER, token)] if access_token else []
    return admitted([*named, ("authorization", f"Bearer {key}")], access_token)
