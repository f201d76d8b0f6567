"""Saving and restoring state by name."""
