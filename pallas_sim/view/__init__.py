"""Pictures of simulations. These modules take NumPy arrays and know no physics."""
