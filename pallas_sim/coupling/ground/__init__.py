"""Resistive ground: a yield limit from 3D resistive force theory, inside the robot's own kernel."""
