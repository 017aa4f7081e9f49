"""From a model file to a System."""
