"""The store of past experience and its vector index."""
