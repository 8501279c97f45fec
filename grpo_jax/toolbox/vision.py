"""The `look_at_image` tool: a model that sees, behind an OpenAI-compatible endpoint."""

import base64
from collections.abc import Mapping
from typing import Any

from grpo_jax.clients.openai_chat import OpenAIChat
from grpo_jax.toolbox.documents import IMAGES, Documents, ending_of
from grpo_jax.tools.calls import ToolError
from grpo_jax.types import InputError, ModelError


class Vision:
    """Answers questions about the images among `documents`."""

    def __init__(
        self, documents: Documents, model: str, base_url: str, api_key_env: str, seconds: float
    ) -> None:
        if not (model and base_url):
            raise InputError("Images need a vision model, and the http or https URL of its API.")
        self._documents = documents
        self._model = OpenAIChat(model, base_url, api_key_env, timeout=seconds)

    async def look_at_image(self, path: str, question: str = "Describe this image.") -> str:
        """Ask about an image file."""
        if (ending := ending_of(path)) not in IMAGES:
            raise ToolError(f"give a file that ends in {', '.join(IMAGES)}")
        encoded = base64.b64encode(await self._documents.load(path)).decode()
        image = {"url": f"data:image/{IMAGES[ending]};base64,{encoded}"}
        parts: list[Mapping[str, Any]] = [{"type": "text", "text": question}]
        parts.append({"type": "image_url", "image_url": image})
        try:
            return (await self._model.ask(parts)).content
        except (InputError, ModelError) as error:
            raise ToolError(f"the vision model failed: {error}") from None
