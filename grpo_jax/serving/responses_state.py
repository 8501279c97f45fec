"""Keeps, as a provider would, the responses that memory wrote: a client may refer to them by id."""

import collections
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from grpo_jax.reuse.origins import Origin
from grpo_jax.serving.http import Incoming, Reply, json_reply
from grpo_jax.serving.responses_wire import OURS, ResponsesWire, input_items, is_reference
from grpo_jax.serving.wire import Fields, reply_with

_MOST_BYTES = 64 * 2**20  # Of the requests that they answered.


class _Kept(NamedTuple):
    size: int
    origin: Origin
    items: list[Any]  # That its id stands for.
    response: Fields | None = None  # None for one item of a response.


class ResponsesState:
    def __init__(self) -> None:
        self._kept = collections.OrderedDict[tuple[str, str], _Kept]()  # By tenant and id.
        self._bytes = 0

    def keep(
        self, tenant: str, origin: Origin, fields: Fields, response: Fields, size: int
    ) -> None:
        if fields.get("store") is False:
            return
        size, output = max(size, 1024), response["output"]
        items = [*input_items(fields), *output]
        self._kept[tenant, response["id"]] = _Kept(size, origin, items, response)
        self._kept.update({(tenant, item["id"]): _Kept(size, origin, [item]) for item in output})
        self._bytes += size * (1 + len(output))
        while self._bytes > _MOST_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].size

    def held(self) -> list[tuple[Origin, Any]]:
        """Returns all the text that is kept, with the episode that each part came from."""
        return [(kept.origin, (kept.items, kept.response)) for kept in self._kept.values()]

    def drop_forgotten(self) -> None:
        for key in [key for key, kept in self._kept.items() if kept.origin.is_forgotten]:
            self._bytes -= self._kept.pop(key).size

    def has(self, tenant: str, request: Incoming) -> bool:
        """Returns whether the request's path names one of the tenant's kept responses."""
        return (tenant, request.path.rpartition("/")[2]) in self._kept

    def answer(self, tenant: str, request: Incoming) -> Reply | None:
        """Retrieves or deletes one of ours. Any other request is the provider's."""
        route, _, id = request.path.rpartition("/")
        kept = self._kept.get((tenant, id)) if route.endswith("/responses") else None
        if kept is None or kept.response is None:
            return None
        if request.method == "GET":
            streams = ("stream", "true") in parse_qsl(request.query)
            return reply_with(ResponsesWire(), {"stream": streams}, kept.response)
        if request.method == "DELETE":
            for part in (kept.response, *kept.response["output"]):
                self._bytes -= self._kept.pop((tenant, part["id"])).size
            return json_reply({"id": id, "object": "response", "deleted": True})
        return None

    def spell_out(self, tenant: str, fields: Fields) -> Fields:
        """The request with none of our ids. One that is no longer kept is left for the provider."""
        given = input_items(fields)
        earlier = self._items(tenant, fields.get("previous_response_id"))
        items = list(earlier or ())
        for item in given:
            items += (is_reference(item) and self._items(tenant, item["id"])) or [item]
        items = [_without_our_id(item) for item in items]
        if items == given:
            return fields
        rest = {k: v for k, v in fields.items() if k != "previous_response_id" or not earlier}
        return rest | {"input": items}

    def _items(self, tenant: str, id: Any) -> list[Any] | None:
        return kept.items if (kept := self._kept.get((tenant, id))) else None


def _without_our_id(item: Fields) -> Fields:
    if OURS not in str(item.get("id")) or is_reference(item):
        return item
    return {name: value for name, value in item.items() if name != "id"}
