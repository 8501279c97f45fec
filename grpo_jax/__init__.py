"""Improve a tool-using agent: train it with GRPO, or remember what worked."""
