"""Provides general tools, and the environments that offer them."""
