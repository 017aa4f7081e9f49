"""Grains that come and go between steps: sources, sinks and flow meters."""
