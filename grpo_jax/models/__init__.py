"""Defines the networks, their weights and their chat formats."""
