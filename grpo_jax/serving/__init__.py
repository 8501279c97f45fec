"""An OpenAI-compatible proxy with a memory."""
