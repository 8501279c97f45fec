"""Posts to a chat completions endpoint with the right credentials, and handles its failures.

`Endpoint` retries a lost connection, a 408, 409, 429 or 5xx, and such an error or an empty body
inside a 200. It waits as `Retry-After` says. It uses `httpx` and not OpenAI's SDK, which sends its
environment variables to any base URL. `Refusals` lets a batch of paid work go on when the provider
refuses only some of it.
"""

import asyncio
import json
import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import httpx
import tenacity

from grpo_jax.clients.openai_wire import error_status
from grpo_jax.text import MASK, mask_urls_in_log, masked
from grpo_jax.types import ContextOverflow, InputError, ModelError

_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}
_ROUTE = "/chat/completions"
_TRIES = 3
_MAX_RETRY_AFTER = 120.0  # Seconds.
_MIN_SECRET = 6  # A shorter password or key cannot be told from the words of an error.
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=8) + tenacity.wait_random(0, 0.25)

_Result = TypeVar("_Result")

_MAX_CONCURRENT_JOBS = 16
_MIN_TO_STOP = 10  # Fewer refusals than this may be bad luck, however early they come.

_log = logging.getLogger(__name__)


class RequestFailed(ModelError):
    """Reports an error from a server, or no reply (`status` 0). `text` holds no secret."""

    def __init__(self, status: int, text: str, retry_after: float | None = None) -> None:
        super().__init__(f"answered {status}: {text[:500]!r}" if status else text)
        self.status, self.text, self.retry_after = status, text, retry_after

    @property
    def is_transient(self) -> bool:
        """Returns whether another try may succeed."""
        return self.status in (0, 408, 409, 429) or self.status >= 500


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, RequestFailed) and error.is_transient


def _pause(state: tenacity.RetryCallState) -> float:
    failure = state.outcome and state.outcome.exception()
    return getattr(failure, "retry_after", None) or _BACKOFF(state)


class Endpoint:
    """Posts to one server's chat completions route. Any thread may use it.

    Attributes:
      url: the base URL with its secrets masked, for messages.
      key_advice: a sentence that says what to do if the server refuses the key.
    """

    def __init__(self, base_url: str, api_key_env: str, timeout: float) -> None:
        if (base := http_url(base_url)) is None:
            raise InputError(
                f"base_url must be a URL such as https://HOST/v1, but is {masked(base_url)!r}."
            )
        self.url = masked(base_url)
        path, mark, query = base.raw_path.partition(b"?")
        route = path.rstrip(b"/").removesuffix(_ROUTE.encode()) + _ROUTE.encode() + mark + query
        self._route = base.copy_with(raw_path=route, userinfo=b"", fragment=None)
        key, self.key_advice = _find_key(base, api_key_env)
        self._headers = _account_headers(base, key)
        secrets = [key, base.password, *base.params.values()]
        self._secrets = [s for s in secrets if len(s) >= _MIN_SECRET and s not in self.url]
        self._client = httpx.Client(
            auth=(base.username, base.password) if base.userinfo else None,
            headers={"authorization": f"Bearer {key or 'none'}"},  # Some servers insist on one.
            timeout=timeout,
            follow_redirects=True,
            event_hooks={"request": [self._sign]},
        )
        mask_urls_in_log("httpx")

    @tenacity.retry(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=_pause,
        reraise=True,
    )
    def post(self, request: Mapping[str, Any]) -> str:
        """Returns the reply's body, after retrying transient faults. Raises `RequestFailed`."""
        try:
            headers = {"content-type": "application/json"}
            response = self._client.post(self._route, content=json.dumps(request), headers=headers)
        except httpx.HTTPError as error:
            cause = self.hide_secrets(f"{type(error).__name__}: {error}")
            raise RequestFailed(0, f"gave no reply at {self.url} ({cause})") from None
        if status := _failure_status(response):
            raise RequestFailed(status, self.hide_secrets(response.text), _retry_after(response))
        return response.text

    def hide_secrets(self, text: str) -> str:
        """Returns `text` without the key or the URL's secrets, which a server's error may quote."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return masked(text)

    def _sign(self, request: httpx.Request) -> None:
        """Adds the account's headers, unless a redirect has led to another server."""
        for name, value in self._headers.items():
            if _origin(request.url) == _origin(self._route):
                request.headers[name] = value
            else:
                request.headers.pop(name, None)


def http_url(text: str) -> httpx.URL | None:
    """Returns `text` as an http or https URL with a host, or None if it is not one."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return None
    return url if url.scheme in ("http", "https") and url.host else None


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, url.port or (443 if url.scheme == "https" else 80)


def _is_openai(url: httpx.URL) -> bool:
    """Returns whether OpenAI's environment variables are meant for this base URL."""
    scheme, host, port = _origin(url)
    if (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com"):
        return True
    own = http_url(os.environ.get("OPENAI_BASE_URL", ""))
    if own is None:
        return False
    # The path counts, since a gateway has one for each provider behind it.
    return _origin(own) == _origin(url) and own.path.rstrip("/") == url.path.rstrip("/")


def _find_key(url: httpx.URL, named: str) -> tuple[str, str]:
    """Returns the key for `url`, which may be empty, and what to do if the server refuses it."""
    if named and not named.isidentifier():  # It may be the key itself, so it is not quoted.
        raise InputError("api_key_env takes the name of an environment variable, not a key.")
    if not (variable := named or (_OPENAI_KEY if _is_openai(url) else "")):
        return "", (
            "No key was sent. Name the environment variable that holds this server's key in "
            "api_key_env (or --judge_key_env, --vision_key_env). Unless it is named, "
            f"{_OPENAI_KEY} goes only to OpenAI or to OPENAI_BASE_URL."
        )
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch("[ -~]*", key):
        raise InputError(f"The key in {variable} holds a line break or a character outside ASCII.")
    return key, f"Put a valid key in the environment variable {variable}."


def _account_headers(url: httpx.URL, key: str) -> dict[str, str]:
    """Returns the headers, besides `Authorization`, that tell this server who is calling."""
    headers = {}
    if _is_openai(url):
        headers = {h: os.environ[name] for name, h in _OPENAI_HEADERS.items() if os.getenv(name)}
        for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
            name, colon, value = line.partition(":")
            headers |= {name.strip(): value.strip()} if colon else {}
    # Azure takes a key in a header of its own, and only a JSON web token as a bearer.
    is_azure = "api-version" in url.params or "/deployments/" in url.path
    if is_azure and key and not key.startswith("eyJ"):
        headers["api-key"] = key
    return headers


def _failure_status(response: httpx.Response) -> int | None:
    """Returns the status of a failed request, even if a gateway had already sent a 200."""
    if not response.is_success:
        return response.status_code
    try:
        body = response.json()
    except ValueError:  # A gateway sends white space while it waits, and may then give up.
        return None if response.text.strip() else 502
    has_no_choice = isinstance(body, dict) and "choices" in body and not body["choices"]
    return error_status(body) or (502 if has_no_choice else None)


def _retry_after(response: httpx.Response) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d+)?", value := response.headers.get(name, "")):
            return min(float(value) * unit, _MAX_RETRY_AFTER)
    return None


class Refused(ModelError):
    """A provider refused one request, as a content filter does, and would refuse it again."""


class Refusals:
    """Runs the jobs of one batch, counts those that fail, and stops once most of them do.

    Jobs start a few at a time, so that a server that refuses everything gets few requests.

    Args:
      jobs: what the jobs are called in a message, such as "tasks".
    """

    def __init__(self, jobs: str) -> None:
        self._jobs, self._slots = jobs, asyncio.Semaphore(_MAX_CONCURRENT_JOBS)
        self._started, self._reasons = 0, list[str]()
        self._fatal: InputError | None = None

    async def run(self, job: Callable[[], Awaitable[_Result]]) -> _Result:
        """Returns the job's result.

        Raises `ModelError` if only this job is lost. Raises `InputError` if the batch must stop, as
        it does once ten jobs have failed and those are more than half of the ones started.
        """
        async with self._slots:
            if self._fatal:
                raise self._fatal
            self._started += 1
            try:
                return await job()
            except (ModelError, ContextOverflow) as error:
                self._reasons.append(str(error))
                if len(self._reasons) >= _MIN_TO_STOP and self._most_failed():
                    self._fatal = InputError(self._problem())
                raise self._fatal or ModelError(str(error)) from None
            except InputError as error:
                self._fatal = error
                raise

    def report(self) -> None:
        """Logs the failures at the end of the batch, or raises `InputError` if most jobs failed."""
        if self._most_failed():
            raise InputError(self._problem())
        if self._reasons:
            _log.warning("%s", self._problem())

    def _most_failed(self) -> bool:
        return 2 * len(self._reasons) > self._started

    def _problem(self) -> str:
        count = f"{len(self._reasons)} of {self._started} {self._jobs}"
        return f"{count} failed. The first: {self._reasons[0]}"
