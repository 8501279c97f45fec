"""The settings that only one recipe reads. `base` holds them as sections."""
