"""Serves a language model of our own behind the same API as a provider.

The sampler has no grammar to force a call or a JSON format. So the system prompt asks for them, and
a reply that does not comply is an error.
"""

import bisect
import contextlib
import json
import random
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import jsonschema
import pydantic
import referencing

from grpo_jax.clients.openai_wire import read_message, read_tool
from grpo_jax.reuse.requests import Bypass
from grpo_jax.serving.app import wire_of
from grpo_jax.serving.chat_wire import Fields, Wire, reply_with
from grpo_jax.serving.http import Headers, Incoming, ProxyError, Reply, json_reply, read_object
from grpo_jax.types import ContextOverflow, LanguageModel, Message, Options, Tool, Usage

_UNREADABLE = (Bypass, ValueError, LookupError, TypeError, AttributeError)


class _Format(pydantic.BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] = {}


class _Name(pydantic.BaseModel):
    name: str


class _NamedChoice(pydantic.BaseModel):
    function: _Name


class Asked(pydantic.BaseModel, allow_inf_nan=False):
    """Holds the fields of a request that the model can honour. Other values are refused."""

    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format()
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    stop: str | list[str] = []
    temperature: float = pydantic.Field(0, ge=0)
    seed: int = pydantic.Field(default_factory=lambda: random.getrandbits(31))
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_functions(cls, fields: Fields) -> Fields:
        """Refuses the field that `tools` replaced, or the model would be shown no tool."""
        if fields.get("functions"):
            raise ProxyError(400, "unsupported", "This model cannot take functions. Send tools.")
        return fields

    @property
    def limit(self) -> int | None:
        """Returns the most tokens that the reply may have, if the request says."""
        return self.max_completion_tokens or self.max_tokens

    def conversation(self) -> tuple[list[Message], list[Tool]]:
        """Returns the messages and the tools that the model is shown."""
        messages = _in_call_order(list(map(read_message, self.messages)))
        if rules := self._rules():
            system = [messages.pop(0).content] if messages[0].role == "system" else []
            messages.insert(0, Message("system", "\n\n".join([*system, *rules])))
        if messages[0].role == "assistant":  # A chat template cannot begin with a greeting.
            messages.insert(0, Message("system", ""))
        return messages, [read_tool(tool) for tool in self.tools if self.tool_choice != "none"]

    def broken_by(self, reply: Message) -> str:
        """Returns the name of the field that a whole reply does not keep to, or ""."""
        names = {call.name for call in reply.tool_calls}
        if isinstance(self.tool_choice, _NamedChoice):
            return "" if names == {self.tool_choice.function.name} else "tool_choice"
        if names or self.tool_choice == "required":
            return "" if names else "tool_choice"
        if self.response_format.type != "text":
            schema = self.response_format.json_schema.get("schema") or {"type": "object"}
            try:  # The empty registry keeps a `$ref` from being fetched.
                jsonschema.validate(
                    json.loads(reply.content), schema, registry=referencing.Registry()
                )
            except Exception:
                return "response_format"
        return ""

    def _rules(self) -> list[str]:
        rules = []
        if isinstance(self.tool_choice, _NamedChoice):
            rules.append(f"Call the tool {self.tool_choice.function.name} now.")
        elif self.tool_choice == "required":
            rules.append("Call a tool now.")
        if self.response_format.type != "text":
            schema = self.response_format.json_schema.get("schema")
            form = f" It follows this schema: {json.dumps(schema, ensure_ascii=False)}"
            rules.append(
                "Give your answer as one JSON object, with no other text." + form * bool(schema)
            )
        return rules


class TooLong(ProxyError):
    """The error that OpenAI gives past the context, which frameworks know by its code or words."""

    def __init__(self, overflow: ContextOverflow, context: int | None) -> None:
        length = f"is {context} tokens" if context else "is exceeded"
        code = "context_length_exceeded"  # LangChain looks for it in the message.
        message = f"This model's maximum context length {length}. {overflow} ({code})"
        super().__init__(400, code, message)

    def body_for(self, path: str, headers: Headers) -> dict[str, Any]:
        """Returns the error, with the field that is too long."""
        body = super().body_for(path, headers)
        if "param" in body["error"]:
            body["error"]["param"] = "input" if path.endswith("/responses") else "messages"
        return body


class Local:
    """An upstream that runs a model in this process, and sends a stream all at once.

    A request may change the limit, the temperature and the seed of `options`.
    """

    checks_keys: ClassVar[bool] = False

    def __init__(self, model: LanguageModel, name: str, options: Options) -> None:
        self.model, self.name, self.options = model, name, options

    @contextlib.asynccontextmanager
    async def open(self, request: Incoming) -> AsyncIterator[Reply]:
        """Gives the reply that `answer` returns."""
        yield await self.answer(request)

    async def close(self) -> None:
        """Does nothing, as it has no connections."""

    async def answer(self, request: Incoming) -> Reply:
        """Returns the model's reply, or a 400 for a request that it cannot honour."""
        if (request.method, request.path) == ("GET", "/models"):
            model = {"id": self.name, "object": "model", "created": 0, "owned_by": "local"}
            return json_reply({"object": "list", "data": [model]})
        try:
            if (wire := wire_of(request)) is None:
                served = "This model serves chat completions, responses and messages."
                raise ProxyError(404, "unknown_route", served)
            fields = {"model": self.name} | (read_object(request.body) or {})
            return reply_with(wire, fields, await self._respond(wire, fields))
        except ProxyError as error:
            refused = error
        except ContextOverflow as overflow:
            refused = TooLong(overflow, getattr(self.model, "context", None))
        except pydantic.ValidationError as invalid:
            first = invalid.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            refused = ProxyError(400, "unsupported", f"This model cannot take {cause}.")
        except _UNREADABLE as error:
            refused = ProxyError(400, "unsupported", f"This model cannot take this: {error}")
        return refused.reply_to(request)

    async def _respond(self, wire: Wire, fields: Fields) -> Fields:
        given = {name: value for name, value in wire.as_chat(fields).items() if value is not None}
        return wire.write(fields, await self._complete(Asked.model_validate(given)))

    async def _complete(self, asked: Asked) -> Message:
        messages, tools = asked.conversation()
        options = replace(
            self.options,
            max_tokens=asked.limit or self.options.max_tokens,
            temperature=asked.temperature,
            seed=asked.seed % 2**31,
        )
        reply = self._cut(await self.model.complete(messages, tools, options), asked)
        if not reply.truncated and (field := asked.broken_by(reply)):
            cause = f"The model's reply did not keep to {field}, which it can only be asked to do."
            raise ProxyError(400, "unsupported", cause)
        calls = (replace(call, id=f"call_{uuid.uuid4().hex[:24]}") for call in reply.tool_calls)
        return replace(reply, tool_calls=tuple(calls))

    def _cut(self, reply: Message, asked: Asked) -> Message:
        """Returns the reply up to its first stop text, with one call if only one may be made."""
        for stop in filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop):
            if stop in reply.content:
                reply = self._stopped_at(stop, reply)
        if asked.parallel_tool_calls:
            return reply
        return replace(reply, tool_calls=reply.tool_calls[:1])

    def _stopped_at(self, stop: str, reply: Message) -> Message:
        """Returns the reply as if sampling had ended with the token that completes `stop`."""
        text = reply.content.partition(stop)[0]
        cut = replace(reply, content=text, tool_calls=(), truncated=False)
        if not ((tokens := reply.tokens) and (chat := getattr(self.model, "chat", None))):
            return cut
        # A thought may hold the text too.
        wanted, ids = reply.reasoning.count(stop) + 1, tokens.ids
        count = bisect.bisect_left(
            range(len(ids)), wanted, key=lambda n: chat.decode(ids[:n]).count(stop)
        )
        forced = tuple(i for i in tokens.forced if i < count)
        tokens = replace(tokens, ids=ids[:count], logprobs=tokens.logprobs[:count], forced=forced)
        return replace(cut, tokens=tokens, usage=Usage(len(tokens.prompt), count))


def _in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Puts each turn's results in the order of its calls, since chat templates show no ids."""
    ordered = list(messages)
    for start, message in enumerate(messages, 1):
        places = {call.id: place for place, call in enumerate(message.tool_calls)}
        results = messages[start : start + len(places)]
        if places and {result.tool_call_id for result in results} == places.keys():
            ordered[start : start + len(places)] = sorted(
                results, key=lambda result: places[result.tool_call_id]
            )
    return ordered
