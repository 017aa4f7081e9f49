"""Walls: their shapes, the tables that a kernel reads, and the search among a mesh's triangles."""
