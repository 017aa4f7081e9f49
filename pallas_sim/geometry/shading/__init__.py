"""The colour that a ray sees: paints, textures and lights, for one ray at a time."""
