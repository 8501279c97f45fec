"""Stores past episodes and other entries, and finds them by the embedding of their query."""
