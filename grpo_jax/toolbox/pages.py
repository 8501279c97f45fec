"""The `search_web` and `read_page` tools."""

import asyncio
import contextlib
import functools
import ssl
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import httpx

from grpo_jax.text import clip
from grpo_jax.toolbox.addresses import AddressGuard
from grpo_jax.toolbox.conversion import TEXT, Limits, read_part
from grpo_jax.tools.calls import ToolError
from grpo_jax.tools.web import SearchEngine, SearchOutage, show_title

_HITS = 5
_SNIPPET_CHARS = 240
_MOST_REDIRECTS = 5
_HEADERS = {"User-Agent": "grpo-jax", "Accept-Encoding": "gzip"}
_OFFICE = "application/vnd.openxmlformats-officedocument"
_KINDS = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "text/csv": "csv",
    "application/pdf": "pdf",
    f"{_OFFICE}.wordprocessingml.document": "docx",
    f"{_OFFICE}.spreadsheetml.sheet": "xlsx",
    f"{_OFFICE}.presentationml.presentation": "pptx",
}


@dataclass(frozen=True)
class Search:
    engine: SearchEngine

    def search_web(self, words: str) -> str:
        """Search the web for titles, addresses and snippets."""
        try:
            hits = self.engine.search(words, _HITS)
        except SearchOutage:
            raise ToolError("web search is down") from None
        lines = (
            (show_title(hit.title), "".join(hit.url.split()), clip(hit.text, _SNIPPET_CHARS))
            for hit in hits
        )
        return "\n".join(map(" | ".join, lines)) or "No page found."


@dataclass(frozen=True)
class PageReader:
    """It sends no cookie and no credential, and uses no proxy, which would resolve names itself."""

    guard: AddressGuard = field(default_factory=AddressGuard)
    limits: Limits = field(default_factory=Limits)
    transport: httpx.AsyncBaseTransport | None = None  # For tests.

    async def read_page(self, url: str, part: int = 1) -> str:
        """Read a web page or an online document as text."""
        try:
            async with asyncio.timeout(self.limits.seconds):
                response, body = await self._download(httpx.URL(url.strip()))
        except TimeoutError:
            raise ToolError(f"no page within {self.limits.seconds:g} s") from None
        except (httpx.InvalidURL, UnicodeError):
            raise ToolError("that is not a URL") from None
        except (httpx.HTTPError, zlib.error) as error:
            raise ToolError(f"the page cannot be fetched ({type(error).__name__})") from None
        media = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        charset = response.charset_encoding or ""
        return await read_part(body, _KINDS.get(media, TEXT), part, self.limits, charset)

    async def _download(self, url: httpx.URL) -> tuple[httpx.Response, bytes]:
        for _ in range(1 + _MOST_REDIRECTS):
            async with self._get(url) as response:
                if response.is_success:
                    return response, await self._body(response)
                if not response.has_redirect_location:
                    raise ToolError(f"the server answered {response.status_code}")
                url = url.join(response.headers["location"])
        raise ToolError("too many redirects")

    @contextlib.asynccontextmanager
    async def _get(self, url: httpx.URL) -> AsyncIterator[httpx.Response]:
        if url.scheme not in ("http", "https") or not url.host or url.userinfo:
            raise ToolError("give an http or https URL, without a user name")
        host = url.raw_host.decode("ascii")
        addresses = await self.guard.addresses(host)
        headers = _HEADERS | {"Host": url.netloc.decode("ascii")}
        # The certificate is still checked against the name.
        extensions = {"sni_hostname": host, "timeout": {"connect": self.limits.seconds / 4}}
        async with self.transport or httpx.AsyncHTTPTransport(verify=_certificates()) as transport:
            for address in addresses:
                pinned = url.copy_with(host=str(address))
                request = httpx.Request("GET", pinned, headers=headers, extensions=extensions)
                try:
                    response = await transport.handle_async_request(request)
                    break
                except (httpx.ConnectError, httpx.ConnectTimeout):
                    if address == addresses[-1]:
                        raise
            async with contextlib.aclosing(response):
                yield response

    async def _body(self, response: httpx.Response) -> bytes:
        """Unpacked here, since httpx would unpack a chunk whatever its size."""
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            self.limits.require_fits(len(body))
        encoding = response.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return bytes(body)
        if encoding != "gzip":
            raise ToolError("the page is packed in an unknown way")
        unpacked = zlib.decompressobj(wbits=31).decompress(body, self.limits.most_bytes + 1)
        self.limits.require_fits(len(unpacked))
        return unpacked


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
