"""Replay, adapt or regenerate: answering from memory."""
