"""Replay, adapt or regenerate: answering from memory."""


# MERGED: For the client, the proxy's flags and the configs, which must be read without JAX.

ERROR_BUDGET = 0.02
AUDIT_RATE = 0.03
ACCEPTED_SECONDS = 600  # For how long a provider's completion vouches for its key.
