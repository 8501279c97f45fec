"""Defines the `search_web` and `read_page` tools, and which addresses the reader may connect to."""

import asyncio
import contextlib
import functools
import ipaddress
import socket
import ssl
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import httpx

from grpo_jax.text import clip
from grpo_jax.tools.functions import ToolError
from grpo_jax.tools.toolbox.documents import TEXT, ReadLimits, read_part
from grpo_jax.tools.web import SearchEngine, SearchOutage, show_title
from grpo_jax.types import InputError

_IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
_IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network

_UNICAST_V6 = ipaddress.ip_network("2000::/3")
# An IPv4 address in the last four bytes: mapped, or behind NAT64.
_WRAPPERS = tuple(map(ipaddress.ip_network, ("::ffff:0:0/96", "64:ff9b::/96")))
# Tunnels and protocol assignments, which some versions of Python call global.
_SPECIAL = tuple(map(ipaddress.ip_network, ("192.0.0.0/24", "2001::/23", "2002::/16")))

_HITS = 5
_SNIPPET_CHARS = 240
_MAX_REDIRECTS = 5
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


def is_public(address: _IpAddress) -> bool:
    """Returns whether an address is a unicast one on the public internet."""
    if any(address in wrapper for wrapper in _WRAPPERS):
        address = ipaddress.IPv4Address(address.packed[-4:])
    is_unicast = not address.is_multicast if address.version == 4 else address in _UNICAST_V6
    return address.is_global and is_unicast and not any(address in net for net in _SPECIAL)


def read_networks(names: Sequence[str]) -> tuple[_IpNetwork, ...]:
    """Parses networks such as 10.1.0.0/16, or raises `InputError`."""
    try:
        return tuple(map(ipaddress.ip_network, names))
    except ValueError as error:
        raise InputError(f"Give networks such as 10.1.0.0/16: {error}.") from None


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


@dataclass(frozen=True)
class AddressGuard:
    """Refuses every host that has an address which is neither public nor `allowed`."""

    allowed: Sequence[_IpNetwork] = ()  # Private ones that may be read all the same.
    look_up: Callable[[str], Awaitable[Sequence[str]]] = _look_up

    async def addresses(self, host: str) -> list[_IpAddress]:
        """Returns a host's addresses once all are checked, or raises `ToolError`.

        Connect to these and not to the name, which a second look-up could resolve differently.
        """
        try:
            found = list(map(ipaddress.ip_address, dict.fromkeys(await self.look_up(host))))
        except (OSError, ValueError):
            found = []
        if not found:
            raise ToolError("no such host")
        if not all(is_public(a) or any(a in network for network in self.allowed) for a in found):
            raise ToolError("that address is private")
        return found


@dataclass(frozen=True)
class Search:
    """Offers a search engine as a tool whose results include their addresses."""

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
    """Reads pages at the addresses that `guard` allows, and checks each redirect in the same way.

    It sends no cookie and no credential, and uses no proxy, which would resolve names itself.
    """

    guard: AddressGuard = field(default_factory=AddressGuard)
    limits: ReadLimits = field(default_factory=ReadLimits)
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
        for _ in range(1 + _MAX_REDIRECTS):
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
        """Returns the body, unpacked within the size limit. httpx would unpack without a limit."""
        body = bytearray()
        async for chunk in response.aiter_raw():
            body += chunk
            self.limits.require_fits(len(body))
        encoding = response.headers.get("content-encoding", "identity").lower()
        if encoding == "identity":
            return bytes(body)
        if encoding != "gzip":
            raise ToolError("the page is packed in an unknown way")
        unpacked = zlib.decompressobj(wbits=31).decompress(body, self.limits.max_bytes + 1)
        self.limits.require_fits(len(unpacked))
        return unpacked


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()
