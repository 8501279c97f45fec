"""What `grpo-jax bench` measures."""
