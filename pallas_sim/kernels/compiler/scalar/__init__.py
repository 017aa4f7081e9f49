"""The scalar program of one item: its form, its builder, and the passes that work on it alone."""
