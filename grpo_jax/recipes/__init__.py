"""Config in, components out."""
