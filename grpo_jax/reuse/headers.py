"""Decides which HTTP headers may say who is calling, for the proxy and `MemoryClient`.

A gateway can read a credential from any header, so every header counts unless it is listed here.
A family is listed with `*` only if none of its members carries an identity. That is why
`x-forwarded-*` is not: it has `x-forwarded-user`.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from grpo_jax.types import InputError

KEY_NAME = re.compile(r"^(authorization|key)$|(api|virtual|subscription)[-_]?key$")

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


class HeaderRules:
    """Sorts headers into the harmless and the rest.

    Args:
      harmless: more harmless names, in any case. `*` stands for any text, and `cookie:NAME` for
        one cookie. A header that is named like a key is never harmless.
    """

    def __init__(self, harmless: Collection[str] = ()) -> None:
        if isinstance(harmless, str):
            raise InputError("harmless_headers is a list of names, not one string.")
        names = [name.strip().lower() for name in harmless]
        if key := next(filter(KEY_NAME.search, names), None):
            raise InputError(f"{key} carries a key, so take it out of harmless_headers.")
        self._harmless = _pattern([*names, *" ".join(_HARMLESS.values()).split()])
        self._varying = _pattern([*names, *_PER_REQUEST.split()])

    def is_harmless(self, name: str) -> bool:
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
