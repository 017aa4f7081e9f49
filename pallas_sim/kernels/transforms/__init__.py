"""A kernel under JAX's transformations: vmap and derivatives."""
