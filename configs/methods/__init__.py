"""Each method's fields and their checks, in a `DECLARATION` that `grpo_jax.registry` finds."""
