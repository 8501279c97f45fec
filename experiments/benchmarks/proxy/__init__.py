"""Measures the proxy's latency under generated traffic (`bench serve`)."""
