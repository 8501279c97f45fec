"""The HTTP front end of the reuse engine: an OpenAI-compatible proxy with a memory."""
