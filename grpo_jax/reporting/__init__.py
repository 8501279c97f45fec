"""Metrics, logs, tables and plots."""
