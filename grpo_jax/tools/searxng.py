"""A client of SearXNG's JSON API, which its ancestor searx shares."""

import logging
import re
import time
from typing import Any

import httpx
import pydantic

from grpo_jax.tools.web import Page, SearchOutage
from grpo_jax.types import InputError

# At the start of a word these choose an engine, a language or a timeout, or redirect elsewhere.
_SYNTAX = re.compile(r"(?<!\S)[!?:<]+")
_MOST_SERVER_PAGES = 10
_MOST_BYTES = 4_000_000
_REFUSALS = {
    403: "It refuses JSON (403). Add json to search.formats in its settings.yml.",
    429: "It limits the rate (429). Set server.limiter to false in its settings.yml.",
}
_log = logging.getLogger(__name__)


class _Result(pydantic.BaseModel):
    title: str | None = None
    url: str | None = None
    content: str | None = None


class _Reply(pydantic.BaseModel):
    results: list[_Result]
    unresponsive_engines: list[Any] = []


class _Passing(SearchOutage):
    """A failure that another try may not meet."""


class SearxNG:
    """A `SearchEngine`. It blocks, so that it belongs to no event loop; threads may share it.

    Args:
      url: the server's address. It is reached directly, through no proxy.
      seconds: for one search, with all of its pages and tries. One try gets half.
      retries: further tries after a lost connection, a timeout, a server error or failed engines.
      backoff: seconds before the first retry. It doubles with each.
    """

    def __init__(
        self, url: str, *, seconds: float = 10.0, retries: int = 2, backoff: float = 0.25
    ) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/search") + "/search")
        except httpx.InvalidURL as error:
            raise InputError(f"The search URL {url!r} is not valid: {error}") from None
        if address.scheme not in ("http", "https") or not address.host or address.query:
            raise InputError(f"The search URL must look like http://HOST:PORT, but is {url!r}.")
        if seconds <= 0 or min(retries, backoff) < 0:
            raise InputError("seconds must be above 0, and retries and backoff at least 0.")
        self._address, self._seconds = address, seconds
        self._pauses = [backoff * 2**retry for retry in range(retries)]
        self._client = httpx.Client(follow_redirects=False, trust_env=False)
        self._last_failure = ""

    def search(self, words: str, count: int, skip: int = 0) -> list[Page]:
        query = " ".join(_SYNTAX.sub("", "".join(map(_printable, words))).split())
        if not query:
            return []
        try:
            pages = self._collect(query, count, skip)
        except SearchOutage as outage:
            failure = f"The search at {self._address.copy_with(userinfo=b'')} failed. {outage}"
            if failure != self._last_failure:  # Once an outage, not once an episode.
                _log.warning("%s", failure)
            self._last_failure = failure
            raise SearchOutage(failure) from None
        self._last_failure = ""
        return pages

    def _collect(self, query: str, count: int, skip: int) -> list[Page]:
        """The server's pages have no fixed size, and may repeat a result."""
        deadline = time.monotonic() + self._seconds
        found: dict[str, Page] = {}
        for number in range(1, _MOST_SERVER_PAGES + 1):
            before = len(found)
            try:
                results = self._fetch_with_retries(query, number, deadline)
            except SearchOutage:
                if before > skip:  # Fewer hits serve better than none.
                    break
                raise
            for result in results:
                page = Page(result.title or "", result.url or "", result.content or "")
                if page.title or page.text:
                    found.setdefault(page.url or page.title + page.text, page)
            if len(found) == before or len(found) >= skip + count:
                break
        return list(found.values())[skip : skip + count]

    def _fetch_with_retries(self, query: str, number: int, deadline: float) -> list[_Result]:
        for pause in self._pauses:
            try:
                return self._fetch(query, number, deadline)
            except _Passing:
                if time.monotonic() + pause >= deadline:
                    raise
                time.sleep(pause)
        return self._fetch(query, number, deadline)

    def _fetch(self, query: str, number: int, deadline: float) -> list[_Result]:
        try:
            body = self._get(query, number, min(deadline, time.monotonic() + self._seconds / 2))
            reply = _Reply.model_validate_json(body)
        except httpx.TimeoutException:
            raise _Passing("It did not answer in time.") from None
        except httpx.RequestError as error:
            raise _Passing(f"It cannot be reached: {error}.") from None
        except pydantic.ValidationError:
            raise SearchOutage("Its reply is not SearXNG's JSON.") from None
        if reply.unresponsive_engines and not reply.results:  # The status is 200 all the same.
            raise _Passing(f"Its engines failed: {ascii(reply.unresponsive_engines)[:200]}.")
        return reply.results

    def _get(self, query: str, number: int, deadline: float) -> bytes:
        fields = {"q": query, "format": "json", "pageno": str(number)}
        timeout = max(deadline - time.monotonic(), 1e-3)
        with self._client.stream("GET", self._address, params=fields, timeout=timeout) as response:
            _require_success(response)
            body = b""
            for chunk in response.iter_bytes():
                body += chunk
                if time.monotonic() > deadline:  # The timeout is for one read, not for them all.
                    raise httpx.ReadTimeout("")
                if len(body) > _MOST_BYTES:
                    raise SearchOutage(f"Its reply is longer than {_MOST_BYTES:,} bytes.")
            return body


def _require_success(response: httpx.Response) -> None:
    status = response.status_code
    if response.is_redirect:
        raise SearchOutage(f"It redirects ({status}), which is not followed. Give the final URL.")
    if not response.is_success:
        kind = _Passing if response.is_server_error or status == 408 else SearchOutage
        raise kind(_REFUSALS.get(status, f"It answered with status {status}."))


def _printable(character: str) -> str:
    return character if character.isprintable() else " "
