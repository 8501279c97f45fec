"""A model behind any OpenAI-compatible chat completions endpoint."""

import asyncio
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from grpo_jax.clients import openai_wire
from grpo_jax.types import ContextOverflow, InputError, Message, ModelError, Options, Tool

# Servers have no common error code for it.
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long",
    re.IGNORECASE,
)
# Some models refuse these fields. Each maps to its replacement, or to None if it can be left out.
_FALLBACKS = {"max_tokens": "max_completion_tokens", "temperature": None, "seed": None}


class OpenAIChat:
    """A `LanguageModel`. A refused key or an unknown model raises `InputError`.

    Args:
      model: the name that the server knows it by.
      base_url: as a rule it ends in `/v1`.
      api_key_env: the environment variable that holds the key. A local server needs none.
      max_concurrency: the most requests in flight.
      timeout: seconds for each try.
      retries: further tries after a lost connection, a rate limit or a server error.
      extra_body: fields for one kind of server, such as its switch for thinking.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str = "OPENAI_API_KEY",
        *,
        max_concurrency: int = 16,
        timeout: float = 120.0,
        retries: int = 2,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not re.match(r"https?://[^/\s]", base_url):
            raise InputError(f"base_url must start with http:// or https://, but is {base_url!r}.")
        if max_concurrency < 1:
            raise InputError(f"max_concurrency must be 1 or more, not {max_concurrency}.")
        self._model = model
        self._api_key_env = api_key_env
        self._extra_body = extra_body
        self._refused: set[str] = set()
        key = os.environ.get(api_key_env, "").strip() or "none"  # The SDK insists on a key.
        self._client = openai.OpenAI(
            base_url=base_url, api_key=key, timeout=timeout, max_retries=retries
        )
        # Threads, unlike the async client's connections, outlive any one event loop.
        self._threads = ThreadPoolExecutor(max_concurrency, thread_name_prefix="openai")

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Options
    ) -> Message:
        request = openai_wire.write_request(self._model, messages, tools, options)
        body = await asyncio.get_running_loop().run_in_executor(self._threads, self._post, request)
        return openai_wire.read_reply(body, id_stem=f"call_{len(messages)}")

    def _post(self, request: Mapping[str, Any]) -> str:
        names = {name: _FALLBACKS[name] if name in self._refused else name for name in request}
        fields = {sent: request[name] for name, sent in names.items() if sent}
        try:
            completions = self._client.chat.completions.with_raw_response
            return completions.create(**fields, extra_body=self._extra_body).text
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise InputError(
                f"The server refused access to {self._model} ({error.status_code}). "
                f"Put a valid key in the environment variable {self._api_key_env}."
            ) from None
        except openai.NotFoundError:
            raise InputError(
                f"The server has no model {self._model!r} (404). "
                "Check the name, and that base_url ends in /v1."
            ) from None
        except openai.APIStatusError as error:
            status = error.status_code
            problem = f"{self._model} answered {status}: {error.response.text[:500]!r}"
            if status == 413 or (status != 429 and _OVERFLOW.search(error.response.text)):
                raise ContextOverflow(problem) from None
            field = error.param or ""
            if field in _FALLBACKS and field in fields and "unsupported" in str(error.code):
                logging.getLogger(__name__).warning("%s does not take %s.", self._model, field)
                self._refused.add(field)
                return self._post(request)
            raise ModelError(problem) from None
        except openai.APIError as error:
            raise ModelError(f"{self._model}: {error.message}") from None
