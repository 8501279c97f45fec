"""`grpo-jax bench reuse`: streams of queries, served from an empty store."""
