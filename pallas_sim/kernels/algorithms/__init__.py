"""Algorithms over all items, which solvers share."""
