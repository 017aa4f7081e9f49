"""Finds the acceleration under the constraints."""
