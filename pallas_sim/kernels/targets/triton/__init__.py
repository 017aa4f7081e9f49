"""The back ends that Pallas itself provides: Triton, and the interpreter."""
