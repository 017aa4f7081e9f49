"""Vectors, rotations, shapes and searches in space. Nothing here knows a System."""
