"""A robot in a continuum: its geoms meet the particles of the material point method."""
