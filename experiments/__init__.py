"""The binaries behind the `grpo-jax` command."""
