"""Checks and times the trainer on one GPU, for `scripts/check-gpu`."""
