"""The dynamics without constraints: kinematics, inertia, passive forces and actuators."""
