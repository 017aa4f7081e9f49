"""File formats. These modules deal in NumPy arrays and know no physics."""
