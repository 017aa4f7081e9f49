"""File formats, which deal in NumPy arrays and know no physics; and on top of `particles`, scene files."""
