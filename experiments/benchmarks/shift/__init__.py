"""Measures what GRPO and memory each contribute when the queries change (`bench shift`)."""
