"""The neighbour list, and the searches that build it."""
