"""Reads a request's body, and refuses one that is too large or too deep."""

import json
from typing import Any

from starlette.requests import ClientDisconnect, Request

from grpo_jax.serving.http import Refused

DEEPEST = 64


async def read_body(request: Request, most_bytes: int) -> bytes:
    too_large = Refused(413, "body_too_large", f"The body is larger than {most_bytes} bytes.")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most_bytes:
                raise too_large
    except ClientDisconnect:
        raise Refused(400, "body_cut_short", "The body was cut short.") from None
    return bytes(body)


def read_object(body: bytes) -> dict[str, Any] | None:
    """None for anything but a JSON object."""
    too_deep = Refused(400, "body_too_deep", f"The body is nested more than {DEEPEST} deep.")
    try:
        data = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return None
    level = [data]
    for _ in range(DEEPEST + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return data if isinstance(data, dict) else None
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise too_deep
