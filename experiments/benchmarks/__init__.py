"""Holds the benchmarks that `grpo-jax bench` runs."""
