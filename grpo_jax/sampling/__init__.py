"""Sampling from a local model, with each distinct token computed once."""
