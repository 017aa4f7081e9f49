"""A robot in grains."""
