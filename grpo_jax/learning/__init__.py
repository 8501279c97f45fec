"""Defines the losses, packs trajectories into prefix trees, and updates the weights."""
