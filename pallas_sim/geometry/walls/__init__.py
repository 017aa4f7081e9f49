"""Walls, as grains and continua both meet them: their shapes, their tables and their motion."""
