"""The proxy under traffic."""
