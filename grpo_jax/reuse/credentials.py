"""Holds the rules for credentials that the proxy and `MemoryClient` share.

`HeaderRules` decides which HTTP headers may say who is calling. A gateway can read a credential
from any header, so every header counts unless it is listed here. A family is listed with `*` only
if none of its members carries an identity, which rules out `x-forwarded-*` (`x-forwarded-user`).

`Credential` decides whether a key may be served. A hit does not ask the provider, so it goes by
what the provider last said of that key.
"""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from grpo_jax.memory.records import digest
from grpo_jax.types import InputError

Verdict = Literal["accepted", "refused"]
# "unconfirmed" is a key that the provider has not accepted lately, and "new" one it never saw.
Standing = Verdict | Literal["unconfirmed", "new"]

ACCEPTED_SECONDS = 600  # For how long a provider's completion vouches for its key.
KEY_NAME = re.compile(r"^(authorization|key)$|(api|virtual|subscription)[-_]?key$")

_MAX_SKEW_SECONDS = 30  # By which the clock of the host that saw an acceptance may be ahead.
_MAX_LOGGED_HEADERS = 1000
_PER_REQUEST = """
    amz-sdk-invocation-id amz-sdk-request b3 baggage correlation-context correlation-id
    elastic-apm-traceparent grpc-trace-bin helicone-request-id idempotency-key langsmith-trace
    newrelic ot-tracer-* request-context request-id sentry-trace sw8 sw8-* trace-id traceparent
    tracestate uber-trace-id x-amzn-trace-id x-b3-* x-client-request-id x-cloud-trace-context
    x-conversation-id x-correlation-id x-datadog-* x-dynatrace x-idempotency-key x-instana-*
    x-litellm-call-id x-litellm-trace-id x-ms-client-request-id x-ms-correlation-request-id
    x-ms-request-id x-ms-request-root-id x-newrelic-id x-newrelic-transaction x-ot-span-context
    x-portkey-span-* x-portkey-trace-id x-request-id x-retry-count x-span-id
    x-stainless-helper-method x-trace-id x-trajectory-id"""
_HARMLESS = {
    "tracing and retries": _PER_REQUEST,
    "HTTP": """
        accept accept-charset accept-encoding accept-language cache-control connection
        content-digest content-encoding content-language content-length content-md5 content-type
        date early-data expect host http2-settings if-match if-modified-since if-none-match
        if-range if-unmodified-since keep-alive max-forwards pragma priority proxy-connection range
        te trailer transfer-encoding upgrade user-agent via""",
    "browsers": """
        access-control-request-* device-memory dnt downlink dpr ect origin purpose referer rtt
        save-data sec-ch-* sec-fetch-* sec-gpc sec-purpose upgrade-insecure-requests
        viewport-width x-client-data x-requested-with""",
    "SDKs and agent frameworks": """
        anthropic-dangerous-direct-browser-access anthropic-version helicone-property-*
        helicone-session-id helicone-session-name helicone-session-path http-referer openai-beta
        originator postman-token semantic-kernel-version x-app-name x-app-version x-client-name
        x-client-version x-fern-* x-goog-api-client x-initiator x-ms-return-client-request-id
        x-ms-useragent x-openai-client-user-agent x-openrouter-categories x-openrouter-title
        x-sdk-version x-session-affinity x-stainless-* x-title x-user-agent""",
    "Anthropic's clients": """
        anthropic-beta x-app x-claude-code-agent-id x-claude-code-agent-type
        x-claude-code-compaction x-claude-code-context-compacted x-claude-code-parent-agent-id
        x-claude-code-prev-tool-durations x-claude-code-prompt-id x-claude-code-request-class
        x-claude-code-session-id""",
    "load balancers and CDNs": """
        cdn-loop cf-connecting-ip cf-connecting-ipv6 cf-ew-via cf-ipcountry cf-ray cf-visitor
        client-ip cloudfront-forwarded-proto cloudfront-is-* cloudfront-viewer-* disguised-host
        fastly-client-ip fastly-ff fly-client-ip fly-forwarded-* fly-region fly-request-id
        forwarded true-client-ip x-amz-cf-id x-appgw-trace-id x-arr-log-id x-arr-ssl
        x-azure-clientip x-azure-ref x-azure-requestchain x-azure-socketip x-client-ip
        x-client-port x-cluster-client-ip x-envoy-attempt-count x-envoy-decorator-operation
        x-envoy-expected-rq-timeout-ms x-envoy-external-address x-envoy-internal
        x-envoy-original-path x-envoy-peer-metadata x-envoy-peer-metadata-id x-forwarded-for
        x-forwarded-host x-forwarded-path x-forwarded-port x-forwarded-prefix x-forwarded-proto
        x-forwarded-protocol x-forwarded-scheme x-forwarded-server x-forwarded-ssl
        x-forwarded-uri x-kong-request-id x-nginx-proxy x-original-forwarded-for x-original-host
        x-original-uri x-original-url x-queue-start x-real-ip x-request-start x-scheme x-timer
        x-varnish x-vercel-forwarded-for x-vercel-id x-vercel-ip-*""",
    # A client sends back what a load balancer has set, so these appear between two requests.
    "cookies for routing and analytics": """
        cookie:__cf_bm cookie:__cflb cookie:_cfuvid cookie:_ga cookie:_ga_* cookie:_gid
        cookie:applicationgatewayaffinity* cookie:arraffinity* cookie:awsalb cookie:awsalbcors
        cookie:awsalbtg* cookie:awselb* cookie:bigipserver* cookie:gclb cookie:ingresscookie""",
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Credential:
    """Holds the marks (digests) under which the provider's verdicts on one caller are timed.

    Attributes:
      accepted: marks the acceptance of all its parts together.
      accepted_on_route: the same, with this organization, project and query string.
      refused: marks the refusal of each of its keys, within its tenant.
      key_refused: marks the refusal of each key with any other headers. A 401 does not say which
        part was wrong, and a gateway's users may share a key, so the others are only asked again.
    """

    accepted: str
    accepted_on_route: str
    refused: tuple[str, ...]
    key_refused: tuple[str, ...]

    @classmethod
    def of(cls, tenant: str, parts: Sequence[str], route: object) -> "Credential":
        """Returns a caller's marks. `parts` are digests of its keys, or else of its headers."""
        return cls(
            digest(["accepted", tenant, parts]),
            digest(["accepted", tenant, parts, route]),
            tuple(digest(["refused", tenant, part]) for part in parts or [""]),
            tuple(digest(["doubted", part]) for part in parts),  # Stored, so the word must stay.
        )

    @property
    def marks(self) -> tuple[str, ...]:
        """Returns every mark that `standing` reads."""
        return (self.accepted, self.accepted_on_route, *self.refused, *self.key_refused)

    def marks_of(self, verdict: Verdict, asked: float) -> dict[str, float]:
        """Returns the times to store for a verdict on a request that was sent at `asked`.

        An acceptance counts from when it was asked, so a 401 that came meanwhile outranks it.
        """
        if verdict == "accepted":
            return dict.fromkeys((self.accepted, self.accepted_on_route), asked)
        return dict.fromkeys((*self.refused, *self.key_refused), time.time())

    def standing(
        self, time_of: Callable[[str], float], on_route: bool = True, max_age: float | None = None
    ) -> Standing:
        """Returns what the provider last said. `time_of` gives a mark's time, or 0 for none."""
        at = {mark: time_of(mark) for mark in self.marks}
        if max(at[mark] for mark in self.refused) > at[self.accepted]:
            return "refused"
        accepted = at[self.accepted_on_route if on_route else self.accepted]
        last_refusal = max(at[mark] for mark in (*self.refused, *self.key_refused))
        is_recent = -_MAX_SKEW_SECONDS <= time.time() - accepted < (max_age or ACCEPTED_SECONDS)
        if accepted > last_refusal and is_recent:
            return "accepted"
        return "unconfirmed" if accepted or last_refusal else "new"


def verdict_of(error_status: int | None, body: Any = None) -> Verdict | None:
    """Returns what a reply, or one event of a stream, says of the key.

    Only a completion counts as acceptance, since a 200 may be a gateway's own page or come from a
    route that needs no key.
    """
    if error_status is not None:
        return "refused" if error_status == 401 else None
    is_completion = isinstance(body, Mapping) and (
        body.keys() & {"choices", "output", "response"}
        or body.get("type") in ("message", "message_start")  # Anthropic's.
    )
    return "accepted" if is_completion else None


class HeaderRules:
    """Sorts headers into the harmless and the rest.

    Args:
      harmless: more harmless names, in any case. `*` stands for any text, and `cookie:NAME` for
        one cookie. A header that is named like a key is never harmless.
      setting: what the user calls that list, for messages.
    """

    def __init__(self, harmless: Collection[str], setting: str) -> None:
        if isinstance(harmless, str):
            raise InputError(f"{setting} is a list of names, not one string.")
        names = [name.strip().lower() for name in harmless]
        if key := next(filter(KEY_NAME.search, names), None):
            raise InputError(f"{key} carries a key, so take it out of {setting}.")
        self._harmless = _pattern([*names, *" ".join(_HARMLESS.values()).split()])
        self._varying = _pattern([*names, *_PER_REQUEST.split()])
        self._setting, self._logged = setting, set[str]()

    def is_harmless(self, name: str) -> bool:
        """Returns whether a header, named in lower case, says nothing of who is calling."""
        return not KEY_NAME.search(name) and bool(self._harmless.fullmatch(name))

    def varies(self, name: str) -> bool:
        """Returns whether a header is harmless, and may also be new in every request."""
        return self.is_harmless(name.lower()) and bool(self._varying.fullmatch(name.lower()))

    def identifying(self, headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Returns the headers and cookies that may identify a caller, sorted by lower-case name."""
        named = ((name.lower(), value.strip()) for name, value in headers)
        kept = (part for pair in named if not self.is_harmless(pair[0]) for part in _parts(*pair))
        found = ((name, value) for name, value in kept if value and not self.is_harmless(name))
        # Two values of one name keep their order, since a gateway reads only one of them.
        return sorted(found, key=lambda pair: pair[0])

    def warn_of(self, names: Iterable[str]) -> None:
        """Logs each header once, since one that is no credential keeps requests from matching."""
        for name in names:
            is_new = name not in self._logged and len(self._logged) < _MAX_LOGGED_HEADERS
            if is_new and not KEY_NAME.search(name):
                self._logged.add(name)
                _log.warning(
                    "Requests that differ in %.80s share no memory, since it may be a credential."
                    " If it is not, add it to %s.",
                    name,
                    self._setting,
                )


def _pattern(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in names))


def _parts(name: str, value: str) -> Iterator[tuple[str, str]]:
    if name != "cookie":
        yield name, value
        return
    for cookie in map(str.strip, value.split(";")):
        label, _, content = cookie.partition("=")
        # Without a value, the name may be the secret, and names are logged.
        yield (f"cookie:{label.lower()}" if content.strip("=") else name), cookie
