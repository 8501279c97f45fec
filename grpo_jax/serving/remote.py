"""Relays requests to the provider behind the proxy."""

import contextlib
import functools
import urllib.request
from collections.abc import AsyncIterator, Iterable
from typing import ClassVar

import aiohttp
import yarl

from grpo_jax.serving.http import BrokenStream, Incoming, ProxyError, Reply
from grpo_jax.types import InputError

# These describe one hop, not the message.
_HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "host",
        "content-length",
        "accept-encoding",
        "expect",
        "date",
        "server",
        "alt-svc",
    ]
)
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # Below the 5 after which common servers close a connection.


class Remote:
    """An upstream that is reached over HTTP."""

    checks_keys: ClassVar[bool] = True

    def __init__(self, url: str) -> None:
        try:
            self._url = yarl.URL(url.rstrip("/"))
        except ValueError:
            self._url = yarl.URL()
        has_login = self._url.user or self._url.password
        if self._url.scheme not in ("http", "https") or not self._url.host or has_login:
            raise InputError("--upstream must be a URL such as https://HOST/v1, with no password.")
        is_direct = urllib.request.proxy_bypass(self._url.host)
        self._via = None if is_direct else urllib.request.getproxies().get(self._url.scheme)

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # One caller's cookies are not another's.
            # The client decides how long a reply may take.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            skip_auto_headers=("content-type", "user-agent"),
        )

    @contextlib.asynccontextmanager
    async def open(self, request: Incoming) -> AsyncIterator[Reply]:
        """Gives the provider's reply as it comes, or a 502 if there is none."""
        query = "&".join(filter(None, [self._url.raw_query_string, request.query]))
        base, path = str(self._url.with_query(None)).rstrip("/"), request.path
        for shared in ("/openai/v1", "/openai"):  # Azure's SDK adds these, and --upstream may too.
            if base.endswith(shared) and path.startswith(f"{shared}/"):
                path = path.removeprefix(shared)
                break
        url = f"{base}{path}{'?' if query else ''}{query}"
        try:
            response = await self._session.request(
                request.method,
                yarl.URL(url, encoded=True),
                headers=_end_to_end(request.headers),
                data=request.body or None,
                allow_redirects=False,
                proxy=self._via,
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"The upstream gave no reply ({type(error).__name__})."
            yield ProxyError(502, "upstream_unreachable", cause).reply_to(request)
            return
        async with response:
            raw = (
                (n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in response.raw_headers
            )
            headers = [pair for pair in _end_to_end(raw) if pair[0] != "content-encoding"]
            yield Reply(response.status, headers, _chunks(response))

    async def close(self) -> None:
        """Closes its connections."""
        await self._session.close()


def _end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name not in _HOP_BY_HOP]


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for chunk in response.content.iter_any():
            yield chunk
    except aiohttp.ClientError:
        raise BrokenStream from None
