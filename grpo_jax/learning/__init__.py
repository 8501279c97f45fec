"""Losses, prefix-tree batches and the pure learner."""
