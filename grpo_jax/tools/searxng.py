"""Searches through SearXNG's JSON API, which its ancestor searx shares."""

import logging
import re
import time
from typing import Any

import httpx
import pydantic
import tenacity

from grpo_jax.clients.endpoint import http_url
from grpo_jax.text import mask_urls_in_log, masked
from grpo_jax.tools.web import Page, SearchOutage
from grpo_jax.types import InputError

# At the start of a word these choose an engine, a language or a timeout, or redirect elsewhere.
_SYNTAX = re.compile(r"(?<!\S)[!?:<]+")
_PAGE_FIELDS = ("title", "url", "content")
_MAX_SERVER_PAGES = 10
_MAX_BYTES = 4_000_000
_TRIES = 3
_BACKOFF = tenacity.wait_exponential(multiplier=0.25)
_REFUSALS = {
    403: "It refuses JSON (403). Add json to search.formats in its settings.yml.",
    429: "It limits the rate (429). Set server.limiter to false in its settings.yml.",
}
_log = logging.getLogger(__name__)


class _Reply(pydantic.BaseModel):
    # The items' forms vary with the engine and the version, and an odd one must not cost the rest.
    results: list[dict[str, Any]]
    answers: list[Any] | None = None
    infoboxes: list[Any] | None = None
    unresponsive_engines: list[Any] = []

    def pages(self) -> dict[str, Page]:
        """Returns the answers, the infoboxes and then the results, by what tells them apart."""
        answers = filter(None, map(_answer, self.answers or ()))
        boxes = filter(None, map(_infobox, self.infoboxes or ()))
        results = (Page(*(_text(r, key) for key in _PAGE_FIELDS)) for r in self.results)
        pages = {page.text: page for page in answers}  # Its URL is only its source.
        for page in (*boxes, *results):
            if page.title or page.text:
                pages.setdefault(page.url or page.title + page.text, page)
        return pages


def _answer(answer: Any) -> Page | None:
    """Returns a direct answer as a page. Older servers give bare text."""
    match answer:
        case str(text) | {"answer": str(text)} | {"current": {"summary": str(text)}}:
            pass
        case {"translations": list(translations)}:
            text = "; ".join(filter(None, (_text(each, "text") for each in translations)))
        case _:
            return None
    return Page("Answer", _text(answer, "url"), text) if text else None


def _infobox(box: Any) -> Page | None:
    """Returns an infobox as a page: its text, and then its table of facts."""
    if not isinstance(box, dict):
        return None
    facts = (
        f"{_text(fact, 'label')}: {value}."
        for fact in box.get("attributes") or ()
        if (value := _text(fact, "value"))
    )
    text = " ".join(filter(None, [_text(box, "content"), *facts]))
    urls = [_text(box, "id"), *(_text(link, "url") for link in box.get("urls") or ())]
    return Page(_text(box, "infobox"), next(filter(None, urls), ""), text) if text else None


def _text(record: Any, key: str) -> str:
    value = record.get(key) if isinstance(record, dict) else None
    return str(value) if isinstance(value, str | int | float) else ""


class _TransientOutage(SearchOutage):
    """Reports a failure that another try may not meet."""


class SearxNG:
    """Searches a SearXNG server. It blocks, so it needs no event loop and threads may share it.

    It tries twice more after a lost connection, a timeout, a server error or failed engines.

    Args:
      url: the server's address. It is reached directly, through no proxy.
      seconds: for one search, with all of its pages and tries. One try gets half.
    """

    def __init__(self, url: str, *, seconds: float = 10.0) -> None:
        address = http_url(url.rstrip("/").removesuffix("/search") + "/search")
        if address is None or address.query:
            raise InputError(
                f"The search URL must look like http://HOST:PORT, but is {masked(url)!r}."
            )
        if seconds <= 0:
            raise InputError(f"A search needs more than 0 seconds, not {seconds:g}.")
        self._address, self._seconds = address, seconds
        self._client = httpx.Client(follow_redirects=False, trust_env=False)
        self._last_failure = ""
        mask_urls_in_log("httpx")

    def search(self, words: str, count: int, skip: int = 0) -> list[Page]:
        """Returns up to `count` pages after the best `skip`, with answers and infoboxes first.

        SearXNG's own syntax is removed from the words. Raises `SearchOutage` once the retries are
        spent, or at once for a refusal, a redirect or a reply that is not its JSON.
        """
        visible = "".join(c if c.isprintable() else " " for c in words)
        if not (query := " ".join(_SYNTAX.sub("", visible).split())):
            return []
        try:
            pages = self._collect(query, count, skip)
        except SearchOutage as outage:
            failure = masked(f"The search at {self._address} failed. {outage}")
            if failure != self._last_failure:  # Once an outage, not once an episode.
                _log.warning("%s", failure)
            self._last_failure = failure
            raise SearchOutage(failure) from None
        self._last_failure = ""
        return pages

    def _collect(self, query: str, count: int, skip: int) -> list[Page]:
        """Reads the server's pages of results, which have no fixed size and may repeat one."""
        deadline = time.monotonic() + self._seconds
        found: dict[str, Page] = {}
        for number in range(1, _MAX_SERVER_PAGES + 1):
            before, left = len(found), deadline - time.monotonic()
            retrying = tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(_TransientOutage),
                stop=tenacity.stop_after_attempt(_TRIES) | tenacity.stop_before_delay(left),
                wait=_BACKOFF,
                reraise=True,
            )
            try:
                pages = retrying(self._fetch, query, number, deadline)
            except SearchOutage:
                if before > skip:  # Fewer hits serve better than none.
                    break
                raise
            found |= {key: page for key, page in pages.items() if key not in found}
            if len(found) == before or len(found) >= skip + count:
                break
        return list(found.values())[skip : skip + count]

    def _fetch(self, query: str, number: int, deadline: float) -> dict[str, Page]:
        try:
            body = self._get(query, number, min(deadline, time.monotonic() + self._seconds / 2))
            reply = _Reply.model_validate_json(body)
        except httpx.TimeoutException:
            raise _TransientOutage("It did not answer in time.") from None
        except httpx.RequestError as error:
            raise _TransientOutage(f"It cannot be reached: {error}.") from None
        except pydantic.ValidationError:
            raise SearchOutage("Its reply is not SearXNG's JSON.") from None
        pages = reply.pages()
        if reply.unresponsive_engines and not pages:  # The status is 200 all the same.
            raise _TransientOutage(
                f"Its engines failed: {ascii(reply.unresponsive_engines)[:200]}."
            )
        return pages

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
                if len(body) > _MAX_BYTES:
                    raise SearchOutage(f"Its reply is longer than {_MAX_BYTES:,} bytes.")
            return body


def _require_success(response: httpx.Response) -> None:
    status = response.status_code
    if response.is_redirect:
        raise SearchOutage(f"It redirects ({status}), which is not followed. Give the final URL.")
    if not response.is_success:
        kind = _TransientOutage if response.is_server_error or status == 408 else SearchOutage
        raise kind(_REFUSALS.get(status, f"It answered with status {status}."))
