"""Measurements of a state."""
