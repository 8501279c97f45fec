"""For the client, the proxy's flags and the configs, which must be read without JAX."""

ERROR_BUDGET = 0.02
AUDIT_RATE = 0.03
