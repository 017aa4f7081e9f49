"""The general collider of convex geoms and height fields."""
