"""Turns a compiled MuJoCo model into constant tables, with NumPy, when it is loaded."""
