"""Reads URDF files as they are found, into MuJoCo's editable form."""
