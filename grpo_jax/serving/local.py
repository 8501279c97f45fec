"""Serves a language model of our own behind the same API as a provider."""

import contextlib
import random
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import pydantic

from grpo_jax.clients.openai_wire import read_message, read_tool
from grpo_jax.reuse.requests import Bypass
from grpo_jax.serving.app import wire_of
from grpo_jax.serving.chat_wire import Fields, reply_with
from grpo_jax.serving.http import Incoming, ProxyError, Reply, json_reply, read_object
from grpo_jax.types import ContextOverflow, LanguageModel, Message, Options


class _Format(pydantic.BaseModel):
    type: Literal["text"]


class _SupportedFields(pydantic.BaseModel, allow_inf_nan=False):
    """Holds the fields that the model can honour. Other values are refused, not ignored."""

    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    response_format: _Format | None = None
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    stop: str | list[str] = []
    temperature: float = pydantic.Field(0, ge=0)
    seed: int = pydantic.Field(default_factory=lambda: random.getrandbits(31))
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)


@dataclass(frozen=True)
class Local:
    """An upstream that runs a model in this process, and sends a stream all at once."""

    model: LanguageModel
    name: str
    options: Options  # A request may change the limit, the temperature and the seed.
    checks_keys: ClassVar[bool] = False

    @contextlib.asynccontextmanager
    async def open(self, request: Incoming) -> AsyncIterator[Reply]:
        """Gives the model's reply, or a 400 for a request that it cannot honour."""
        try:
            reply = await self._answer(request)
        except ProxyError as refused:
            reply = refused.reply_to(request)
        yield reply

    async def close(self) -> None:
        """Does nothing, as it has no connections."""

    async def _answer(self, request: Incoming) -> Reply:
        if (request.method, request.path) == ("GET", "/models"):
            model = {"id": self.name, "object": "model", "created": 0, "owned_by": "local"}
            return json_reply({"object": "list", "data": [model]})
        if (wire := wire_of(request)) is None:
            served = "A checkpoint serves chat completions, responses and messages."
            raise ProxyError(404, "unknown_route", served)
        fields = {"model": self.name} | (read_object(request.body) or {})
        try:
            message = await self._complete(wire.as_chat(fields))
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise ProxyError(400, "unsupported", f"A checkpoint cannot take {cause}.") from None
        except ContextOverflow as overflow:
            raise ProxyError(400, "context_length_exceeded", str(overflow)) from None
        except (Bypass, ValueError, LookupError, TypeError, AttributeError) as error:
            raise ProxyError(
                400, "unsupported", f"A checkpoint cannot take this: {error}"
            ) from None
        return reply_with(wire, fields, wire.write(fields, message))

    async def _complete(self, fields: Fields) -> Message:
        asked = _SupportedFields.model_validate({k: v for k, v in fields.items() if v is not None})
        options = replace(
            self.options,
            max_tokens=asked.max_completion_tokens or asked.max_tokens or self.options.max_tokens,
            temperature=asked.temperature,
            seed=asked.seed % 2**31,
        )
        tools = [read_tool(tool) for tool in asked.tools if asked.tool_choice == "auto"]
        message = await self.model.complete(list(map(read_message, asked.messages)), tools, options)
        for stop in filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop):
            if stop in message.content:
                message = replace(message, content=message.content.split(stop)[0], truncated=False)
        calls = (replace(call, id=f"call_{uuid.uuid4().hex[:24]}") for call in message.tool_calls)
        return replace(message, tool_calls=tuple(calls))
