"""One time step of the grains."""
