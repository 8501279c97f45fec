"""Calls remote language models over the chat completions API, and counts what that costs."""
