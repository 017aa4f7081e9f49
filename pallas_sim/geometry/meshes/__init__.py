"""Triangle meshes on the host: reading their files, and cutting them into convex pieces."""
