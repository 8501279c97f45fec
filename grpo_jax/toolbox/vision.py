"""The `look_at_image` tool: a model that sees, behind an OpenAI-compatible endpoint."""

import asyncio
import base64
import os
from typing import Any

import openai

from grpo_jax.clients.openai_wire import read_reply
from grpo_jax.toolbox.documents import IMAGES, Documents, ending_of
from grpo_jax.tools.calls import ToolError
from grpo_jax.types import InputError, ModelError


class Vision:
    def __init__(
        self, documents: Documents, model: str, base_url: str, api_key_env: str, seconds: float
    ) -> None:
        if not (model and base_url.startswith(("http://", "https://"))):
            raise InputError("Images need a vision model, and the http or https URL of its API.")
        key = os.environ.get(api_key_env, "").strip() or "none"  # The SDK insists on a key.
        self._client = openai.OpenAI(base_url=base_url, api_key=key, timeout=seconds)
        self._documents, self._model = documents, model

    async def look_at_image(self, path: str, question: str = "Describe this image.") -> str:
        """Ask about an image file."""
        if (ending := ending_of(path)) not in IMAGES:
            raise ToolError(f"give a file that ends in {', '.join(IMAGES)}")
        encoded = base64.b64encode(await self._documents.load(path)).decode()
        image = {"url": f"data:image/{IMAGES[ending]};base64,{encoded}"}
        parts = [{"type": "text", "text": question}, {"type": "image_url", "image_url": image}]
        return await asyncio.to_thread(self._ask, {"role": "user", "content": parts})

    def _ask(self, message: Any) -> str:
        try:
            completions = self._client.chat.completions.with_raw_response
            reply = completions.create(model=self._model, messages=[message])
            return read_reply(reply.text, id_stem="call").content
        except (openai.OpenAIError, ModelError) as error:  # Its message may quote the key.
            raise ToolError(f"the vision model failed ({type(error).__name__})") from None
