"""Keeps, as a provider would, the responses that memory wrote: a client may refer to them by id."""

import collections
from typing import Any

from grpo_jax.serving.responses_wire import OURS, input_items, is_reference
from grpo_jax.serving.wire import Fields

_MOST_BYTES = 64 * 2**20  # Of the requests that they answered.


class ResponsesState:
    def __init__(self) -> None:
        # By tenant and id: a size, and the items that the id stands for.
        self._kept = collections.OrderedDict[tuple[str, str], tuple[int, list[Any]]]()
        self._bytes = 0

    def keep(self, tenant: str, fields: Fields, response: Fields, size: int) -> None:
        if fields.get("store") is False:
            return
        whole = {response["id"]: [*input_items(fields), *response["output"]]}
        for id, items in (whole | {item["id"]: [item] for item in response["output"]}).items():
            self._kept[tenant, id] = (max(size, 1024), items)
            self._bytes += self._kept[tenant, id][0]
        while self._bytes > _MOST_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1][0]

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
        return {k: v for k, v in fields.items() if k != "previous_response_id" or not earlier} | {
            "input": items
        }

    def _items(self, tenant: str, id: Any) -> list[Any] | None:
        return self._kept.get((tenant, id), (0, None))[1]


def _without_our_id(item: Fields) -> Fields:
    if OURS not in str(item.get("id")) or is_reference(item):
        return item
    return {name: value for name, value in item.items() if name != "id"}
